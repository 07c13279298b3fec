#include "runtime/progress.h"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace mesh {
namespace {

// A wait spins, then yields its core, then sleeps. Waking a sleeper takes tens of microseconds, so
// the yielding lasts long enough to bridge the usual skew between ranks.
constexpr int kSpinsPerClockRead = 64;
constexpr Duration kSpinFor = 20us;
constexpr Duration kYieldFor = 2ms;
constexpr Duration kBackgroundYieldFor = 50us;
// Only a wait that is not about to end buffers a large message, whose receive may be the next call.
constexpr Duration kTakeInAfter = 50us;
constexpr Duration kPollEvery = 50us;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline bool advance_locked(Runtime& runtime, bool take_in) {
  const bool moved = runtime.protocol.advance(take_in);
  return (runtime.has_notices() && runtime.read_notices()) || moved;
}

}  // namespace

// Counts a waiting thread. While there is one, the progress thread stands by.
class Progress::Waiting {
 public:
  explicit Waiting(Progress& progress) : progress_(progress) { progress.waiters_.fetch_add(1); }
  ~Waiting() {
    progress_.waiters_.fetch_sub(1);
    if (progress_.unattended_.load()) progress_.thread_.kick();
  }

 private:
  Progress& progress_;
};

Progress::Progress(Runtime& runtime, Monitor& monitor, const Settings& settings)
    : runtime_(runtime),
      monitor_(monitor),
      settings_(settings),
      poller_(runtime.peers.endpoint().poller()),
      doorbell_(poller_.signals()->doorbell),
      thread_([this] { return background_step(); }) {
  // The new peer may be waiting for this rank in a group that it has destroyed.
  peers().on_new_connection([this] {
    if (!runtime_.membership.has_untold_members()) return;
    has_peers_to_tell_.store(true);
    thread_.kick();
  });
}

void Progress::await_lock(Caller* caller) {
  if (caller) caller->release();
  // A thread that is copying retakes the lock after each chunk. The count makes it stand back.
  lock_waiters_.fetch_add(1, std::memory_order_relaxed);
  mutex_.lock();
  lock_waiters_.fetch_sub(1, std::memory_order_relaxed);
}

void Progress::unlock(bool changed, int own_waits) {
  if (changed) RankStatus::add(monitor_.own().activity, 1);
  publish_state();
  mutex_.unlock();
  // A sleeper counts itself and arms the bell before its last look under this lock.
  if (changed && waiters_.load(std::memory_order_relaxed) > own_waits) doorbell_.ring();
}

inline void Progress::publish_state() {
  const Protocol& protocol = runtime_.protocol;
  const Completions& completions = protocol.completions;
  const bool awaits_gpu = protocol.gpu_messages.busy();
  const bool busy = awaits_gpu || protocol.busy();
  // This is how every small blocking call leaves it.
  const bool is_idle = !busy && completions.pending == 0 && completions.unsettled.empty() &&
                       !protocol.inbox.has_announced() && !protocol.inbox.taking_in();
  has_failure_notices_.store(runtime_.membership.has_failure_notices(), std::memory_order_relaxed);
  if (std::exchange(was_idle_, is_idle) && is_idle) return;
  busy_.store(busy, std::memory_order_relaxed);
  awaits_gpu_.store(awaits_gpu, std::memory_order_relaxed);
  // However long a GPU takes, waiting for it is no deadlock.
  if (awaits_gpu) RankStatus::add(monitor_.own().activity, 1);
  has_announced_.store(protocol.inbox.has_announced(), std::memory_order_relaxed);
  next_deadline_.store(
      completions.deadlines.empty() ? kNever : completions.deadlines.begin()->first,
      std::memory_order_relaxed);

  // A peer may be waiting for a frame in the backlog, or for the end of a copy that we began.
  const bool unattended = completions.pending != 0 || protocol.inbox.taking_in() ||
                          (busy && (awaits_gpu || protocol.owes_frames()));
  const bool unsettled = !completions.unsettled.empty();
  if (unattended != unattended_.load(std::memory_order_relaxed)) unattended_.store(unattended);
  if (unsettled != unsettled_.load(std::memory_order_relaxed)) unsettled_.store(unsettled);
  if (unsettled || (unattended && waiters_.load() == 0)) thread_.kick();
}

bool Progress::wait(Caller& caller, FunctionRef<bool> ready, FunctionRef<void> check,
                    FunctionRef<Awaiting> describe) {
  std::optional<int> only_source = std::exchange(caller.only_source, std::nullopt);
  if (ready()) return true;
  const Waiting waiting(*this);
  Monitor::Watch watch(monitor_, caller, describe);
  const bool modest = caller.yields || caller.in_background();
  const bool may_spin = !settings_.crowded && !modest;
  const Duration yield_for = modest ? kBackgroundYieldFor : kYieldFor;
  // Polling the sockets is a system call, which would slow down a wait for shared memory.
  const int spins_per_round = may_spin && !caller.uses_network ? kSpinsPerClockRead : 0;
  int spins = spins_per_round;
  if (!may_spin || unattended_.load(std::memory_order_relaxed)) only_source.reset();
  PeerTable::Sleeper sleeper(peers());
  bool take_in = false;
  Instant started{}, idle_since{}, next_check{};

  for (;;) {
    if (busy_.load(std::memory_order_relaxed)) caller.release();  // There are chunks to copy.
    bool moved = try_advance(take_in);
    if (ready()) return true;
    if (moved) idle_since = {};
    if (spins > 0) {
      --spins;
      if (!moved) relax();
      continue;
    }

    if (peers().has_network() && peers().poll(!caller.in_background(), only_source)) {
      try_advance(take_in);
      if (ready()) return true;
      moved = true, idle_since = {};
    }

    const Instant now = Clock::now();
    if (started == Instant{}) started = now, next_check = now + kTick;
    if (idle_since == Instant{}) idle_since = now;
    const Duration idle = now - idle_since;
    take_in = take_in || idle >= kTakeInAfter || now - started >= kTick;
    if (!may_spin || now - started >= kSpinFor) caller.release(), only_source.reset();

    const bool expired = caller.expired(now);
    const bool sleepy = idle >= yield_for;
    sleeper.set(sleepy);
    if (expired || sleepy || now >= next_check) {
      next_check = now + kTick;
      const uint32_t armed = sleepy ? doorbell_.arm() : 0;
      watch.throw_if_deadlocked();
      expire_requests(caller, now);
      const bool moved_at_last = advance(caller, take_in);
      if (ready()) return true;
      watch.throw_if_deadlocked();
      check();
      if (has_failure_notices_.load(std::memory_order_relaxed) ||
          (caller.scope_id() != 0 && has_cancellations()))
        throw_if_awaited_rank_failed(caller, ready, describe, started);
      if (expired) return ready();
      watch.look(now);
      if (moved_at_last) {
        idle_since = {};
      } else if (sleepy) {
        const bool polls = caller.polls || awaits_gpu_.load(std::memory_order_relaxed);
        doorbell_.sleep(armed, std::min(caller.nap(now), polls ? kPollEvery : kTick));
      }
    } else if (may_spin && idle < kSpinFor) {
      spins = moved ? 0 : spins_per_round;
    } else if (!moved) {
      sched_yield();
    }
  }
}

bool Progress::wait(Caller& caller, FunctionRef<bool> ready) {
  return wait(caller, ready, [] {}, [] { return Awaiting{}; });
}

void Progress::throw_if_awaited_rank_failed(Caller& caller, FunctionRef<bool> ready,
                                            FunctionRef<Awaiting> describe, Instant started) {
  const Awaiting awaiting = describe();
  if (awaiting.call.empty()) return;
  std::optional<Error> error;
  {
    const QuietLock lock(*this);
    error = lock->cancellation.failure(caller.scope_id(), awaiting.ranks,
                                       [&] { return awaiting.call; });
    if (!error) error = lock->membership.passed_on_death(awaiting, started);
  }
  // A rank may have done its part, and then failed, since we listed it.
  if (error && !ready() && describe().ranks == awaiting.ranks) throw *error;
}

void Progress::poll(Caller& caller) {
  if (next_deadline_.load(std::memory_order_relaxed) != kNever)
    expire_requests(caller, Clock::now());
  if (peers().has_network()) peers().poll(false);
  if (has_news(false)) advance(caller, false);
}

inline bool Progress::has_news(bool take_in) const {
  return poller_.may_have_frames() || busy_.load(std::memory_order_relaxed) ||
         (take_in && has_announced_.load(std::memory_order_relaxed)) || runtime_.has_notices();
}

inline bool Progress::try_advance(bool take_in) {
  if (!has_news(take_in) || lock_waiters_.load(std::memory_order_relaxed) != 0 ||
      !mutex_.try_lock())
    return false;
  Lock lock(*this, std::adopt_lock);
  lock.own_waits = 1;
  return lock.changed = advance_locked(runtime_, take_in);
}

bool Progress::advance(Caller& caller, bool take_in) {
  Lock lock(*this, &caller);
  return lock.changed = advance_locked(runtime_, take_in);
}

void Progress::expire_requests(Caller& caller, Instant now) {
  if (now < next_deadline_.load(std::memory_order_relaxed)) return;
  const Lock lock(*this, &caller);
  auto& deadlines = lock->protocol.completions.deadlines;
  // Only asynchronous requests have deadlines, and those outlive this lock even if they end.
  std::vector<Request*> late;
  for (auto it = deadlines.begin(); it != deadlines.end() && it->first <= now; ++it)
    late.push_back(it->second);
  for (Request* request : late)
    lock->protocol.cancel(*request, timeout_error(*request, request->timeout));
}

Error Progress::timeout_error(const Request& request, Duration timeout) const {
  const int peer = request.peer;
  return Error(
      Failure::timeout,
      concat("rank ", runtime_.rank(), " timed out after ", to_seconds(timeout), " s in ",
             request.describe(), ", waiting for ",
             peer == kAnySource ? "any rank" : concat("rank ", peer),
             request.is_send() ? " to receive" : " to send",
             ". Check that it makes the matching call, with the same group and tag, or raise the "
             "timeout",
             monitor_.describe({&peer, 1})),
      peer);
}

void Progress::cancel(const std::function<std::vector<Request*>(Runtime&)>& choose,
                      const std::function<std::exception_ptr(const Request&)>& reason) {
  for (;;) {
    {
      const Lock lock(*this);
      bool all_ended = true;
      for (Request* request : choose(runtime_))
        all_ended &= lock->protocol.cancel(*request, reason(*request));
      if (all_ended) return;
      // What is left is in a direct copy, which ends with the sender's chunk or with its death.
      if (lock->protocol.inbox.progress() || lock->read_notices()) continue;
    }
    std::this_thread::sleep_for(50us);
  }
}

void Progress::settle_later(std::shared_ptr<Work> work) {
  Lock(*this)->protocol.completions.unsettled.push_back(std::move(work));
}

bool Progress::background_step() {
  if (has_peers_to_tell_.exchange(false)) Lock(*this)->tell_new_peers();
  const bool drive = unattended_.load() && waiters_.load() == 0;
  if (!drive && !unsettled_.load()) return false;
  if (drive) {
    RelayCaller caller(kForever, nullptr);
    try {
      wait(caller, [&] {
        return !unattended_.load() || waiters_.load() > 1 || unsettled_.load() ||
               has_peers_to_tell_.load() || stopping_.load();
      });
    } catch (const std::exception&) {
      // Memory has run out. The next call of the user's meets the same error.
    }
  }
  const auto unsettled = std::exchange(QuietLock(*this)->protocol.completions.unsettled, {});
  for (const auto& work : unsettled) work->settle();
  return true;
}

void Progress::stop_thread() {
  stopping_.store(true);
  doorbell_.ring();
  thread_.stop();
}

}  // namespace mesh
