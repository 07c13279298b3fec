#include "collective/gpu/gpu_transport.h"

#include "device/nccl/local_pipe.h"
#include "p2p/outbox.h"

namespace mesh {

Gpu& GpuTransport::use(int ordinal) {
  if (!in_use()) {
    const std::lock_guard lock(mutex_);
    if (!gpu_) {
      reducer_.emplace(Gpu::of(ordinal), kernel_file_, reduce_in_torch_);
      gpu_ = &Gpu::of(ordinal);
      pool_.emplace(*gpu_, *peers_.endpoint().arena(), settings_.tuning.gpu_piece_bytes);
      in_use_.store(true, std::memory_order_release);
    }
  }
  if (gpu_->ordinal() != ordinal) {
    fail(Failure::bad_value, "this tensor is on GPU ", ordinal, ", but this rank uses GPU ",
         gpu_->ordinal(), ". mesh runs one process per GPU: move the tensor to mesh.get_device()");
  }
  return *gpu_;
}

std::unique_ptr<GpuBuffer> GpuTransport::allocate(size_t bytes) {
  return make_gpu_buffer(*gpu_, bytes);
}

std::unique_ptr<GpuDownload> GpuTransport::make_download() {
  return make_gpu_download(*gpu_, settings_.tuning.chunk_bytes);
}

std::unique_ptr<GpuPipe> GpuTransport::make_pipe(int peer, Outbox& outbox) {
  auto nccl = std::make_unique<NcclPipe>(*gpu_, *pool_, order_, outbox, peer);
  Connection& connection = outbox.connection();
  if (!connection.local() || !settings_.cuda_ipc) return nccl;
  const std::shared_ptr<ShmConnection> local(connection.shared_from_this(), connection.local());
  auto ipc = std::make_unique<IpcPipe>(*gpu_, *peers_.endpoint().arena(), *pool_, local, peer);
  return std::make_unique<LocalPipe>(std::move(ipc), std::move(nccl));
}

void GpuTransport::free_retired() {
  if (in_use()) gpu_->free_retired();
}

void GpuTransport::close() {
  NcclComm::await_ends(10s);
  if (in_use()) pool_->retire();
  free_retired();
}

}  // namespace mesh
