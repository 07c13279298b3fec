#include "collective/gpu/gpu_watchdog.h"

namespace mesh {
namespace {

// A member that has given up may have done so on a later call, so earlier ones get time to finish.
constexpr Duration kPatienceWithTheLiving = 1s;
// News of a failure is taken to reach every member within this time. A member trusts its GPU for as
// long again, and so nobody aborts until twice this time has passed.
constexpr Duration kLeeway = 200ms;

}  // namespace

void GpuWatchdog::start(GpuRoute& route, std::shared_ptr<Completion> completion) {
  const std::lock_guard lock(mutex_);
  route_ = &route;
  completion_ = std::move(completion);
}

void GpuWatchdog::follow_previous_call(GpuStream stream) {
  if (std::exchange(completion_->stream, stream) != stream) completion_->ended.hold_up(stream);
}

void GpuWatchdog::launch(const GpuCall& call, Instant not_before, FunctionRef<void> enqueue) {
  const auto deadline = [&](Duration allowance) {
    return deadline_after(call.caller.timeout(), Clock::now() + allowance);
  };
  {
    // Watched from now on, since this thread may block behind its own stream. The allowance lets
    // the host's own timeout, which names the late ranks, come first.
    const std::lock_guard lock(mutex_);
    if (in_flight_.empty() && !captured_) {
      inspected_at_ = Clock::now();
      untroubled_at_ = std::max(untroubled_at_, not_before);
    }
    in_flight_.push_back({++completion_->launched, call.signature, deadline(1s)});
  }
  thread_.kick();
  const auto mark_end = [&] {
    const Gpu::Scope scope(completion_->gpu);
    completion_->counter.set_on(call.stream, 0, completion_->launched);
    completion_->ended.record(call.stream);
  };
  try {
    enqueue();
  } catch (...) {
    mark_end();
    throw;
  }
  if (const std::lock_guard lock(mutex_); !in_flight_.empty())
    in_flight_.back().deadline = deadline(0s);
  mark_end();
}

void GpuWatchdog::note_capture(const Signature& call) {
  if (const std::lock_guard lock(mutex_); !captured_) {
    if (in_flight_.empty()) inspected_at_ = Clock::now();
    captured_ = call;
  }
  thread_.kick();
}

bool GpuWatchdog::watch() {
  std::unique_lock lock(mutex_);
  if (in_flight_.empty() && (!captured_ || failure_) && !owes_notice_) return false;
  inspect();
  const bool watches_only_graphs = in_flight_.empty() && captured_;
  tell_members(lock);
  if (watches_only_graphs) std::this_thread::sleep_for(kTick / 4);
  return true;
}

void GpuWatchdog::tell_members(std::unique_lock<std::mutex>& lock) {
  const auto failure = std::exchange(owes_notice_, false) ? failure_ : std::nullopt;
  lock.unlock();
  // After a cancellation the members know already, and may be in the next generation.
  if (failure && failure->failure != Failure::cancelled)
    control_.give_up(departure_for(*failure), &*failure);
}

size_t GpuWatchdog::count_ended() const {
  size_t ended = 0;
  while (ended < in_flight_.size() && completion_->counter.has_reached(0, in_flight_[ended].number))
    ++ended;
  return ended;
}

void GpuWatchdog::inspect() {
  if (in_flight_.empty() && !captured_) return;
  // This comes first, because work also ends by being cut short.
  const size_t ended = count_ended();
  const auto retire_ended = [&] {
    in_flight_.erase(in_flight_.begin(), in_flight_.begin() + ended);
  };
  if (failure_) {
    retire_ended();
    // Again, in case a slow member has since set its counter back.
    if (!in_flight_.empty()) route_->cut_short(0s);
    return;
  }
  const auto oldest = [&] {
    return in_flight_.empty() ? *captured_ : in_flight_.front().signature;
  };
  try {
    route_->check();
  } catch (const Error& error) {
    const Error cause = control_.prefer_death_to(error);
    return cut_short(oldest(), control_.read_news(oldest()).failure.value_or(cause));
  }
  const Instant now = Clock::now();
  const bool is_due = now >= next_news_at_;
  // If this process was stopped, its other threads have yet to take in what happened meanwhile.
  if (now - std::exchange(inspected_at_, now) > kLeeway) news_is_stale_until_ = now + kLeeway;
  if (is_due || !is_trusted(now)) read_news(oldest(), now);
  if (is_trusted(now)) retire_ended();
  if (in_flight_.empty() && !captured_) return;
  if (!is_due && !trouble_) return;
  if (const auto failure = find_failure(now)) cut_short(oldest(), *failure);
}

void GpuWatchdog::read_news(const Signature& oldest, Instant now) {
  next_news_at_ = now + kTick;
  const GroupControl::News news = control_.read_news(oldest);
  if (news.failure) {
    trouble_ = news.failure;
    trouble_since_ = std::min(trouble_since_, now);
  } else if (news.is_complete && now >= news_is_stale_until_) {
    untroubled_at_ = now;
  }
}

Duration GpuWatchdog::patience() const {
  return trouble_ && trouble_->failure != Failure::peer_died ? kPatienceWithTheLiving : 0s;
}

bool GpuWatchdog::is_trusted(Instant now) const {
  return !route_->runs_ahead_of_members() || now - untroubled_at_ < patience() + kLeeway;
}

std::optional<Error> GpuWatchdog::find_failure(Instant now) const {
  const auto is_late = [&](const Operation& operation) {
    return now >= operation.deadline && !completion_->counter.has_reached(0, operation.number);
  };
  if (std::ranges::any_of(in_flight_, is_late))
    return Error(Failure::timeout, "its timeout passed before every member's GPU had got that far");
  if (!trouble_ || trouble_->failure == Failure::peer_died || !is_trusted(now)) return trouble_;
  const auto has_left = [&](int rank) { return control_.has_left(rank); };
  const bool may_never_end =
      route_->runs_ahead_of_members() || std::ranges::any_of(control_.group().ranks, has_left);
  return may_never_end && now - trouble_since_ > patience() ? trouble_ : std::nullopt;
}

void GpuWatchdog::cut_short(const Signature& call, const Error& cause) {
  const Group& group = control_.group();
  failure_ =
      Error(cause.failure,
            concat("on rank ", group.ranks[group.me], ", the results of ", describe(call, group),
                   " and of the group's later collectives",
                   captured_ ? ", also in CUDA graphs," : "", " are not valid: ", cause.what()),
            cause.rank);
  // Before the streams go on, so that whoever reads the results has been told.
  failed_.store(true, std::memory_order_release);
  owes_notice_ = true;
  Caller().warn(failure_->what());
  // The others learn of a death by themselves, and wait no longer than that.
  const Instant now = Clock::now();
  const bool is_a_death =
      std::ranges::any_of(group.ranks, [&](int r) { return control_.has_died(r); });
  const Instant out_of_patience =
      is_a_death ? now : std::max(now, std::min(trouble_since_, now) + kPatienceWithTheLiving);
  route_->cut_short(out_of_patience - now + 2 * kLeeway);
}

void GpuWatchdog::throw_failure() const {
  const std::lock_guard lock(mutex_);
  throw failure_.value_or(Error(Failure::other, "a collective on the GPU was cut short"));
}

bool GpuWatchdog::is_busy() const {
  const std::lock_guard lock(mutex_);
  return !in_flight_.empty();
}

bool GpuWatchdog::has_graphs() const {
  const std::lock_guard lock(mutex_);
  return captured_.has_value();
}

bool GpuWatchdog::has_judged_ended_work() {
  const std::lock_guard lock(mutex_);
  if (!failure_ && count_ended() != 0) inspect();
  return failure_ || count_ended() == 0;
}

bool GpuWatchdog::try_finish() {
  std::unique_lock lock(mutex_);
  if (!route_ || failure_) return true;
  if (in_flight_.empty()) return route_->flush();
  const auto completion = completion_;
  lock.unlock();
  return completion->ended.has_failed();  // Then the GPU will never get there.
}

void GpuWatchdog::reset() {
  std::unique_lock lock(mutex_);
  if (!route_) return;
  captured_.reset();
  inspect();
  if (!in_flight_.empty() && !failure_)
    cut_short(in_flight_.front().signature,
              Error(Failure::other, "the group was closed before its GPU had finished"));
  Gpu& gpu = completion_->gpu;
  const auto is_idle = [completion = std::move(completion_)] { return completion->ended.over(); };
  std::exchange(route_, nullptr)->retire(is_idle);
  gpu.retire(nullptr, is_idle);  // It holds the page that the stream writes to.
  in_flight_.clear();
  trouble_.reset();
  trouble_since_ = kNever;
  failure_.reset();
  owes_notice_ = false;
  failed_.store(false);
}

}  // namespace mesh
