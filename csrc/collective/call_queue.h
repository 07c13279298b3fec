#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "base/spin_lock.h"
#include "collective/group_runner.h"

namespace mesh {

// Lets a group's collectives run one at a time, in the order of the calls.
//
// A blocking one runs on its caller's thread. An asynchronous one, a job, runs on the group's
// worker thread, or on a thread that waits for it.
//
// Waking the worker costs several times as much as a small collective. So while the user waits for
// each job as soon as it has started, the worker is not woken, and only looks in now and then.
class CallQueue : public std::enable_shared_from_this<CallQueue> {
 public:
  CallQueue(std::shared_ptr<Engine> engine, std::shared_ptr<const Group> group)
      : engine_(std::move(engine)), group_(std::move(group)), runner_(*engine_, *group_) {}

  GroupRunner& runner() { return runner_; }

  void run(Caller& caller, Procedure& procedure);
  std::shared_ptr<Work> start(Caller& caller, std::unique_ptr<Procedure> procedure);

  // Waits for all jobs. Returns false if the caller's timeout passes first.
  bool await_jobs(Caller& caller);
  // Waits for the jobs of scopes other than the caller's.
  void await_other_scopes(Caller& caller, const Signature& call);
  // Ends the collectives of a scope that has been cancelled on this rank.
  void cancel(const ScopePtr& scope);
  // Ends all collectives, and refuses later ones. Returns how many jobs it cut short.
  size_t stop(const char* why);
  void require_not_stopped() const {
    if (const char* why = stopped_.load(std::memory_order_acquire)) fail(Failure::other, why);
  }

 private:
  class Job;
  class Turn;

  void await_turn(Caller& caller, std::unique_lock<SpinLock>& lock, const Signature& call);
  void await_job(Caller& caller, Job& job);
  template <class Ready>
  bool sleep_until(Caller& caller, std::unique_lock<SpinLock>& lock, Ready ready,
                   const Signature* call = nullptr);
  bool front_job_can_run() const {
    return turn_holder_ == std::thread::id() && !queue_.empty() && queue_.front();
  }
  std::shared_ptr<Job> run_front_job(std::unique_lock<SpinLock>& lock, Caller* waiting);
  bool is_running() const { return turn_holder_ != std::thread::id(); }
  void skip(const ScopePtr& scope);
  void announce_change();
  void wake_worker();
  void await_work(std::unique_lock<SpinLock>& lock);
  void work();

  const std::shared_ptr<Engine> engine_;
  const std::shared_ptr<const Group> group_;
  GroupRunner runner_;
  std::atomic<const char*> stopped_{nullptr};
  SpinLock mutex_;
  std::condition_variable_any changed_;
  std::condition_variable_any worker_needed_;
  std::list<std::shared_ptr<Job>> queue_;  // These wait for their turn. A blocking call is null.
  std::list<std::shared_ptr<Job>> unsettled_;  // The worker has yet to run their callbacks.
  std::thread::id turn_holder_;
  bool running_job_ = false;
  uint64_t latest_scope_ = 0;  // This is the scope of the running collective, or of the last.
  // Collectives of these scopes were dropped while another one was running.
  std::vector<ScopePtr> owed_skips_;
  int sleepers_ = 0;
  bool jobs_are_awaited_at_once_ = false;
  bool worker_naps_ = false;
  uint64_t jobs_started_ = 0;
  std::thread worker_;
};

}  // namespace mesh
