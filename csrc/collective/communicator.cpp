#include "collective/communicator.h"

#include "collective/shm/algorithms.h"

namespace mesh {
namespace {

// The communicator whose worker this thread is.
thread_local const Communicator* worked_for = nullptr;

}  // namespace

class Communicator::Job final : public Work {
 public:
  Job(Communicator& owner, std::unique_ptr<Procedure> given, const Caller& caller)
      : procedure(*given),
        signature(given->signature()),
        timeout(caller.timeout()),
        scope(caller.scope()),
        called(owner.engine_->progress().has_cancellations() ? Clock::now() : Instant{}),
        owner_(owner.weak_from_this()) {
    attachment = std::move(given);
  }

  void wait(Caller& caller) override {
    if (const auto owner = done() ? nullptr : owner_.lock()) owner->await_job(caller, *this);
    settle(&caller);
    rethrow();
  }
  bool poll(Caller&) override { return done(); }
  uint64_t scope_id() const { return scope ? scope->id : 0; }

  Procedure& procedure;  // Until the job is settled.
  const Signature signature;
  const Duration timeout;
  const ScopePtr scope;
  const Instant called;

 private:
  std::weak_ptr<Communicator> owner_;
};

// Holds the group's turn, and not its lock, for one collective.
class Communicator::Turn {
 public:
  Turn(Communicator& owner, std::unique_lock<std::mutex>& lock, uint64_t scope, const Job* job)
      : owner_(owner), lock_(lock) {
    owner.runner_ = std::this_thread::get_id();
    owner.running_job_ = job != nullptr;
    owner.called_ = job ? job->called : kNever;
    if (std::exchange(owner.latest_scope_, scope) != scope &&
        !owner.engine_->settings().agree_between_hosts) {
      constexpr size_t kScopesKept = 1024;
      owner.recent_scopes_.push_back(scope);
      if (owner.recent_scopes_.size() > kScopesKept) owner.recent_scopes_.pop_front();
    }
    lock.unlock();
  }
  ~Turn() {
    lock_.lock();
    owner_.runner_ = {};
    owner_.running_job_ = false;
    if (owner_.owed_abandonment_) [[unlikely]]
      owner_.control_.abandon_for(std::exchange(owner_.owed_abandonment_, nullptr), true);
    owner_.announce_change();
  }

 private:
  Communicator& owner_;
  std::unique_lock<std::mutex>& lock_;
};

Communicator::Communicator(std::shared_ptr<Engine> engine, Group group, Duration timeout)
    : engine_(std::move(engine)),
      messenger_(engine_->messenger()),
      driver_(std::shared_ptr<RequestDriver>(engine_, &messenger_)),
      group_(std::make_shared<const Group>(std::move(group))),
      members_(engine_->world_size(), -1),
      timeout_(timeout),
      control_(*group_, engine_->progress(), messenger_),
      workspace_(control_, local_part(*group_, engine_->world())),
      gpu_group_(control_, *engine_, workspace_, hierarchical_) {
  if (workspace_.size() != group_->size()) hierarchical_.emplace(control_, workspace_);
  for (int member = 0; member < group_->size(); ++member)
    members_.at(group_->ranks[member]) = member;
}

void Communicator::announce_change() {
  if (sleepers_ != 0) changed_.notify_all();
  if (front_job_can_run() || stopped_.load(std::memory_order_relaxed)) worker_needed_.notify_one();
}

void Communicator::run(Caller& caller, Procedure& procedure) {
  admit();
  if (procedure.gpu() != kOnHost) engine_->gpu().use(procedure.gpu());
  std::unique_lock lock(mutex_);
  if (runner_ != std::thread::id() || !queue_.empty())
    await_turn(caller, lock, procedure.signature());
  require_in_step_or_renewal();
  const Turn turn(*this, lock, caller.scope_id(), nullptr);
  execute(caller, procedure);
}

const Group& Steps::group() const { return communicator_.group(); }

void Steps::run_without_timeout(const Collective& call) {
  RelayCaller patient(kForever, &caller_);
  Steps(communicator_, patient).run(call);
}

void Steps::run(const Collective& call) {
  Workspace& workspace = communicator_.workspace_;
  auto& hierarchical = communicator_.hierarchical_;
  for (;;) {
    try {
      workspace.begin(caller_, call.signature);
      if (call.signature.on_gpu) return communicator_.gpu_group_.run(caller_, call);
      return hierarchical ? hierarchical->run(caller_, call) : run_in_workspace(workspace, call);
    } catch (const Error& error) {
      if (!error.unanimous) caller_.release(), workspace.abandon();
      if (error.failure != Failure::cancelled ||
          !communicator_.prepare_to_repeat(caller_, call.signature))
        throw;
    } catch (...) {
      caller_.release(), workspace.abandon();
      throw;
    }
  }
}

void Communicator::execute(Caller& caller, Procedure& procedure) {
  const Signature signature = procedure.signature();
  const uint64_t bytes = signature.bytes();
  const uint64_t name = signature.purpose == Purpose::none
                            ? uint64_t(signature.kind)
                            : RankStatus::kFirstPurpose + uint64_t(signature.purpose);
  Progress& progress = engine_->progress();
  progress.monitor().own().note_call(name, -1, bytes);
  caller.before_copy(bytes);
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
bool Communicator::prepare_to_repeat(Caller& caller, const Signature& call) {
  control_.abandon_for(caller.scope());
  if (control_.has_agreed || control_.cancellation(caller.scope_id(), call)) {
    control_.note_reported();
    return false;
  }
  const uint32_t generation = group_->generation;
  follow_cancellations(caller, call);
  return group_->generation != generation;
}

void Communicator::follow_cancellations(Caller& caller, const Signature& call) {
  const auto require_own_scope = [&] {
    if (const auto error = control_.cancellation(caller.scope_id(), call)) {
      control_.abandon_for(caller.scope());  // Members outside the scope may be waiting.
      throw *error;
    }
  };
  require_own_scope();
  try {
    const uint32_t generation = control_.await_generation(caller, call, called_);
    // The wait may have brought the news that it was this very scope which ended the generation.
    require_own_scope();
    if (generation != group_->generation) renew(caller, generation);
  } catch (const Error& error) {
    error.failure == Failure::cancelled ? control_.abandon_for(caller.scope())
                                        : give_up(call, &error);
    throw;
  } catch (...) {
    give_up(call, nullptr);
    throw;
  }
  control_.require_not_overtaken(caller, call);
  const std::lock_guard lock(mutex_);
  require_in_step();
}

void Communicator::renew(Caller& caller, uint32_t generation) {
  caller.release();
  gpu_group_.finish(caller);  // Earlier collectives that all members have launched stay valid.
  gpu_group_.reset();
  workspace_.reset();
  const bool took_part = control_.renew(generation);
  std::unique_lock lock(mutex_);
  if (std::exchange(is_forgiven_, false) || !took_part) out_of_step_.reset();
  if (!out_of_step_) return;
  // This rank skipped a collective after the cancellation, so it is still out of step.
  const Departure departure = reason_out_of_step_;
  lock.unlock();
  control_.give_up(departure);
}

void Communicator::give_up(const Signature& call, const Error* error) {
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
               error ? error->what() : describe(call, *group_) + " was interrupted",
               "). Messages still work. Make a new group, or shut down and init again"),
        departure.culprit);
  }
  control_.give_up(departure, error);
}

void Communicator::require_in_step() const {
  if (const char* why = stopped_.load(std::memory_order_relaxed)) fail(Failure::other, why);
  gpu_group_.require_intact();
  if (out_of_step_) throw *out_of_step_;
}

void Communicator::require_in_step_or_renewal() {
  if (!out_of_step_ && !gpu_group_.has_failed() && !stopped_.load(std::memory_order_relaxed))
      [[likely]]
    return;
  if (stopped_.load() || !control_.expects_renewal()) require_in_step();
}

// The thread that has the turn takes in this rank's messages meanwhile, so this one can just sleep.
template <class Ready>
bool Communicator::sleep_until(Caller& caller, std::unique_lock<std::mutex>& lock, Ready ready,
                               const Signature* call) {
  if (runner_ == std::this_thread::get_id()) {
    fail(Failure::other,
         "a signal handler cannot wait for a collective of a group that the interrupted call is "
         "using");
  }
  caller.release();
  const auto describe_wait = [&] {
    return Awaiting{call ? describe(*call, *group_) : "", {}, Awaiting::own_thread};
  };
  Monitor::Watch watch(engine_->progress().monitor(), caller, describe_wait);
  while (!ready()) {
    // A callback that waits on the worker thread must do the worker's job.
    if (worked_for == this && front_job_can_run()) {
      unsettled_.push_back(run_front_job(lock, nullptr));
      continue;
    }
    // A collective of the caller's own scope finds a cancellation by itself.
    const bool is_behind_other_scope = call && latest_scope_ != caller.scope_id();
    lock.unlock();
    const Instant now = Clock::now();
    bool expired;
    try {
      expired = caller.expired(now);
      watch.look(now);
      if (is_behind_other_scope && engine_->progress().has_cancellations()) {
        if (const auto error = control_.cancellation(caller.scope_id(), *call)) throw *error;
      }
    } catch (...) {
      lock.lock();
      throw;
    }
    lock.lock();
    if (ready()) break;
    if (expired) return false;
    ++sleepers_;
    changed_.wait_for(lock, caller.nap(now));
    --sleepers_;
  }
  return true;
}

void Communicator::await_turn(Caller& caller, std::unique_lock<std::mutex>& lock,
                              const Signature& call) {
  const auto place = queue_.emplace(queue_.end());
  const auto drop_out = [&](const Error* error) {
    // Our place is kept until the group is marked, so that no later call takes this one's turn.
    lock.unlock();
    give_up(call, error);
    lock.lock();
    queue_.erase(place);
    announce_change();
  };
  try {
    if (!sleep_until(
            caller, lock,
            [&] {
              return stopped_.load() || (runner_ == std::thread::id() && queue_.begin() == place);
            },
            &call)) {
      fail(Failure::timeout, "rank ", engine_->rank(), " timed out after ",
           to_seconds(caller.timeout()), " s in ", describe(call, *group_),
           ", waiting for its earlier collectives on this group");
    }
  } catch (const Error& error) {
    drop_out(&error);
    throw;
  } catch (...) {
    drop_out(nullptr);
    throw;
  }
  queue_.erase(place);
  // Should this call now be refused, the next in the queue must still wake up.
  announce_change();
}

std::shared_ptr<Work> Communicator::start(Caller& caller, std::unique_ptr<Procedure> procedure) {
  admit();
  const auto job = std::make_shared<Job>(*this, std::move(procedure), caller);
  std::unique_lock lock(mutex_);
  require_in_step_or_renewal();
  if (queue_.size() >= kMostPending) {
    fail(Failure::other, "this group has ", kMostPending,
         " asynchronous collectives under way, which is the limit. Wait for some of them first");
  }
  if (!worker_.joinable())
    worker_ = start_thread("mesh-group", [self = shared_from_this()] { self->work(); });
  queue_.push_back(job);
  if (worked_for == this) {
    // A callback may go on to wait for this job's future, which only this thread could complete.
    Caller patient;
    sleep_until(patient, lock, [&] { return job->done(); });
    lock.unlock();
    job->settle();
  } else {
    announce_change();
  }
  return job;
}

std::shared_ptr<Communicator::Job> Communicator::run_front_job(std::unique_lock<std::mutex>& lock,
                                                               Caller* waiting) {
  std::shared_ptr<Job> job = std::move(queue_.front());
  queue_.pop_front();
  // The collectives that its callbacks start belong to the same scope.
  if (worked_for == this) set_scope_of_thread(job->scope);
  RelayCaller caller(job->timeout, waiting, job->scope);
  std::exception_ptr error, interrupt;
  std::atomic<int>& background_jobs = engine_->progress().monitor().own().background_jobs;
  background_jobs += caller.in_background();
  try {
    require_in_step_or_renewal();
    const Turn turn(*this, lock, job->scope_id(), job.get());
    execute(caller, job->procedure);
  } catch (const Error&) {
    error = std::current_exception();
  } catch (...) {
    // The interrupt belongs to the waiting thread, not to the job.
    if (waiting) interrupt = std::current_exception();
    error = waiting ? std::make_exception_ptr(*out_of_step_) : std::current_exception();
  }
  background_jobs -= caller.in_background();
  job->finish(std::move(error));
  announce_change();
  if (interrupt) {
    engine_->progress().settle_later(std::move(job));
    std::rethrow_exception(interrupt);
  }
  return job;
}

void Communicator::await_job(Caller& caller, Job& job) {
  messenger_.require_own_process();
  UserThreads::note_this_thread();
  std::unique_lock lock(mutex_);
  // Running it here saves two thread switches. With a timeout it must be left able to go on.
  const auto can_run_here = [&] {
    return !caller.has_timeout() && job.scope_id() == caller.scope_id() && front_job_can_run() &&
           queue_.front().get() == &job;
  };
  if (!can_run_here() &&
      !sleep_until(caller, lock, [&] { return job.done() || can_run_here(); }, &job.signature)) {
    fail(Failure::timeout, "rank ", engine_->rank(), " timed out after ",
         to_seconds(caller.timeout()), " s waiting for ", describe(job.signature, *group_),
         ", which goes on. Check that every member makes this call");
  }
  if (!job.done()) run_front_job(lock, &caller);
}

void Communicator::work() {
  worked_for = this;
  std::unique_lock lock(mutex_);
  for (;;) {
    worker_needed_.wait(lock, [&] { return front_job_can_run() || stopped_.load(); });
    if (!front_job_can_run()) return;
    unsettled_.push_back(run_front_job(lock, nullptr));
    // In order, and on this one thread, so that callbacks issue their collectives in order too.
    while (!unsettled_.empty()) {
      std::shared_ptr<Job> job = std::move(unsettled_.front());
      unsettled_.pop_front();
      lock.unlock();
      job->settle();
      job.reset();
      lock.lock();
    }
  }
}

bool Communicator::await_jobs(Caller& caller) {
  std::unique_lock lock(mutex_);
  // Called by a signal handler that interrupted a collective, which cannot go on until we return.
  if (runner_ == std::this_thread::get_id()) return false;
  return sleep_until(caller, lock, [&] {
    return !running_job_ && std::ranges::count(queue_, nullptr) == std::ssize(queue_);
  });
}

void Communicator::finish_pending(Caller& caller) {
  if (await_jobs(caller)) gpu_group_.finish(caller);
}

uint32_t Communicator::await_generation(Caller& caller, const Signature& call,
                                        bool after_other_scopes) {
  admit();
  if (after_other_scopes && caller.scope_id() != 0) {
    // If one of those collectives is cancelled, the generation changes.
    const auto is_other = [&](const auto& job) {
      return job && job->scope_id() != caller.scope_id();
    };
    std::unique_lock lock(mutex_);
    const auto have_ended = [&] {
      return !(running_job_ && latest_scope_ != caller.scope_id()) &&
             std::ranges::none_of(queue_, is_other);
    };
    if (!have_ended()) sleep_until(caller, lock, have_ended, &call);
  }
  if (!engine_->progress().has_cancellations()) return 0;
  const uint32_t generation = control_.await_generation(caller, call);
  if (const auto error = control_.cancellation(caller.scope_id(), call)) throw *error;
  return generation;
}

void Communicator::cancel(const ScopePtr& scope) {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Job>> dropped;
  queue_.remove_if([&](const std::shared_ptr<Job>& job) {
    return job && job->scope_id() == scope->id && (dropped.push_back(job), true);
  });
  for (const auto& job : dropped) {
    job->finish(std::make_exception_ptr(*control_.cancellation(scope->id, job->signature)));
    engine_->progress().settle_later(job);
  }
  announce_change();
  Caller patient(kForever, nullptr);
  const auto is_running = [&] { return runner_ != std::thread::id(); };
  if (runner_ != std::this_thread::get_id())
    sleep_until(patient, lock, [&] { return !is_running() || latest_scope_ != scope->id; });

  if (stopped_.load()) return;
  const bool was_latest = latest_scope_ == scope->id;
  // A member that runs ahead may have finished collectives which the others never began.
  const bool ran_ahead = runs_ahead() && std::ranges::count(recent_scopes_, scope->id) != 0;
  if (ran_ahead && !was_latest) {
    lock.unlock();
    const Error error(Failure::other,
                      "with MESH_AGREE=0, this rank ran ahead of a call that failed");
    give_up({Kind::barrier}, &error);
    // What it has sent since would be lost in a renewal, so the next generation cannot serve
    // either.
    return control_.give_up({.cause = Departure::failed, .generation = 1});
  }
  // A group that was out of step gets a new start, if the scope used it or covers all its members.
  const auto is_inside = [&](int rank) {
    return scope->includes(engine_->world().peers[rank].process);
  };
  const bool is_forgiven = (out_of_step_ || gpu_group_.has_failed()) &&
                           (was_latest || std::ranges::all_of(group_->ranks, is_inside));
  if (dropped.empty() && !is_forgiven && !ran_ahead) return;
  is_forgiven_ |= is_forgiven;
  // A collective of another scope is left to finish. Our lock keeps the next from starting.
  if (is_running() && !is_forgiven) {
    owed_abandonment_ = scope;
  } else {
    control_.abandon_for(scope);
  }
}

bool Communicator::runs_ahead() const {
  return !engine_->settings().agree_between_hosts && (spans_hosts() || gpu_route());
}

size_t Communicator::stop(const char* why) {
  std::unique_lock lock(mutex_);
  stopped_.store(why, std::memory_order_release);
  // Blocking calls leave the queue by themselves. One may be below us on this stack.
  std::vector<std::shared_ptr<Job>> queued;
  queue_.remove_if(
      [&](const std::shared_ptr<Job>& job) { return job && (queued.push_back(job), true); });
  for (const auto& job : queued) job->finish(std::make_exception_ptr(Error(Failure::other, why)));
  announce_change();
  const size_t dropped = running_job_ + queued.size();
  const bool own_turn = runner_ == std::this_thread::get_id();
  if (runner_ != std::thread::id() || gpu_group_.is_busy()) {
    // This ends the running collective at its next look around.
    lock.unlock();
    control_.give_up({Departure::closed});
    lock.lock();
  }
  Caller patient;
  if (!own_turn) sleep_until(patient, lock, [&] { return runner_ == std::thread::id(); });
  std::thread worker = std::move(worker_);
  lock.unlock();
  for (const auto& job : queued) job->settle();
  end_thread(worker);
  if (hierarchical_ && !own_turn) hierarchical_->free_buffers();
  if (!own_turn) gpu_group_.reset();
  return dropped;
}

}  // namespace mesh
