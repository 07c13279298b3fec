#pragma once

#include <deque>

#include "collective/engine.h"
#include "collective/gpu/gpu_group.h"
#include "collective/hierarchical/hierarchical.h"
#include "collective/procedure.h"
#include "collective/shm/workspace.h"

namespace mesh {

// Runs a group's collectives on the route that suits them, and knows whether the members are still
// in step. CallQueue sees to it that only one runs at a time.
class GroupRunner {
 public:
  GroupRunner(Engine& engine, const Group& group);

  GroupControl& control() { return control_; }
  GpuGroup& gpu_group() { return gpu_group_; }
  bool spans_hosts() const { return hierarchical_.has_value(); }

  // `called` is when the procedure was queued, if it was.
  void execute(Caller& caller, Procedure& procedure, Instant called);
  // Throws if the group can run no more collectives, unless a renewal is about to change that.
  void require_usable() {
    if (is_out_of_step_.load(std::memory_order_acquire) || gpu_group_.has_failed()) [[unlikely]] {
      if (!control_.expects_renewal()) require_in_step();
    }
  }
  // This rank has left a collective half-way, or will never begin it. `error` is null for Ctrl-C.
  void give_up(const Signature& call, const Error* error);
  Error out_of_step_error() const;
  bool has_timed_out() const;

  // A scope has been cancelled on this rank. `was_latest` says that the collective which began last
  // was the scope's. Returns whether to act as if one of the scope's collectives had been skipped.
  bool on_cancelled(const ScopePtr& scope, bool was_latest);

  // Frees what only collectives need. None may be running.
  void free_routes();
  void leave() { control_.leave(workspace_.memory()); }

 private:
  friend class Steps;

  void run_step(Caller& caller, std::span<const Collective> calls);
  void require_in_step() const;
  bool prepare_to_repeat(Caller& caller, const Signature& call);
  void follow_cancellations(Caller& caller, const Signature& call);
  void renew(Caller& caller, uint32_t generation);
  void note_scope(uint64_t scope);

  Engine& engine_;
  const Group& group_;
  GroupControl control_;
  Workspace workspace_;
  std::optional<Hierarchical> hierarchical_;
  GpuGroup gpu_group_;
  Instant called_ = kNever;

  mutable std::mutex mutex_;
  std::atomic<bool> is_out_of_step_{false};
  std::optional<Error> out_of_step_;
  Departure reason_out_of_step_{};
  bool is_forgiven_ = false;  // A cancellation has come since, whose renewal clears that error.
  std::deque<uint64_t> recent_scopes_;  // These are kept only where members can run ahead.
};

}  // namespace mesh
