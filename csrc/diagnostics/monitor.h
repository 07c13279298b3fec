#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "base/caller.h"
#include "base/function_ref.h"
#include "diagnostics/sample.h"

namespace mesh {

class JobMonitor;

// Watches a rank's long waits, for stragglers and deadlocks.
//
// In a job of one host, each rank looks for a deadlock in the shared status of those that it waits
// for, directly or through others. In a job of several, it leaves the search to a JobMonitor.
class Monitor {
 public:
  // Returns the status of a rank of this host, or null if that is not connected. With the second
  // argument it starts to connect, so that a later call succeeds.
  using Lookup = std::function<RankStatus*(int, bool)>;

  Monitor(int rank, RankStatus& own, Duration warn_after, Lookup lookup);

  // Call before the first wait.
  void cover_other_hosts(JobMonitor& job) { job_ = &job; }

  RankStatus& own() const { return own_; }
  // What these ranks are doing, as far as that is known without waiting. Starts with a line break.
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
  RankStatus* status_of(int rank) const { return rank == rank_ ? &own_ : lookup_(rank, false); }
  std::set<int> find_awaited_ranks() const;
  bool waits_in_a_cycle(std::set<int> ranks) const;
  Samples sample(const std::set<int>& ranks) const;
  void examine(Instant now);

  const int rank_;
  RankStatus& own_;
  const Duration warn_after_;
  const Lookup lookup_;
  JobMonitor* job_ = nullptr;
  std::atomic<uint64_t> next_serial_{1};
  std::mutex mutex_;
  Samples earlier_;
  Instant sampled_at_{};
  Instant searched_at_{};
};

}  // namespace mesh
