// Messages whose payload, or whose receive, is on a GPU.

#include <utility>

#include "p2p/inbox.h"

namespace mesh {

void Inbox::choose_pipe(Arrival& arrival) {
  Outbox& outbox = *outboxes_[arrival.source];
  outbox.gpu.pipe(outbox).connect(arrival.offer.source.address);
  arrival.on_gpu = true;
}

// No call of the user's has asked for this message, so none should fail for it. The host can
// always take it in.
void Inbox::try_buffering_on_gpu(Arrival& arrival) try {
  if (!gpu_.in_use()) return;
  choose_pipe(arrival);
  buffer_on_gpu(arrival);
} catch (const Error&) {
  arrival.on_gpu = false;
}

void Inbox::buffer_on_gpu(Arrival& arrival) {
  if (arrival.gpu_storage) return;
  auto storage = gpu_.allocate(arrival.bytes);
  if (arrival.received != 0)
    storage->copy_from(arrival.target.first(arrival.received), arrival.stream);
  arrival.target = storage->block();
  arrival.gpu_storage = std::move(storage);
}

void Inbox::copy_across(Arrival& arrival, const Request& request) {
  if (arrival.gpu_storage) return arrival.gpu_storage->copy_to(request.data, request.side);
  // Not straight into the tensor: a copy from pageable memory would wait for the user's stream.
  const auto stopover = gpu_.allocate(arrival.bytes);
  stopover->copy_from(arrival.storage.block(), std::nullopt);
  stopover->copy_to(request.data, request.side);
}

void Inbox::on_piece(int source, const FrameHeader& header) {
  GpuLine& line = outboxes_[source]->gpu;
  if (line.failure) return;
  const auto bytes = static_cast<size_t>(header.tag);
  if (!line.made || bytes == 0 || bytes > settings_.tuning.gpu_piece_bytes)
    throw ProtocolError("a piece does not fit its pipe");
  line.made->expect(bytes);
  sources_[source].pieces.emplace_back(header.count, bytes);
}

bool Inbox::progress_on_gpu(int source) {
  Source& from = sources_[source];
  GpuPipe* pipe = outboxes_[source]->gpu.made.get();
  bool moved = false;
  for (; !from.pieces.empty() && pipe->has_arrived(); moved = true) {
    const auto [id, bytes] = from.pieces.front();
    from.pieces.pop_front();
    const auto found = from.incomplete.find(id);
    if (found == from.incomplete.end()) {
      pipe->pop({}, nullptr);  // Withdrawn, or its group was destroyed.
      continue;
    }
    const ArrivalPtr arrival = found->second;
    if (!arrival->on_gpu || bytes > arrival->bytes - arrival->received)
      fail(Failure::other, "a piece does not fit its message");
    pipe->pop(arrival->target.subspan(arrival->received, bytes),
              arrival->gpu_storage ? arrival->gpu_storage->incoming_stream() : arrival->stream);
    arrival->received += bytes;
    if (arrival->received == arrival->bytes) complete(arrival);
  }
  return moved;
}

void Inbox::drop_piped_from(int source, const Error& reason) {
  sources_[source].pieces.clear();
  std::vector<ArrivalPtr> piped;
  for (const auto& [id, arrival] : sources_[source].incomplete) {
    if (arrival->offer.ticket == Offer::kOnGpu) piped.push_back(arrival);
  }
  for (const ArrivalPtr& arrival : piped) {
    arrival->loss = std::make_exception_ptr(reason);
    mark_lost(*arrival);
  }
}

}  // namespace mesh
