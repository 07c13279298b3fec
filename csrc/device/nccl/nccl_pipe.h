#pragma once

#include <deque>

#include "device/cuda/staging_pool.h"
#include "device/nccl/launch_order.h"
#include "device/nccl/nccl_comm.h"

namespace mesh {

class Outbox;

// Messages between two ranks' GPUs over NCCL. Each direction has a communicator of its own.
//
// NCCL moves pieces between the ranks' staging pools, and only once the hosts have matched them and
// agreed on a place in the launch order. So a send is never launched without its receive, and a
// call can be given up while its pieces are under way.
//
// A receive also ends, with garbage, if its sender aborts. So a piece counts as arrived only when
// the sender's host has confirmed that its send ended well.
class NcclPipe final : public GpuPipe {
 public:
  NcclPipe(Gpu& gpu, StagingPool& pool, LaunchOrder& order, Outbox& outbox, int peer_rank)
      : gpu_(gpu), pool_(pool), order_(order), outbox_(outbox), peer_rank_(peer_rank) {}
  ~NcclPipe() override;

  bool sends() const { return out_id_ || out_.comm; }
  bool receives() const { return in_.comm.has_value(); }

  const char* route() const override { return "NCCL"; }
  uint64_t open() override;
  void connect(uint64_t address) override;
  bool try_push(Block piece, GpuStream stream) override;
  void expect(size_t bytes) override;
  bool has_arrived() override;
  void pop(Block to, GpuStream stream) override;
  void on_frame(const Frame& frame) override;
  bool progress() override;
  bool busy() const override;
  bool flushed() override { return taken_ == out_.left + out_.pieces.size(); }

 private:
  struct Piece {
    explicit Piece(size_t bytes) : bytes(bytes) {}

    const size_t bytes;
    Block slot{};
    // It follows the latest use of the slot. The pool takes the slot back when only it holds this.
    std::shared_ptr<GpuEvent> used{};
    std::optional<LaunchOrder::Turn> turn{};
    bool issued = false;
  };
  struct Direction {
    std::optional<NcclComm> comm;
    std::deque<Piece> pieces;
    size_t launched = 0;  // So many of `pieces` are.
    uint64_t left = 0;    // So many have left `pieces`.
  };

  void tell(int what, uint64_t number);
  bool take_slot(Direction& direction, Piece& piece);
  bool propose();
  bool launch(Direction& direction);
  bool has_moved_oldest(Direction& direction);
  uint64_t drop_oldest(Direction& direction);

  Gpu& gpu_;
  StagingPool& pool_;
  LaunchOrder& order_;
  Outbox& outbox_;
  const int peer_rank_;
  Direction out_, in_;
  std::optional<nccl::UniqueId> out_id_;
  uint64_t confirmed_ = 0;  // Pieces that the peer says were sent well.
  uint64_t taken_ = 0;      // Pieces that the peer says have arrived.
};

}  // namespace mesh
