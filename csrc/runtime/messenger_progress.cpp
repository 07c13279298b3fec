// How the messenger waits, and what it does meanwhile.

#include <sched.h>

#include <algorithm>
#include <utility>

#include "runtime/messenger_lock.h"

namespace mesh {
namespace {

// A wait spins, then yields its core, then sleeps. Waking a sleeper takes tens of microseconds, so
// the yielding lasts long enough to bridge the usual skew between ranks.
constexpr int kSpinsPerClockRead = 64;
constexpr Duration kSpinFor = 20us;
constexpr Duration kYieldFor = 2ms;
constexpr Duration kBackgroundYieldFor = 50us;
// An offer is buffered only by a wait that is not about to end: its receive may be the next call.
constexpr Duration kTakeInAfter = 50us;
constexpr Duration kPollEvery = 50us;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Counts a waiting thread. While there is one, the progress thread stands by.
class Messenger::Waiting {
 public:
  explicit Waiting(Messenger& messenger) : messenger_(messenger) {
    messenger.waiters_.fetch_add(1);
  }
  ~Waiting() {
    messenger_.waiters_.fetch_sub(1);
    if (messenger_.unattended_.load()) messenger_.progress_thread_.kick();
  }

 private:
  Messenger& messenger_;
};

bool Messenger::wait(Caller& caller, FunctionRef<bool> ready, FunctionRef<void> check,
                     FunctionRef<Awaiting> describe) {
  if (ready()) return true;
  const Waiting waiting(*this);
  Monitor::Watch watch(monitor_, caller, describe);
  const bool modest = caller.yields || caller.in_background();
  const bool may_spin = !settings_.crowded && !modest;
  const Duration yield_for = modest ? kBackgroundYieldFor : kYieldFor;
  int spins = may_spin ? kSpinsPerClockRead : 0;
  bool take_in = false;
  Instant started{}, idle_since{}, next_check{};

  for (;;) {
    if (busy_.load(std::memory_order_relaxed)) caller.release();  // There are chunks to copy.
    const bool moved = try_progress(take_in);
    if (ready()) return true;
    if (moved) idle_since = {};
    if (spins > 0) {
      --spins;
      if (!moved) relax();
      continue;
    }

    const Instant now = Clock::now();
    if (started == Instant{}) started = now, next_check = now + kTick;
    if (idle_since == Instant{}) idle_since = now;
    const Duration idle = now - idle_since;
    take_in = take_in || idle >= kTakeInAfter || now - started >= kTick;
    if (!may_spin || now - started >= kSpinFor) caller.release();

    const bool expired = caller.expired(now);
    const bool sleepy = idle >= yield_for;
    if (expired || sleepy || now >= next_check) {
      next_check = now + kTick;
      const uint32_t armed = sleepy ? doorbell_->arm() : 0;
      watch.throw_if_deadlocked();
      tick(caller, now);
      const bool moved_at_last = progress(caller, take_in);
      if (ready()) return true;
      watch.throw_if_deadlocked();
      check();
      if (has_setbacks_.load(std::memory_order_relaxed)) throw_if_set_back(describe(), started);
      if (expired) return ready();
      watch.look(now);
      if (moved_at_last) {
        idle_since = {};
      } else if (sleepy) {
        const bool polls = caller.polls || polling_.load(std::memory_order_relaxed);
        doorbell_->sleep(armed, std::min({caller.nap(now), polls ? kPollEvery : kTick,
                                          next_tick_.load(std::memory_order_relaxed) - now}));
      }
    } else if (may_spin && idle < kSpinFor) {
      spins = moved ? 0 : kSpinsPerClockRead;
    } else if (!moved) {
      sched_yield();
    }
  }
}

void Messenger::poll(Caller& caller) {
  require_own_process();
  tick(caller, Clock::now());
  if (has_news(false)) progress(caller, false);
}

bool Messenger::has_news(bool take_in) const {
  if (busy_.load(std::memory_order_relaxed)) return true;
  if (take_in && holds_offers_.load(std::memory_order_relaxed)) return true;
  return std::ranges::any_of(peers_, [](const auto& peer) {
    return peer && peer->in.has_frame() && !peer->cut_off.load(std::memory_order_relaxed);
  });
}

bool Messenger::try_progress(bool take_in) {
  if (!has_news(take_in) || lock_waiters_.load(std::memory_order_relaxed) != 0 ||
      !mutex_.try_lock())
    return false;
  Lock lock(*this, std::adopt_lock);
  lock.own_waits = 1;
  return lock.changed = advance(take_in);
}

bool Messenger::progress(Caller& caller, bool take_in) {
  Lock lock(*this, &caller);
  return lock.changed = advance(take_in);
}

bool Messenger::advance(bool take_in) {
  const uint64_t finished = completions_.blocking_finished;
  bool moved = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!peers_[rank] || membership_.state(rank) != PeerState::alive) continue;
    if (peers_[rank]->in.has_frame()) moved |= drain(rank, Drain::until_a_call_ends);
    if (outboxes_[rank]->busy()) moved |= outboxes_[rank]->progress();
  }
  if (gpu_->in_use()) moved |= advance_on_gpu();
  if (completions_.blocking_finished != finished) return true;
  if (take_in && inbox_.holds_offers()) moved |= inbox_.take_in();
  return inbox_.progress() || moved;
}

bool Messenger::drain(int source, Drain how_far) {
  try {
    return read_frames(source, how_far);
  } catch (const ProtocolError&) {
    lose(source, PeerState::garbled);
    fail_hopeless_receives();
    return true;
  }
}

bool Messenger::read_frames(int source, Drain how_far) {
  RingReader& ring = peers_[source]->in;
  const uint64_t finished = completions_.blocking_finished;
  size_t frames = 0;
  // Bounded, so that a fast sender cannot keep us here.
  while (frames < Ring::kSlots && ring.has_frame()) {
    const Frame frame = ring.front();
    switch (frame.header.kind) {
      case FrameKind::clear_to_send:
      case FrameKind::help:
      case FrameKind::finished: outboxes_[source]->on_reply(frame); break;
      case FrameKind::leave: on_leave(source, frame); break;
      case FrameKind::bounced: {
        BounceBuffers& bounce_buffers = peers_[source]->bounce_buffers;
        BounceBuffers::Piece piece;
        inbox_.on_frame(source, bounce_buffers.unpack(frame, piece));
        if (piece.is_last) bounce_buffers.keep(piece);
        break;
      }
      case FrameKind::blame: on_blame(source, frame.header); break;
      case FrameKind::pipe:
      case FrameKind::broken: on_pipe_frame(source, frame); break;
      default: inbox_.on_frame(source, frame);
    }
    ring.pop(frame);
    ++frames;
    // The next message stays in the ring, from where the next receive copies it only once.
    if (how_far == Drain::until_a_call_ends && completions_.blocking_finished != finished) break;
  }
  if (frames != 0 && ring.take_waiting_writer()) peers_[source]->wake();
  return frames != 0;
}

void Messenger::tick(Caller& caller, Instant now) {
  if (now < next_tick_.load(std::memory_order_relaxed)) return;
  Lock lock(*this, &caller);
  next_tick_.store(now + kTick, std::memory_order_relaxed);
  lock.changed = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!peers_[rank] || membership_.state(rank) != PeerState::alive) continue;
    const PeerState fate = peers_[rank]->state();
    if (fate == PeerState::alive) continue;
    drain(rank, Drain::all);  // What it had finished sending still arrives.
    if (gpu_->in_use() && !is_death(fate)) advance_on_gpu();
    if (membership_.state(rank) == PeerState::alive) lose(rank, fate);
    lock.changed = true;
  }
  if (lock.changed) fail_hopeless_receives();
  if (has_deadlines_) lock.changed |= expire_requests(now);
}

bool Messenger::expire_requests(Instant now) {
  bool expired = false;
  has_deadlines_ = false;
  // Only asynchronous requests have deadlines, and those outlive this lock even if they end.
  std::vector<Request*> timed = requests();
  std::erase_if(timed, [](const Request* request) { return request->deadline == kNever; });
  for (Request* request : timed) {
    if (request->deadline <= now && cancel_locked(*request, std::make_exception_ptr(timeout_error(
                                                                *request, request->timeout)))) {
      expired = true;
    } else {
      has_deadlines_ = true;
    }
  }
  return expired;
}

void Messenger::publish_state() {
  const bool polling = gpu_->in_use() && busy_on_gpu();
  bool busy = polling || inbox_.busy();
  bool owes_frames = polling;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!outboxes_[rank] || !outboxes_[rank]->busy() || membership_.state(rank) != PeerState::alive)
      continue;
    busy = true;
    owes_frames |= outboxes_[rank]->owes_frames();
  }
  busy_.store(busy, std::memory_order_relaxed);
  polling_.store(polling, std::memory_order_relaxed);
  // However long a GPU takes, waiting for it is no deadlock.
  if (polling) RankStatus::add(monitor_.own().activity, 1);
  holds_offers_.store(inbox_.holds_offers(), std::memory_order_relaxed);

  // A peer may be waiting for a frame in the backlog, or for the end of a copy that we began.
  const bool unattended = completions_.pending != 0 || owes_frames || inbox_.taking_in();
  const bool unsettled = !completions_.unsettled.empty();
  if (unattended != unattended_.load(std::memory_order_relaxed)) unattended_.store(unattended);
  if (unsettled != unsettled_.load(std::memory_order_relaxed)) unsettled_.store(unsettled);
  if (unsettled || (unattended && waiters_.load() == 0)) progress_thread_.kick();
}

bool Messenger::background_step() {
  const bool drive = unattended_.load() && waiters_.load() == 0;
  if (!drive && !unsettled_.load()) return false;
  if (drive) {
    RelayCaller caller(kForever, nullptr);
    try {
      wait(
          caller,
          [&] {
            return !unattended_.load() || waiters_.load() > 1 || unsettled_.load() ||
                   stopping_.load();
          },
          [] {}, [] { return Awaiting{}; });
    } catch (const std::exception&) {
      // Out of memory, or a broken frame. The next call of the user's meets the same error.
    }
  }
  std::vector<std::shared_ptr<Work>> unsettled;
  {
    Lock lock(*this);
    lock.changed = false;
    unsettled = std::exchange(completions_.unsettled, {});
  }
  for (const auto& work : unsettled) work->settle();
  return true;
}

}  // namespace mesh
