#pragma once

#include <deque>

#include "device/cuda/device_memory.h"
#include "device/nccl/launch_order.h"
#include "device/nccl/nccl_comm.h"

namespace mesh {

// Messages between two ranks' GPUs over NCCL. Each direction has a communicator of its own.
//
// NCCL moves pieces between slots of mesh's, and only once the hosts have matched them and agreed
// on a place in the launch order. So a send is never launched without its receive, and a call can
// be given up while its pieces are under way.
class NcclPipe final : public GpuPipe {
 public:
  NcclPipe(Gpu& gpu, LaunchOrder& order, Outbox& outbox, size_t piece_bytes)
      : gpu_(gpu), order_(order), outbox_(outbox), piece_bytes_(piece_bytes) {}
  ~NcclPipe() override;

  uint64_t open() override;
  void connect(uint64_t address) override;
  bool try_push(Block piece, GpuStream stream) override;
  void expect(size_t bytes) override;
  bool has_arrived() override;
  void pop(Block to, GpuStream stream) override;
  void on_frame(const Frame& frame) override;
  bool progress() override;
  bool busy() const override;
  bool flushed() override { return taken_ == out_.added; }

 private:
  struct Slots;
  struct Piece {
    size_t bytes;
    std::optional<LaunchOrder::Turn> turn{};
    bool issued = false;
  };
  struct Direction {
    std::shared_ptr<Slots> slots;
    std::optional<NcclComm> comm;
    std::deque<Piece> unlaunched;
    // Counts of pieces. One that has left needs its slot no more, as far as the host can tell.
    uint64_t added = 0, launched = 0, left = 0;
  };

  void tell(int what, uint64_t number);
  bool propose();
  bool launch(Direction& direction);

  Gpu& gpu_;
  LaunchOrder& order_;
  Outbox& outbox_;
  const size_t piece_bytes_;
  Direction out_, in_;
  std::optional<nccl::UniqueId> out_id_;
  uint64_t taken_ = 0;  // Pieces that the peer says have arrived.
};

}  // namespace mesh
