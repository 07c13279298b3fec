#include "collective/call_queue.h"

namespace mesh {
namespace {

// This is the queue whose worker this thread is.
thread_local const CallQueue* worked_for = nullptr;

// A wait that comes this soon after the start of its job leaves nothing to overlap with.
constexpr Duration kAtOnce = 50us;

}  // namespace

class CallQueue::Job final : public Work {
 public:
  Job(CallQueue& owner, std::unique_ptr<Procedure> given, const Caller& caller)
      : procedure(*given),
        signature(given->signature()),
        timeout(caller.timeout()),
        scope(caller.scope()),
        started(Clock::now()),
        called(owner.engine_->progress().has_cancellations() ? started : Instant{}),
        owner_(owner.weak_from_this()) {
    attachment = std::move(given);
  }

  void wait(Caller& caller) override {
    if (const auto owner = done() ? nullptr : owner_.lock()) owner->await_job(caller, *this);
    settle(&caller);
    rethrow();
  }
  bool poll(Caller&) override { return expect_no_wait(), done(); }
  uint64_t scope_id() const { return scope ? scope->id : 0; }

  Procedure& procedure;  // Until the job is settled.
  const Signature signature;
  const Duration timeout;
  const ScopePtr scope;
  const Instant started;
  const Instant called;  // It is set only once there are cancellations to compare it with.

 private:
  void expect_no_wait() override {
    if (const auto owner = done() ? nullptr : owner_.lock()) {
      const std::lock_guard lock(owner->mutex_);
      owner->wake_worker();
    }
  }

  std::weak_ptr<CallQueue> owner_;
};

// Holds the group's turn, and not its lock, for one collective.
class CallQueue::Turn {
 public:
  Turn(CallQueue& owner, std::unique_lock<SpinLock>& lock, uint64_t scope, bool for_job)
      : owner_(owner), lock_(lock) {
    owner.turn_holder_ = std::this_thread::get_id();
    owner.running_job_ = for_job;
    owner.latest_scope_ = scope;
    lock.unlock();
  }
  ~Turn() {
    lock_.lock();
    owner_.turn_holder_ = {};
    owner_.running_job_ = false;
    if (!owner_.owed_skips_.empty()) [[unlikely]] {
      for (const ScopePtr& scope : std::exchange(owner_.owed_skips_, {})) owner_.skip(scope);
    }
    owner_.announce_change();
  }

 private:
  CallQueue& owner_;
  std::unique_lock<SpinLock>& lock_;
};

void CallQueue::announce_change() {
  if (sleepers_ != 0) changed_.notify_all();
  if ((front_job_can_run() && !worker_naps_) || stopped_.load(std::memory_order_relaxed))
    worker_needed_.notify_one();
}

void CallQueue::wake_worker() {
  jobs_are_awaited_at_once_ = false;
  if (std::exchange(worker_naps_, false)) worker_needed_.notify_one();
}

void CallQueue::run(Caller& caller, Procedure& procedure) {
  std::unique_lock lock(mutex_);
  if (turn_holder_ != std::thread::id() || !queue_.empty())
    await_turn(caller, lock, procedure.signature());
  require_not_stopped();
  runner_.require_usable();
  const Turn turn(*this, lock, caller.scope_id(), false);
  runner_.execute(caller, procedure, kNever);
}

// The thread that has the turn takes in this rank's messages meanwhile, so this one can just sleep.
template <class Ready>
bool CallQueue::sleep_until(Caller& caller, std::unique_lock<SpinLock>& lock, Ready ready,
                            const Signature* call) {
  if (turn_holder_ == std::this_thread::get_id()) {
    fail(Failure::other,
         "a signal handler cannot wait for a collective of a group that the interrupted call is "
         "using");
  }
  caller.release();
  if (!queue_.empty()) wake_worker();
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
        if (const auto error = runner_.control().cancellation(caller.scope_id(), *call))
          throw *error;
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

void CallQueue::await_turn(Caller& caller, std::unique_lock<SpinLock>& lock,
                           const Signature& call) {
  const auto place = queue_.emplace(queue_.end());
  const auto drop_out = [&](const Error* error) {
    // Our place is kept until the group is marked, so that no later call takes this one's turn.
    lock.unlock();
    runner_.give_up(call, error);
    lock.lock();
    if (error && error->failure == Failure::cancelled) skip(caller.scope());
    queue_.erase(place);
    announce_change();
  };
  try {
    if (!sleep_until(
            caller, lock,
            [&] {
              return stopped_.load() ||
                     (turn_holder_ == std::thread::id() && queue_.begin() == place);
            },
            &call)) {
      fail(Failure::timeout, "rank ", engine_->rank(), " timed out after ",
           to_seconds(caller.timeout()), " s in ", describe(call, *group_),
           ", waiting for its earlier collectives on this group");
    }
    if (engine_->progress().has_cancellations()) {
      if (const auto error = runner_.control().cancellation(caller.scope_id(), call)) throw *error;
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

std::shared_ptr<Work> CallQueue::start(Caller& caller, std::unique_ptr<Procedure> procedure) {
  const auto job = std::make_shared<Job>(*this, std::move(procedure), caller);
  std::unique_lock lock(mutex_);
  require_not_stopped();
  runner_.require_usable();
  if (queue_.size() >= kMostPending) {
    fail(Failure::other, "this group has ", kMostPending,
         " asynchronous collectives under way, which is the limit. Wait for some of them first");
  }
  if (!worker_.joinable())
    worker_ = start_thread("mesh-group", [self = shared_from_this()] { self->work(); });
  if (!queue_.empty()) wake_worker();
  queue_.push_back(job);
  ++jobs_started_;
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

std::shared_ptr<CallQueue::Job> CallQueue::run_front_job(std::unique_lock<SpinLock>& lock,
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
    require_not_stopped();
    runner_.require_usable();
    const Turn turn(*this, lock, job->scope_id(), true);
    runner_.execute(caller, job->procedure, job->called);
  } catch (const Error&) {
    error = std::current_exception();
  } catch (...) {
    // The interrupt belongs to the waiting thread, not to the job.
    if (waiting) interrupt = std::current_exception();
    error =
        waiting ? std::make_exception_ptr(runner_.out_of_step_error()) : std::current_exception();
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

void CallQueue::await_job(Caller& caller, Job& job) {
  engine_->messenger().require_own_process();
  UserThreads::note_this_thread();
  const Instant arrived = Clock::now();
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
  if (!caller.has_timeout() && arrived - job.started < kAtOnce) jobs_are_awaited_at_once_ = true;
  if (!job.done()) run_front_job(lock, &caller);
}

void CallQueue::await_work(std::unique_lock<SpinLock>& lock) {
  constexpr Duration kNap = 1ms;
  constexpr int kMostIdleNaps = 10;
  for (int idle_naps = 0; !stopped_.load();) {
    if (!jobs_are_awaited_at_once_) {
      if (front_job_can_run()) return;
      worker_needed_.wait(lock);
      continue;
    }
    const uint64_t started_before = jobs_started_;
    worker_naps_ = true;
    worker_needed_.wait_for(lock, kNap);
    worker_naps_ = false;
    idle_naps = jobs_started_ == started_before ? idle_naps + 1 : 0;
    const bool is_neglected =
        front_job_can_run() && Clock::now() - queue_.front()->started > kAtOnce;
    if (is_neglected || idle_naps >= kMostIdleNaps) jobs_are_awaited_at_once_ = false;
  }
}

void CallQueue::work() {
  worked_for = this;
  std::unique_lock lock(mutex_);
  for (;;) {
    await_work(lock);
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

bool CallQueue::await_jobs(Caller& caller) {
  std::unique_lock lock(mutex_);
  // Called by a signal handler that interrupted a collective, which cannot go on until we return.
  if (turn_holder_ == std::this_thread::get_id()) return false;
  return sleep_until(caller, lock, [&] {
    return !running_job_ && std::ranges::count(queue_, nullptr) == std::ssize(queue_);
  });
}

void CallQueue::await_other_scopes(Caller& caller, const Signature& call) {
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

void CallQueue::cancel(const ScopePtr& scope) {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Job>> dropped;
  queue_.remove_if([&](const std::shared_ptr<Job>& job) {
    return job && job->scope_id() == scope->id && (dropped.push_back(job), true);
  });
  for (const auto& job : dropped) {
    job->finish(
        std::make_exception_ptr(*runner_.control().cancellation(scope->id, job->signature)));
    engine_->progress().settle_later(job);
  }
  // This comes before the lock is released, so that no later collective takes a dropped one's
  // place.
  if (!dropped.empty()) skip(scope);
  announce_change();
  const bool was_latest = latest_scope_ == scope->id;
  Caller patient(kForever, nullptr);
  if (turn_holder_ != std::this_thread::get_id())
    sleep_until(patient, lock, [&] { return !is_running() || latest_scope_ != scope->id; });
  if (!stopped_.load() && runner_.on_cancelled(scope, was_latest)) skip(scope);
}

void CallQueue::skip(const ScopePtr& scope) {
  // The collective that is running is left to finish first.
  is_running() ? owed_skips_.push_back(scope) : runner_.control().skip(scope, true);
}

size_t CallQueue::stop(const char* why) {
  std::unique_lock lock(mutex_);
  stopped_.store(why, std::memory_order_release);
  // Blocking calls leave the queue by themselves. One may be below us on this stack.
  std::vector<std::shared_ptr<Job>> queued;
  queue_.remove_if(
      [&](const std::shared_ptr<Job>& job) { return job && (queued.push_back(job), true); });
  for (const auto& job : queued) job->finish(std::make_exception_ptr(Error(Failure::other, why)));
  announce_change();
  const size_t dropped = running_job_ + queued.size();
  const bool own_turn = turn_holder_ == std::this_thread::get_id();
  if (turn_holder_ != std::thread::id() || runner_.gpu_group().is_busy()) {
    // This ends the running collective at its next look around.
    lock.unlock();
    runner_.control().give_up({Departure::closed});
    lock.lock();
  }
  Caller patient;
  if (!own_turn) sleep_until(patient, lock, [&] { return turn_holder_ == std::thread::id(); });
  std::thread worker = std::move(worker_);
  lock.unlock();
  for (const auto& job : queued) job->settle();
  end_thread(worker);
  if (!own_turn) runner_.free_routes();
  return dropped;
}

}  // namespace mesh
