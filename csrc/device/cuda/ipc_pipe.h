#pragma once

#include "device/cuda/staging_pool.h"

namespace mesh {

// Messages between the GPUs of two ranks of one host. The sender copies into its staging pool, and
// the receiver out of it.
//
// The hosts look at the counters, and no stream waits for the other process. So a piece that its
// sender died before writing is never taken for data.
class IpcPipe final : public GpuPipe {
 public:
  IpcPipe(Gpu& gpu, Arena& arena, StagingPool& pool, std::shared_ptr<ShmConnection> peer,
          int peer_rank)
      : gpu_(gpu), arena_(arena), pool_(pool), peer_(std::move(peer)), peer_rank_(peer_rank) {}
  ~IpcPipe() override;

  const char* route() const override { return "CUDA IPC"; }
  uint64_t open() override;
  void connect(uint64_t address) override;
  bool try_push(Block piece, GpuStream stream) override;
  void expect(size_t bytes) override;
  bool has_arrived() override;
  void pop(Block to, GpuStream stream) override;
  bool flushed() override;

 private:
  struct Incoming;

  Block open_segment(Incoming& incoming, uint64_t address);

  Gpu& gpu_;
  Arena& arena_;
  StagingPool& pool_;
  const std::shared_ptr<ShmConnection> peer_;
  const int peer_rank_;
  std::shared_ptr<StreamCounters> out_;
  std::shared_ptr<Incoming> in_;
  uint64_t pushed_ = 0;
  uint64_t popped_ = 0;
};

}  // namespace mesh
