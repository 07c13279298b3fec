#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <thread>

#include "collective/engine.h"
#include "collective/gpu/gpu_group.h"
#include "collective/hierarchical/hierarchical.h"
#include "collective/shm/workspace.h"

namespace mesh {

// Runs the collectives of a procedure.
class Steps {
 public:
  Steps(Communicator& communicator, Caller& caller)
      : communicator_(communicator), caller_(caller) {}
  void run(const Collective& call);
  void run_without_timeout(const Collective& call);
  const Group& group() const;

 private:
  Communicator& communicator_;
  Caller& caller_;
};

// One or more collectives that run without another call of this rank in between.
class Procedure : public Attachment {
 public:
  // What errors call it before it has begun.
  virtual Signature signature() const = 0;
  virtual void perform(Steps& steps) = 0;
  // The ordinal of the GPU that its data is on, or kOnHost.
  virtual int gpu() const { return kOnHost; }
};

class SingleCall final : public Procedure {
 public:
  explicit SingleCall(const Collective& call) : call_(call) {}
  Signature signature() const override { return call_.signature; }
  void perform(Steps& steps) override { steps.run(call_); }

 private:
  Collective call_;
};

// One group's messages and collectives. mon.*, the torch backend and gradient sync all call this.
//
// Collectives run one at a time, in the order of the calls. A blocking one runs on its caller's
// thread. An asynchronous one runs on the group's worker thread, or on a thread that waits for it.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(std::shared_ptr<Engine> engine, Group group, Duration timeout);

  const Group& group() const { return *group_; }
  Engine& engine() const { return *engine_; }
  Duration timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Duration timeout) { timeout_.store(timeout, std::memory_order_relaxed); }
  bool spans_hosts() const { return hierarchical_.has_value(); }
  // The index in the group of a global rank, or -1.
  int member_of(int64_t rank) const {
    return rank >= 0 && rank < std::ssize(members_) ? members_[rank] : -1;
  }

  void run(Caller& caller, Request& request, Request* second = nullptr) {
    admit();
    messenger_.run(caller, request, second);
  }
  void start(Caller& caller, const std::shared_ptr<Request>& request) {
    admit();
    request->held_group = group_;
    request->driver = driver_;
    messenger_.start(caller, request);
  }
  int probe(Caller& caller, int source, int tag) {
    admit();
    return messenger_.probe(caller, *group_, source, tag);
  }

  void run(Caller& caller, Procedure& procedure);
  std::shared_ptr<Work> start(Caller& caller, std::unique_ptr<Procedure> procedure);

  // Throws if the GPU's part of an earlier collective was cut short.
  void require_gpu_results() const { gpu_group_.require_intact(); }
  // Returns the generation in which the caller's next collective will run. It changes when a
  // cancellation has left the members with different histories.
  uint32_t await_generation(Caller& caller, const Signature& call, bool after_other_scopes);
  const char* gpu_route() const { return gpu_group_.route_name(); }

 private:
  friend class Engine;
  friend class Steps;
  class Job;
  class Turn;

  // For the engine's use in closing. stop() returns how many asynchronous calls it cut short.
  void finish_pending(Caller& caller);
  size_t stop(const char* why);
  void leave() { control_.leave(workspace_.memory()); }
  // Ends the collectives of a scope that has been cancelled on this rank.
  void cancel(const ScopePtr& scope);

  // Every call starts with this.
  void admit() const {
    messenger_.require_own_process();
    UserThreads::note_this_thread();
    if (const char* why = stopped_.load(std::memory_order_acquire)) fail(Failure::other, why);
  }
  void execute(Caller& caller, Procedure& procedure);
  bool prepare_to_repeat(Caller& caller, const Signature& call);
  void follow_cancellations(Caller& caller, const Signature& call);
  bool runs_ahead() const;
  void renew(Caller& caller, uint32_t generation);
  void give_up(const Signature& call, const Error* error);  // Null for an interrupt.
  void require_in_step() const;
  void require_in_step_or_renewal();

  void await_turn(Caller& caller, std::unique_lock<std::mutex>& lock, const Signature& call);
  bool await_jobs(Caller& caller);
  void await_job(Caller& caller, Job& job);
  template <class Ready>
  bool sleep_until(Caller& caller, std::unique_lock<std::mutex>& lock, Ready ready,
                   const Signature* call = nullptr);
  bool front_job_can_run() const {
    return runner_ == std::thread::id() && !queue_.empty() && queue_.front();
  }
  std::shared_ptr<Job> run_front_job(std::unique_lock<std::mutex>& lock, Caller* waiting);
  void announce_change();
  void work();

  const std::shared_ptr<Engine> engine_;
  Messenger& messenger_;
  const std::weak_ptr<RequestDriver> driver_;
  const std::shared_ptr<const Group> group_;
  std::vector<int> members_;
  std::atomic<Duration> timeout_;
  GroupControl control_;
  Workspace workspace_;
  std::optional<Hierarchical> hierarchical_;
  GpuGroup gpu_group_;
  std::atomic<const char*> stopped_{nullptr};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable worker_needed_;
  // These calls wait for their turn. A blocking one is null.
  std::list<std::shared_ptr<Job>> queue_;
  std::thread::id runner_;                     // The thread whose turn it is.
  std::list<std::shared_ptr<Job>> unsettled_;  // Run by the worker, and waiting for its callbacks.
  bool running_job_ = false;
  uint64_t latest_scope_ = 0;  // This is the scope of the running collective, or of the last.
  int sleepers_ = 0;
  Instant called_ = kNever;    // This is when the running collective was queued, if it was.
  ScopePtr owed_abandonment_;  // Its collectives were dropped while an earlier one was running.
  std::deque<uint64_t> recent_scopes_;  // These are kept only where members can run ahead.
  std::optional<Error> out_of_step_;
  Departure reason_out_of_step_{};
  bool is_forgiven_ = false;  // A cancellation has come since, whose renewal clears that error.
  std::thread worker_;
};

}  // namespace mesh
