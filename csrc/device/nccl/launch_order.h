#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "base/clock.h"

namespace mesh {

// Puts all of a job's NCCL launches in one order, without a coordinator (Skeen's algorithm).
//
// NCCL can deadlock unless the ranks launch in the same order, over all communicators, and mesh's
// threads launch whenever their peers are ready. So each party to a launch proposes a number above
// all that it has seen, and the highest proposal counts. A rank launches by rising numbers; one
// that is still only a proposal holds up the higher ones, since it may stay below them.
//
// A collective saves an exchange by proposing *early*, before the other members have arrived. One
// of them may first need a launch that this proposal holds up, so an early proposal lapses once
// it has been in the way for kLapse. No member uses the early proposals of a call whose members
// arrived over kLongestSpread apart, which is far less. They then propose again.
class LaunchOrder {
 public:
  static constexpr Duration kLapse = 1s, kLongestSpread = 250ms;

  LaunchOrder(int rank, bool is_agreed) : rank_(rank), is_agreed_(is_agreed) {}

  // Has NCCL keep the host's order on the device too. Call it before making a communicator.
  void enforce_on_device();

  // A place in the order, from the proposal until the launch has been made or given up.
  class Turn {
   public:
    explicit Turn(LaunchOrder& order, bool is_early = false);
    Turn(const Turn&) = delete;
    ~Turn();

    uint64_t number() const { return place_->first; }
    // Call once, with the highest of the other parties' proposals.
    void settle(uint64_t highest);
    bool is_settled() const { return is_settled_; }
    bool has_come();
    // Whether another launch has had to wait for this early proposal for a noticeable time.
    bool was_in_the_way() const;
    bool has_lapsed() const;

   private:
    LaunchOrder& order_;
    std::multimap<uint64_t, Turn*>::iterator place_;
    const bool is_early_;
    std::optional<Instant> noticed_at_;  // A launch behind this one last looked at it then.
    Duration in_the_way_for_{};
    bool is_settled_ = false;
    bool has_lapsed_ = false;
  };

 private:
  static constexpr int kRankBits = 22;  // They make every proposal unique.

  const uint64_t rank_;
  const bool is_agreed_;
  std::mutex mutex_;
  uint64_t clock_ = 0;
  std::multimap<uint64_t, Turn*> waiting_;
};

}  // namespace mesh
