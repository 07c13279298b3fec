#pragma once

#include "device/cuda/ipc_pipe.h"
#include "device/nccl/nccl_pipe.h"

namespace mesh {

// Messages between two ranks of one host: over CUDA IPC, or over NCCL where the receiver's GPU has
// no peer access to the sender's.
//
// Each receiver finds that out before the first piece is sent. The sender learns of it from the id
// of the NCCL communicator, which arrives before the answer to its message.
class LocalPipe final : public GpuPipe {
 public:
  LocalPipe(std::unique_ptr<IpcPipe> ipc, std::unique_ptr<NcclPipe> nccl)
      : ipc_(std::move(ipc)), nccl_(std::move(nccl)) {}

  const char* route() const override {
    return nccl_->sends() || nccl_->receives() ? "NCCL, since the GPUs have no peer access"
                                               : ipc_->route();
  }
  uint64_t open() override { return ipc_->open(); }
  void connect(uint64_t address) override try {
    incoming().connect(address);
  } catch (const Error& without_access) {
    if (without_access.failure == Failure::peer_died) throw;
    try {
      nccl_->connect(address);
    } catch (const Error& error) {
      fail(error.failure, without_access.what(), ". NCCL cannot be used either: ", error.what());
    }
  }
  bool try_push(Block piece, GpuStream stream) override {
    return nccl_->sends() ? nccl_->try_push(piece, stream) : ipc_->try_push(piece, stream);
  }
  void expect(size_t bytes) override { incoming().expect(bytes); }
  bool has_arrived() override { return incoming().has_arrived(); }
  void pop(Block to, GpuStream stream) override { incoming().pop(to, stream); }
  void on_frame(const Frame& frame) override { nccl_->on_frame(frame); }
  bool progress() override { return nccl_->progress(); }
  bool busy() const override { return nccl_->busy(); }
  bool flushed() override { return ipc_->flushed() && nccl_->flushed(); }

 private:
  GpuPipe& incoming() const { return nccl_->receives() ? static_cast<GpuPipe&>(*nccl_) : *ipc_; }

  const std::unique_ptr<IpcPipe> ipc_;
  const std::unique_ptr<NcclPipe> nccl_;
};

}  // namespace mesh
