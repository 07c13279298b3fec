#include "p2p/arrival.h"

#include "p2p/peer.h"
#include "transport/shm/shm_connection.h"

namespace mesh {

CopyState& Arrival::copy_state() const {
  return peer->connection->in.shared().copies[rendezvous.copy];
}

bool Arrival::is_withdrawn() const {
  if (stage >= Stage::complete || rendezvous.id == kEagerId) return false;
  if (!is_direct()) return peer->connection->in.holds(FrameKind::withdraw, rendezvous.id);
  // Shared memory tells at once, while the frame may still wait in the sender's backlog.
  return copy_state().outcome.load(std::memory_order_acquire) == CopyState::withdrawn;
}

void Arrival::start_placing() {
  if (!on_gpu && peer->connection->place(rendezvous.id, target)) placing_ = peer->connection;
}

void Arrival::stop_placing() {
  if (placing_) received = std::exchange(placing_, nullptr)->stop_placing(rendezvous.id);
}

void Arrival::aim_at(const Request& request) {
  map_source();
  if (gpu_storage) return;  // It ends its way there, and is then copied.
  if (request.side && stage == Stage::announced && rendezvous.copy == ReadyToSend::kOnGpu) {
    choose_pipe();
    target = request.data;
    stream = *request.side;
  } else if (request.dtype != DType::object && !request.side) {
    // What was buffered so far moves over, and the rest goes straight to the receiver.
    stop_placing();
    copy_bytes(request.data.data(), target.data(), received);
    target = request.data;
    storage = {};
  } else if (storage.size() != bytes) {
    storage = Bytes(bytes);
    target = storage.block();
  }
}

void Arrival::buffer(GpuAccess& gpu) {
  if (on_gpu) return buffer_on_gpu(gpu);
  if (storage.size() == bytes) return;
  stop_placing();
  // An object's buffer goes to its receiver, and the next object can use it again.
  storage = header.dtype == DType::object ? Bytes(bytes) : Bytes::temporary(bytes);
  copy_bytes(storage.data(), target.data(), received);
  target = storage.block();
}

void Arrival::buffer_announced(GpuAccess& gpu) {
  if (rendezvous.copy == ReadyToSend::kOnGpu && gpu.in_use()) {
    try {
      choose_pipe();
      buffer_on_gpu(gpu);
    } catch (const Error&) {
      // No call has asked for this message, so none should fail for it. The host takes it instead.
      on_gpu = false;
    }
  }
  map_source();
  buffer(gpu);
}

void Arrival::copy_across(const Request& request, GpuAccess& gpu) {
  if (gpu_storage) return gpu_storage->copy_to(request.data, request.side);
  if (!request.side || on_gpu) return;
  // A copy from pageable memory straight into the tensor would wait for the user's stream.
  const auto staged = gpu.allocate(bytes);
  staged->copy_from(storage.block(), std::nullopt);
  staged->copy_to(request.data, request.side);
}

// A copy that has begun cannot be taken back, so a lack of address space must show before that.
void Arrival::map_source() const {
  if (stage == Stage::announced && is_direct())
    peer->connection->local()->map(rendezvous.source, bytes);
}

void Arrival::choose_pipe() {
  peer->outbox.gpu.pipe(peer->outbox).connect(rendezvous.source.address);
  on_gpu = true;
}

void Arrival::buffer_on_gpu(GpuAccess& gpu) {
  if (gpu_storage) return;
  auto allocated = gpu.allocate(bytes);
  if (received != 0) allocated->copy_from(target.first(received), stream);
  target = allocated->block();
  gpu_storage = std::move(allocated);
}

}  // namespace mesh
