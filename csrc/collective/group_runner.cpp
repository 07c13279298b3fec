#include "collective/group_runner.h"

#include "collective/shm/algorithms.h"

namespace mesh {

const Group& Steps::group() const { return runner_.group_; }

void Steps::run(const Collective& call) { runner_.run_step(caller_, {&call, 1}); }

void Steps::run_coalesced(std::span<const Collective> calls) { runner_.run_step(caller_, calls); }

void Steps::await_gpu(const Signature& call, FunctionRef<bool> has_finished) {
  runner_.control_.poll_until(caller_, call, has_finished);
  runner_.gpu_group_.await_verdict(caller_, call);
}

void Steps::run_without_timeout(const Collective& call) {
  RelayCaller patient(kForever, &caller_);
  runner_.run_step(patient, {&call, 1});
}

GroupRunner::GroupRunner(Engine& engine, const Group& group)
    : engine_(engine),
      group_(group),
      control_(group, engine.progress(), engine.messenger()),
      workspace_(control_, local_part(group, engine.world())),
      gpu_group_(control_, engine, workspace_, hierarchical_) {
  if (workspace_.size() != group.size()) hierarchical_.emplace(control_, workspace_);
}

void GroupRunner::run_step(Caller& caller, std::span<const Collective> calls) {
  const Collective& call = calls.front();
  for (;;) {
    try {
      workspace_.begin(caller, call.signature);
      if (call.signature.on_gpu) return gpu_group_.run(caller, calls);
      return hierarchical_ ? hierarchical_->run(caller, call) : run_in_workspace(workspace_, call);
    } catch (const Error& error) {
      if (!error.unanimous) caller.release(), workspace_.abandon();
      if (error.failure != Failure::cancelled || !prepare_to_repeat(caller, call.signature)) throw;
    } catch (...) {
      caller.release(), workspace_.abandon();
      throw;
    }
  }
}

void GroupRunner::execute(Caller& caller, Procedure& procedure, Instant called) {
  const Signature signature = procedure.signature();
  const uint64_t bytes = signature.bytes();
  const uint64_t name = signature.purpose == Purpose::none
                            ? uint64_t(signature.kind)
                            : RankStatus::kFirstPurpose + uint64_t(signature.purpose);
  Progress& progress = engine_.progress();
  progress.monitor().own().note_call(name, -1, bytes);
  caller.before_copy(bytes);
  called_ = called;
  if (caller.scope() && !engine_.settings().agree_between_hosts) note_scope(caller.scope_id());
  if (progress.has_cancellations()) [[unlikely]]
    follow_cancellations(caller, signature);
  control_.has_agreed = false;
  Steps steps(*this, caller);
  try {
    procedure.perform(steps);
    control_.note_finished();
  } catch (const Error& error) {
    error.unanimous ? control_.note_finished() : give_up(signature, &error);
    throw;
  } catch (...) {
    give_up(signature, nullptr);
    throw;
  }
}

// A collective of a later scope may have begun before this rank heard of the cancellation. It has
// written nothing until all members have agreed, so it can start again in the next generation.
bool GroupRunner::prepare_to_repeat(Caller& caller, const Signature& call) {
  control_.abandon_running(caller.scope());
  if (control_.has_agreed || control_.cancellation(caller.scope_id(), call)) {
    control_.note_reported();
    return false;
  }
  const uint32_t generation = group_.generation;
  follow_cancellations(caller, call);
  return group_.generation != generation;
}

void GroupRunner::follow_cancellations(Caller& caller, const Signature& call) {
  const auto require_own_scope = [&] {
    if (const auto error = control_.cancellation(caller.scope_id(), call)) throw *error;
  };
  try {
    for (;;) {
      require_own_scope();
      const uint32_t generation = control_.await_generation(caller, call, called_);
      // The wait may have brought the news that it was this very scope which ended the generation.
      require_own_scope();
      if (generation == group_.generation) break;
      renew(caller, generation);
      try {
        if (is_out_of_step_.load()) break;
        control_.meet(caller, call);
      } catch (const Error& error) {
        if (error.failure != Failure::cancelled) throw;
        control_.abandon_running(caller.scope());
      }
    }
  } catch (const Error& error) {
    error.failure == Failure::cancelled ? control_.skip(caller.scope()) : give_up(call, &error);
    throw;
  } catch (...) {
    give_up(call, nullptr);
    throw;
  }
  control_.require_not_overtaken(caller, call);
  require_in_step();
}

void GroupRunner::renew(Caller& caller, uint32_t generation) {
  caller.release();
  gpu_group_.finish(caller);  // Earlier collectives that all members have launched stay valid.
  if (gpu_group_.has_graphs()) {
    caller.warn(concat("rank ", engine_.rank(),
                       " must capture its CUDA graphs again: the group "
                       "whose collectives they hold has been renewed after a call that failed"));
  }
  gpu_group_.reset();
  workspace_.reset();
  const bool took_part = control_.renew(generation);
  std::unique_lock lock(mutex_);
  if (std::exchange(is_forgiven_, false) || !took_part) out_of_step_.reset();
  is_out_of_step_.store(out_of_step_.has_value());
  if (!out_of_step_) return;
  // This rank skipped a collective after the cancellation, so it is still out of step.
  const Departure departure = reason_out_of_step_;
  lock.unlock();
  control_.give_up(departure);
}

void GroupRunner::give_up(const Signature& call, const Error* error) {
  if (error && error->failure == Failure::cancelled) return;  // The group will be renewed.
  const Departure departure = error ? departure_for(*error) : Departure{Departure::interrupted};
  {
    const std::lock_guard lock(mutex_);
    const bool is_known = out_of_step_ && !is_forgiven_;
    is_forgiven_ = false;
    if (is_known) return;
    const bool lost_peer = departure.cause == Departure::lost_peer;
    reason_out_of_step_ = departure;
    out_of_step_ = Error(
        lost_peer ? Failure::peer_died : Failure::other,
        concat("this group can run no more collectives, because an earlier one ended half-way (",
               error ? error->what() : describe(call, group_) + " was interrupted",
               "). Messages still work. Make a new group, or shut down and init again"),
        departure.culprit);
    is_out_of_step_.store(true);
  }
  control_.give_up(departure, error);
}

void GroupRunner::require_in_step() const {
  gpu_group_.require_intact();
  const std::lock_guard lock(mutex_);
  if (out_of_step_) throw *out_of_step_;
}

Error GroupRunner::out_of_step_error() const {
  const std::lock_guard lock(mutex_);
  return out_of_step_.value_or(Error(Failure::other, "this collective was interrupted"));
}

bool GroupRunner::has_timed_out() const {
  const std::lock_guard lock(mutex_);
  return out_of_step_ && reason_out_of_step_.cause == Departure::timed_out;
}

void GroupRunner::note_scope(uint64_t scope) {
  constexpr size_t kScopesKept = 1024;
  const std::lock_guard lock(mutex_);
  if (recent_scopes_.empty() || recent_scopes_.back() != scope) recent_scopes_.push_back(scope);
  if (recent_scopes_.size() > kScopesKept) recent_scopes_.pop_front();
}

bool GroupRunner::on_cancelled(const ScopePtr& scope, bool was_latest) {
  // Without MESH_AGREE, a member may have launched GPU collectives which the others never began.
  const bool can_run_ahead = gpu_group_.route_name() != nullptr;
  std::unique_lock lock(mutex_);
  const bool ran_ahead = can_run_ahead && std::ranges::count(recent_scopes_, scope->id) != 0;
  if (ran_ahead && !was_latest) {
    lock.unlock();
    const Error error(Failure::other,
                      "with MESH_AGREE=0, this rank ran ahead of a call that failed");
    give_up({Kind::barrier}, &error);
    // A renewal would lose what it has sent since, so the next generation cannot serve either.
    control_.give_up({.cause = Departure::failed, .generation = 1});
    return false;
  }
  // A group that was out of step gets a new start, if the scope used it or covers all its members.
  const auto is_inside = [&](int rank) {
    return scope->includes(engine_.world().peers[rank].process);
  };
  const bool is_forgiven = (out_of_step_ || gpu_group_.has_failed()) &&
                           (was_latest || std::ranges::all_of(group_.ranks, is_inside));
  is_forgiven_ |= is_forgiven;
  lock.unlock();
  if (is_forgiven) control_.abandon_running(scope);
  return ran_ahead && !is_forgiven;
}

void GroupRunner::free_routes() {
  if (hierarchical_) hierarchical_->free_buffers();
  gpu_group_.reset();
}

}  // namespace mesh
