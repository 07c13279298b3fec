#pragma once

#include <mutex>

#include "base/function_ref.h"
#include "base/spin_lock.h"
#include "base/threads.h"
#include "runtime/runtime.h"

namespace mesh {

// The engine's lock, and the one loop in which a rank waits.
//
// Whichever thread waits also moves everybody's messages along, and a thread of mesh's steps in
// only for work that nobody waits for. A thread that has nothing to do polls without the lock, and
// nothing sleeps while it holds the lock.
class Progress {
 public:
  // Holds the lock, and gives access to what it guards.
  class Lock {
   public:
    explicit Lock(Progress& progress, Caller* caller = nullptr) : progress_(progress) {
      if (!progress.mutex_.try_lock()) progress.await_lock(caller);
    }
    Lock(Progress& progress, std::adopt_lock_t) : progress_(progress) {}
    Lock(const Lock&) = delete;
    ~Lock() { progress_.unlock(changed, own_waits); }

    Runtime* operator->() const { return &progress_.runtime_; }

    bool changed = true;  // Whether other waiting threads of this rank should look again.
    int own_waits = 0;

   private:
    Progress& progress_;
  };

  // The same for a holder that changes nothing which another thread waits for.
  class QuietLock : public Lock {
   public:
    explicit QuietLock(Progress& progress, Caller* caller = nullptr) : Lock(progress, caller) {
      changed = false;
    }
  };

  Progress(Runtime& runtime, Monitor& monitor, const Settings& settings);
  ~Progress() { peers().on_new_connection(nullptr); }

  // Waits until `ready`, and returns false if the caller's timeout passes first. It throws on an
  // interrupt, a deadlock, and the failure of an awaited rank's call. Once the wait has grown long,
  // it calls `check`, which may throw too, and `describe`.
  bool wait(Caller& caller, FunctionRef<bool> ready, FunctionRef<void> check,
            FunctionRef<Awaiting> describe);
  // This is for a wait that needs no particular rank, and that no cancellation ends.
  bool wait(Caller& caller, FunctionRef<bool> ready);
  // Does what can be done without waiting.
  void poll(Caller& caller);
  // Ends the chosen requests. Returns once no peer can touch their buffers.
  void cancel(const std::function<std::vector<Request*>(Runtime&)>& choose,
              const std::function<std::exception_ptr(const Request&)>& reason);

  // On success, the caller must adopt the lock.
  bool try_lock() { return mutex_.try_lock(); }
  // Has the progress thread run the work's callbacks, since no caller waits for it.
  void settle_later(std::shared_ptr<Work> work);
  void stop_thread();

  Error timeout_error(const Request& request, Duration timeout) const;
  bool has_cancellations() const { return runtime_.cancellation.is_in_use(); }
  PeerTable& peers() const { return runtime_.peers; }
  Monitor& monitor() const { return monitor_; }
  const Settings& settings() const { return settings_; }

 private:
  class Waiting;

  void await_lock(Caller* caller);
  void unlock(bool changed, int own_waits);
  void publish_state();

  bool has_news(bool take_in) const;
  bool try_advance(bool take_in);
  bool advance(Caller& caller, bool take_in);
  void expire_requests(Caller& caller, Instant now);
  void throw_if_awaited_rank_failed(Caller& caller, FunctionRef<bool> ready,
                                    FunctionRef<Awaiting> describe, Instant started);
  bool background_step();

  Runtime& runtime_;
  Monitor& monitor_;
  const Settings& settings_;
  const Poller& poller_;
  Doorbell& doorbell_;
  SpinLock mutex_;
  bool was_idle_ = false;

  // These mirror the state under the lock, so that idle threads need not take it.
  std::atomic<bool> busy_{false};
  std::atomic<bool> awaits_gpu_{false};
  std::atomic<bool> has_announced_{false};
  std::atomic<bool> has_failure_notices_{false};
  std::atomic<bool> unattended_{false};  // There is work that no blocking call is responsible for.
  std::atomic<bool> unsettled_{false};
  std::atomic<Instant> next_deadline_{kNever};

  std::atomic<bool> has_peers_to_tell_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> lock_waiters_{0};
  std::atomic<int> waiters_{0};
  ProgressThread thread_;
};

}  // namespace mesh
