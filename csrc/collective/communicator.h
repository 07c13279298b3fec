#pragma once

#include "collective/call_queue.h"

namespace mesh {

// One group's messages and collectives. mon.*, the torch backend and gradient sync all call this.
class Communicator {
 public:
  Communicator(std::shared_ptr<Engine> engine, Group group, Duration timeout);

  const Group& group() const { return *group_; }
  Engine& engine() const { return *engine_; }
  Duration timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Duration timeout) { timeout_.store(timeout, std::memory_order_relaxed); }
  bool spans_hosts() const { return calls_->runner().spans_hosts(); }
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

  void run(Caller& caller, Procedure& procedure) {
    admit();
    if (procedure.gpu() != kOnHost) engine_->gpu().use(procedure.gpu());
    calls_->run(caller, procedure);
  }
  std::shared_ptr<Work> start(Caller& caller, std::unique_ptr<Procedure> procedure) {
    admit();
    return calls_->start(caller, std::move(procedure));
  }

  // Throws what has ended this group's collectives for good, if anything has.
  void require_usable() const { calls_->runner().require_usable(); }
  bool has_timed_out() const { return calls_->runner().has_timed_out(); }
  // Throws if the GPU's part of an earlier collective was cut short.
  const GpuGroup& gpu_group() const { return calls_->runner().gpu_group(); }
  // Returns how many cancelled scopes have left the members with different histories. It first
  // waits for the scopes that are winding down and, if asked to, for other scopes' pending
  // collectives.
  uint64_t count_abandonments(Caller& caller, const Signature& call, bool after_other_scopes);
  const char* gpu_route() const { return calls_->runner().gpu_group().route_name(); }
  uint64_t gpu_rendezvous_count() const { return calls_->runner().gpu_group().rendezvous_count(); }

 private:
  friend class Engine;

  void finish_pending(Caller& caller);
  // Every call starts with this.
  void admit() const {
    messenger_.require_own_process();
    UserThreads::note_this_thread();
    calls_->require_not_stopped();
  }

  const std::shared_ptr<Engine> engine_;
  Messenger& messenger_;
  const std::weak_ptr<RequestDriver> driver_;
  const std::shared_ptr<const Group> group_;
  std::vector<int> members_;
  std::atomic<Duration> timeout_;
  const std::shared_ptr<CallQueue> calls_;
};

}  // namespace mesh
