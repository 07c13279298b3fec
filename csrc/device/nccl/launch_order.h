#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <set>

namespace mesh {

// Puts all of a job's NCCL launches in one order, without a coordinator (Skeen's algorithm).
//
// NCCL can deadlock unless the ranks launch in the same order, over all communicators, and mesh's
// threads launch whenever their peers are ready. So each party to a launch proposes a number above
// all that it has seen, and the highest proposal counts. A rank launches by rising numbers; one
// that is still only a proposal holds up the higher ones, since it may stay below them.
class LaunchOrder {
 public:
  explicit LaunchOrder(int rank) : rank_(rank) {}

  // A place in the order, from the proposal until the launch has been made or given up.
  class Turn {
   public:
    explicit Turn(LaunchOrder& order) : order_(order) {
      const std::lock_guard lock(order.mutex_);
      number_ = ++order.clock_ << kRankBits | order.rank_;
      order.waiting_.insert(number_);
    }
    Turn(const Turn&) = delete;
    ~Turn() {
      const std::lock_guard lock(order_.mutex_);
      order_.waiting_.erase(order_.waiting_.find(number_));
    }

    uint64_t number() const { return number_; }
    // Call once, with the highest of the other parties' proposals.
    void settle(uint64_t highest) {
      const std::lock_guard lock(order_.mutex_);
      order_.waiting_.erase(order_.waiting_.find(number_));
      number_ = std::max(number_, highest);
      order_.waiting_.insert(number_);
      order_.clock_ = std::max(order_.clock_, number_ >> kRankBits);
      settled_ = true;
    }
    bool is_settled() const { return settled_; }
    bool has_come() const {
      const std::lock_guard lock(order_.mutex_);
      return settled_ && *order_.waiting_.begin() == number_;
    }

   private:
    LaunchOrder& order_;
    uint64_t number_;
    bool settled_ = false;
  };

 private:
  static constexpr int kRankBits = 22;  // They make every proposal unique.

  const uint64_t rank_;
  std::mutex mutex_;
  uint64_t clock_ = 0;
  std::multiset<uint64_t> waiting_;
};

}  // namespace mesh
