#include "collective/communicator.h"

#include "collective/shm/algorithms.h"

namespace mesh {
namespace {

// The communicator whose worker this thread is.
thread_local const Communicator* worked_for = nullptr;

}  // namespace

class Communicator::Job final : public Work {
 public:
  Job(Communicator& owner, std::unique_ptr<Procedure> given, Duration timeout)
      : procedure(*given),
        signature(given->signature()),
        timeout(timeout),
        call(owner.messenger_.current_call()),
        owner_(owner.weak_from_this()) {
    attachment = std::move(given);
  }

  void wait(Caller& caller) override {
    if (const auto owner = done() ? nullptr : owner_.lock()) owner->await_job(caller, *this);
    settle(&caller);
    rethrow();
  }
  bool poll(Caller&) override { return done(); }

  Procedure& procedure;  // Until the job is settled.
  const Signature signature;
  const Duration timeout;
  const uint16_t call;

 private:
  std::weak_ptr<Communicator> owner_;
};

// Holds the group's turn, and not its lock, for one collective.
class Communicator::Turn {
 public:
  Turn(Communicator& owner, std::unique_lock<std::mutex>& lock, bool for_job)
      : owner_(owner), lock_(lock) {
    owner.runner_ = std::this_thread::get_id();
    owner.running_job_ = for_job;
    lock.unlock();
  }
  ~Turn() {
    lock_.lock();
    owner_.runner_ = {};
    owner_.running_job_ = false;
    owner_.announce_change();
  }

 private:
  Communicator& owner_;
  std::unique_lock<std::mutex>& lock_;
};

Communicator::Communicator(std::shared_ptr<Engine> engine, Group group, Duration timeout)
    : engine_(std::move(engine)),
      messenger_(engine_->messenger()),
      group_(std::make_shared<const Group>(std::move(group))),
      members_(engine_->world_size(), -1),
      timeout_(timeout),
      workspace_(*group_, local_part(*group_, *engine_), engine_->host(), messenger_),
      gpu_group_(*group_, *engine_, workspace_, hierarchical_) {
  if (workspace_.size() != group_->size()) hierarchical_.emplace(*group_, *engine_, workspace_);
  for (int member = 0; member < group_->size(); ++member)
    members_.at(group_->ranks[member]) = member;
}

void Communicator::announce_change() {
  if (sleepers_ != 0) changed_.notify_all();
  if (front_job_can_run() || stopped_.load(std::memory_order_relaxed)) worker_needed_.notify_one();
}

void Communicator::run(Caller& caller, Procedure& procedure) {
  admit(caller);
  if (procedure.gpu() != kOnHost) engine_->gpu().use(procedure.gpu());
  std::unique_lock lock(mutex_);
  if (runner_ != std::thread::id() || !line_.empty())
    await_turn(caller, lock, procedure.signature());
  require_in_step();
  const Turn turn(*this, lock, false);
  execute(caller, procedure);
}

const Group& Steps::group() const { return communicator_.group(); }

void Steps::run_without_timeout(const Collective& call) {
  RelayCaller patient(kForever, &caller_);
  Steps(communicator_, patient).run(call);
}

void Steps::run(const Collective& call) {
  Workspace& workspace = communicator_.workspace_;
  try {
    workspace.begin(caller_, call.signature);
    auto& hierarchical = communicator_.hierarchical_;
    if (call.signature.on_gpu) return communicator_.gpu_group_.run(caller_, call);
    hierarchical ? hierarchical->run(caller_, call) : run_in_workspace(workspace, call);
  } catch (const Error& error) {
    if (!error.unanimous) caller_.release(), workspace.abandon();
    throw;
  } catch (...) {
    caller_.release(), workspace.abandon();
    throw;
  }
}

void Communicator::execute(Caller& caller, Procedure& procedure) {
  const Signature signature = procedure.signature();
  const uint64_t bytes = signature.bytes();
  const uint64_t name = signature.purpose == Purpose::none
                            ? uint64_t(signature.kind)
                            : RankStatus::kFirstPurpose + uint64_t(signature.purpose);
  messenger_.monitor().own().note_call(name, -1, bytes);
  caller.before_copy(bytes);
  Steps steps(*this, caller);
  try {
    procedure.perform(steps);
  } catch (const Error& error) {
    if (!error.unanimous) give_up(signature, &error);
    throw;
  } catch (...) {
    give_up(signature, nullptr);
    throw;
  }
}

void Communicator::give_up(const Signature& call, const Error* error) {
  const Departure departure = error ? departure_for(*error) : Departure{Departure::interrupted, -1};
  {
    const std::lock_guard lock(mutex_);
    if (out_of_step_) return;
    const bool lost_peer = departure.cause == Departure::lost_peer;
    out_of_step_ = Error(
        lost_peer ? Failure::peer_died : Failure::other,
        concat("this group can run no more collectives, because an earlier one ended half-way (",
               error ? error->what() : describe(call, *group_) + " was interrupted",
               "). Messages still work. Make a new group, or shut down and init again"),
        departure.culprit);
  }
  messenger_.give_up(*group_, departure);
  if (error) messenger_.pass_on(*error);
}

void Communicator::require_in_step() const {
  if (const char* why = stopped_.load(std::memory_order_relaxed)) fail(Failure::other, why);
  gpu_group_.require_intact();
  if (out_of_step_) throw *out_of_step_;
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
  Monitor::Watch watch(messenger_.monitor(), caller, describe_wait);
  while (!ready()) {
    // A callback that waits on the worker thread must do the worker's job.
    if (worked_for == this && front_job_can_run()) {
      unsettled_.push_back(run_front_job(lock, nullptr));
      continue;
    }
    lock.unlock();
    const Instant now = Clock::now();
    bool expired;
    try {
      expired = caller.expired(now);
      watch.look(now);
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
  const auto place = line_.emplace(line_.end());
  const auto drop_out = [&](const Error* error) {
    // Our place is kept until the group is marked, so that no later call takes this one's turn.
    lock.unlock();
    give_up(call, error);
    lock.lock();
    line_.erase(place);
    announce_change();
  };
  try {
    if (!sleep_until(
            caller, lock,
            [&] {
              return stopped_.load() || (runner_ == std::thread::id() && line_.begin() == place);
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
  line_.erase(place);
  // Should this call now be refused, the next in line must still wake up.
  announce_change();
}

std::shared_ptr<Work> Communicator::start(Caller& caller, std::unique_ptr<Procedure> procedure) {
  admit(caller);
  const auto job = std::make_shared<Job>(*this, std::move(procedure), caller.timeout());
  std::unique_lock lock(mutex_);
  require_in_step();
  if (line_.size() >= kMostPending) {
    fail(Failure::other, "this group has ", kMostPending,
         " asynchronous collectives under way, which is the limit. Wait for some of them first");
  }
  if (!worker_.joinable())
    worker_ = start_thread("mesh-group", [self = shared_from_this()] { self->work(); });
  line_.push_back(job);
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
  std::shared_ptr<Job> job = std::move(line_.front());
  line_.pop_front();
  call_of_running_job_ = job->call;
  if (worked_for == this) Messenger::call_of_thread = job->call;
  RelayCaller caller(job->timeout, waiting);
  std::exception_ptr error, interrupt;
  std::atomic<int>& background_jobs = messenger_.monitor().own().background_jobs;
  background_jobs += caller.in_background();
  try {
    require_in_step();
    const Turn turn(*this, lock, true);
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
    messenger_.settle_later(std::move(job));
    std::rethrow_exception(interrupt);
  }
  return job;
}

void Communicator::await_job(Caller& caller, Job& job) {
  messenger_.require_own_process();
  Monitor::note_user_thread();
  std::unique_lock lock(mutex_);
  // Running it here saves two thread switches. With a timeout it must be left able to go on.
  const auto can_run_here = [&] {
    return !caller.has_timeout() && front_job_can_run() && line_.front().get() == &job;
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
    return !running_job_ && std::ranges::count(line_, nullptr) == std::ssize(line_);
  });
}

void Communicator::finish_pending(Caller& caller) {
  if (await_jobs(caller)) gpu_group_.finish(caller);
}

bool Communicator::has_jobs_of(uint16_t call) const {
  const std::lock_guard lock(mutex_);
  return (running_job_ && call_of_running_job_ == call) ||
         std::ranges::any_of(line_, [&](const auto& job) { return job && job->call == call; });
}

bool Communicator::wind_down(uint16_t call, Caller& caller) {
  if (has_jobs_of(call) && !await_jobs(caller)) {
    const Error error(Failure::other, "the endpoint that started it failed");
    give_up({Kind::barrier}, &error);
    Caller patient;
    await_jobs(patient);
  }
  const std::lock_guard lock(mutex_);
  return out_of_step_.has_value();
}

void Communicator::renew() {
  std::unique_lock lock(mutex_);
  Caller patient;
  sleep_until(patient, lock, [&] { return runner_ == std::thread::id(); });
  const Turn turn(*this, lock, false);
  gpu_group_.reset();
  workspace_.reset();
  const std::lock_guard inner(mutex_);
  out_of_step_.reset();
  ++renewals_;
}

size_t Communicator::stop(const char* why) {
  std::unique_lock lock(mutex_);
  stopped_.store(why, std::memory_order_release);
  // Blocking calls leave the line by themselves. One may be below us on this stack.
  std::vector<std::shared_ptr<Job>> queued;
  line_.remove_if(
      [&](const std::shared_ptr<Job>& job) { return job && (queued.push_back(job), true); });
  for (const auto& job : queued) job->finish(std::make_exception_ptr(Error(Failure::other, why)));
  announce_change();
  const size_t dropped = running_job_ + queued.size();
  const bool own_turn = runner_ == std::this_thread::get_id();
  if (runner_ != std::thread::id() || gpu_group_.is_busy()) {
    // This ends the running collective at its next look around.
    lock.unlock();
    messenger_.give_up(*group_, {Departure::closed, -1});
    lock.lock();
  }
  Caller patient;
  if (!own_turn) sleep_until(patient, lock, [&] { return runner_ == std::thread::id(); });
  std::thread worker = std::move(worker_);
  lock.unlock();
  for (const auto& job : queued) job->settle();
  end_thread(worker);
  if (hierarchical_ && !own_turn) hierarchical_->disconnect();
  if (!own_turn) gpu_group_.reset();
  return dropped;
}

}  // namespace mesh
