#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "base/caller.h"
#include "base/function_ref.h"
#include "diagnostics/status.h"

namespace mesh {

// Watches the long waits of a host's ranks, for stragglers and deadlocks.
//
// A rank is stuck if, for a whole period, nothing has moved there although its waits kept looking.
// One that computes has no wait, and one that is stopped does not look. A deadlock is a set of
// stuck ranks in which every wait needs a rank of the set. Each rank looks only at those that it
// waits for, directly or through others, until those form a cycle.
class Monitor {
 public:
  // Returns the status of a rank of this host, or null if that is not connected. With the second
  // argument it starts to connect, so that a later call succeeds.
  using Lookup = std::function<RankStatus*(int, bool)>;

  Monitor(int rank, RankStatus& own, Duration warn_after, Lookup lookup);

  RankStatus& own() const { return own_; }
  // What these ranks are doing, as far as they are on this host. Starts with a line break.
  std::string describe(std::span<const int> ranks) const;

  // This counts over all work. A callback may send something, and so end what looks like a
  // deadlock.
  static inline std::atomic<int> pending_callbacks{0};

  // One wait.
  class Watch {
   public:
    Watch(Monitor& monitor, Caller& caller, FunctionRef<Awaiting> describe)
        : monitor_(monitor), caller_(caller), describe_(describe) {}
    Watch(const Watch&) = delete;
    ~Watch() {
      if (slot_) hide();
    }

    // Call every tick, with no lock held, after looking for news in vain. May warn or throw.
    void look(Instant now);
    // Call before any other reason to fail, which may be a consequence of the deadlock.
    void throw_if_deadlocked() const;

   private:
    void show(const Awaiting& awaiting);
    void hide();

    Monitor& monitor_;
    Caller& caller_;
    FunctionRef<Awaiting> describe_;
    WaitSlot* slot_ = nullptr;
    Instant since_{};
    uint64_t serial_ = 0;
    std::vector<int> shown_ranks_;
    bool warned_of_straggler_ = false;
    bool warned_of_deadlock_ = false;
  };

 private:
  struct Sample {
    uint64_t activity;
    std::map<uint64_t, uint64_t> looks;  // By serial.
    std::vector<ShownWait> waits;
    bool is_sure;  // Nothing but these waits can act for the rank.
  };
  using Samples = std::map<int, Sample>;

  RankStatus* status_of(int rank) const { return rank == rank_ ? &own_ : lookup_(rank, false); }
  std::set<int> find_awaited_ranks() const;
  bool waits_in_a_cycle(std::set<int> ranks) const;
  // Reports a deadlock, or returns a warning about a possible one.
  std::string examine(Instant now);
  std::set<int> find_deadlock(const Samples& earlier, const Samples& latest, bool only_sure) const;
  void report_deadlock(const std::set<int>& ranks, const Samples& samples);

  const int rank_;
  RankStatus& own_;
  const Duration warn_after_;
  const Lookup lookup_;
  std::atomic<uint64_t> next_serial_{1};
  std::mutex mutex_;
  Samples earlier_;
  std::set<int> sampled_ranks_;
  Instant sampled_at_{};
  Instant searched_at_{};
};

}  // namespace mesh
