#pragma once

#include "device/cuda/staging.h"

namespace mesh {

// Messages between the GPUs of two ranks of one host. The sender copies into slots of its own, and
// the receiver out of them.
//
// The hosts look at the counters, and no stream waits for the other process. So a piece that its
// sender died before writing is never taken for data.
class IpcPipe final : public GpuPipe {
 public:
  IpcPipe(Gpu& gpu, Arena& arena, std::shared_ptr<ShmConnection> peer, int peer_rank,
          size_t piece_bytes)
      : gpu_(gpu),
        arena_(arena),
        peer_(std::move(peer)),
        peer_rank_(peer_rank),
        piece_bytes_(piece_bytes) {}
  ~IpcPipe() override;

  uint64_t open() override;
  void connect(uint64_t address) override;
  bool try_push(Block piece, GpuStream stream) override;
  void expect(size_t bytes) override;
  bool has_arrived() override;
  void pop(Block to, GpuStream stream) override;
  bool flushed() override;

 private:
  Block slot(const Staging& staging, uint64_t piece) const;

  Gpu& gpu_;
  Arena& arena_;
  const std::shared_ptr<ShmConnection> peer_;
  const int peer_rank_;
  const size_t piece_bytes_;
  std::shared_ptr<OwnStaging> out_;
  std::shared_ptr<PeerStaging> in_;
  uint64_t pushed_ = 0;
  uint64_t popped_ = 0;
};

}  // namespace mesh
