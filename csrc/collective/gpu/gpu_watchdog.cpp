#include "collective/gpu/gpu_watchdog.h"

namespace mesh {
namespace {

// A member that has given up may have done so on a later call, so earlier ones get time to finish.
constexpr Duration kPatienceWithTheLiving = 1s;
// News of a failure is taken to reach every member within this time. A member trusts its GPU for as
// long again, and so nobody aborts until twice this time has passed.
constexpr Duration kLeeway = 200ms;

// Waiting on would hang, and freeing the stream would hand the others garbage as a result.
[[noreturn]] void end_process() {
  Caller().warn(
      "this process ends, since it cannot tell the other ranks of that failure: another of its "
      "threads is stuck in a call of CUDA's, behind the work that has failed");
  std::_Exit(1);
}

}  // namespace

GpuWatchdog::GpuWatchdog(GroupControl& control, GpuTransport& transport)
    : control_(control), transport_(transport), thread_([this] { return watch(); }) {
  const std::lock_guard lock(transport_.watchdogs_mutex);
  transport_.watchdogs.push_back(this);
}

GpuWatchdog::~GpuWatchdog() {
  const std::lock_guard lock(transport_.watchdogs_mutex);
  std::erase(transport_.watchdogs, this);
}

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
    require_intact();
    transport_.require_valid_inputs();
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
  if (in_flight_.empty() && (!captured_ || failure_) && notice_ != Notice::owed) return false;
  inspect();
  const bool watches_only_graphs = in_flight_.empty() && captured_;
  tell_members(lock);
  lock.unlock();
  if (watches_only_graphs) std::this_thread::sleep_for(kTick / 4);
  return true;
}

// Only once all have been told does the time until the abort begin.
void GpuWatchdog::tell_members(std::unique_lock<std::mutex>& lock) {
  if (notice_ != Notice::owed) return;
  notice_ = Notice::being_sent;
  const Error failure = *failure_;
  bool has_spread = follows_other_group_;
  Departure departure = departure_for(failure);
  if (has_spread && departure.cause != Departure::lost_peer) departure.cause = Departure::voided;
  // After a cancellation the members know already, and may be in the next generation.
  if (failure.failure != Failure::cancelled) {
    lock.unlock();
    has_spread |= spread_news(departure, failure, has_spread);
    lock.lock();
  }
  notice_ = Notice::none;

  // The others learn of a death by themselves, and wait no longer than that.
  const Instant now = Clock::now();
  const Instant out_of_patience =
      has_lost_member() || departure.cause == Departure::voided
          ? now
          : std::max(now, std::min(trouble_since_, now) + kPatienceWithTheLiving);
  if (route_->runs_ahead_of_members()) {
    free_at_ = out_of_patience + 2 * kLeeway;
    route_->cut_short(free_at_ - now);
  } else {
    free_at_ = now + (has_spread ? 2 * kLeeway : 0s);
  }
}

bool GpuWatchdog::void_other_groups(const Error& failure) {
  const std::lock_guard lock(transport_.watchdogs_mutex);
  bool found = false;
  for (GpuWatchdog* other : transport_.watchdogs)
    found |= other != this && other->void_pending_work(failure);
  return found;
}

bool GpuWatchdog::void_pending_work(const Error& cause) {
  const std::lock_guard lock(mutex_);
  const size_t ended = count_ended();
  const auto call = ended < in_flight_.size() ? in_flight_[ended].signature
                    : captured_               ? captured_
                                              : preparing_;
  if (!call || !route_) return false;
  if (failure_) return true;
  cut_short(*call, Error(cause.failure,
                         concat("its inputs may come from another group, and ", cause.what()),
                         cause.rank));
  follows_other_group_ = true;
  return true;
}

// Returns whether other groups or sends had work under way too.
bool GpuWatchdog::spread_news(Departure departure, const Error& failure, bool is_owed) {
  // That takes locks, whose holders may be stuck in a call of CUDA's behind this very work.
  std::atomic<bool> has_told{false}, may_go_untold{false};
  std::thread timer = start_thread("mesh-gpu-timer", [&] {
    // It counts naps, because the clock also runs while the process is stopped.
    for (int naps = 0; !has_told.load(); ++naps, std::this_thread::sleep_for(10ms)) {
      if (!may_go_untold.load() && naps >= 500) end_process();
      if (may_go_untold.load() && naps >= 100) route_->cut_short(0s);
    }
  });
  const bool had_groups = void_other_groups(failure);
  // The members of this group learn of a death by themselves.
  may_go_untold.store(!is_owed && !had_groups && !transport_.has_sent.load() && has_lost_member());
  const bool had_sends = control_.give_up_on_gpu(departure, failure);
  has_told.store(true);
  timer.join();
  return had_groups || had_sends;
}

bool GpuWatchdog::has_lost_member() const {
  return std::ranges::any_of(control_.group().ranks, [&](int r) { return control_.has_died(r); });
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
    // This is repeated, in case a slow member has since set its counter back.
    if (!in_flight_.empty() && Clock::now() >= free_at_) route_->cut_short(0s);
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
  if (is_due) next_news_at_ = now + kTick;
  // If this process was stopped, its other threads have yet to take in what happened meanwhile.
  if (now - std::exchange(inspected_at_, now) > kLeeway) news_is_stale_until_ = now + kLeeway;
  if (is_due || !is_trusted(now)) read_news(oldest(), now);
  if (is_trusted(now)) retire_ended();
  if (in_flight_.empty() && !captured_) return;
  if (!is_due && !trouble_) return;
  if (const auto failure = find_failure(now)) cut_short(oldest(), *failure);
}

void GpuWatchdog::read_news(const Signature& oldest, Instant now) {
  const GroupControl::News news = control_.read_news(oldest);
  if (news.failure) {
    trouble_ = news.failure;
    is_urgent_ = news.is_urgent || trouble_->failure == Failure::peer_died;
    trouble_since_ = std::min(trouble_since_, now);
  } else if (news.is_complete && now >= news_is_stale_until_) {
    untroubled_at_ = now;
  }
}

Duration GpuWatchdog::patience() const {
  return trouble_ && !is_urgent_ ? kPatienceWithTheLiving : 0s;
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
  if (!trouble_ || is_urgent_ || !is_trusted(now)) return trouble_;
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
  failure_->voids_results = true;
  // Before the streams go on, so that whoever reads the results has been told.
  failed_.store(true, std::memory_order_release);
  verdict_->set(*failure_);
  if (cause.failure != Failure::cancelled) transport_.unreported.set(*failure_);
  route_->mark_void();
  Caller().warn(failure_->what());
  notice_ = Notice::owed;
  thread_.kick();
}

void GpuWatchdog::throw_failure() const {
  const std::lock_guard lock(mutex_);
  throw failure_.value_or(Error(Failure::other, "a collective on the GPU was cut short"));
}

std::shared_ptr<const VoidResults> GpuWatchdog::verdict() const {
  const std::lock_guard lock(mutex_);
  return verdict_;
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
  if (!failure_ && (captured_ || count_ended() != 0)) inspect();
  // A replay leaves no count, so it is valid if no member can have aborted by now.
  return failure_ || (count_ended() == 0 && (!captured_ || is_trusted(Clock::now())));
}

bool GpuWatchdog::try_finish() {
  std::unique_lock lock(mutex_);
  if (!route_ || failure_) return true;
  if (in_flight_.empty()) return try_finish_graphs() && route_->flush();
  const auto completion = completion_;
  lock.unlock();
  return completion->ended.has_failed();  // Then the GPU will never get there.
}

// A replay may be on any stream. The group is watched until the whole GPU has been idle once.
bool GpuWatchdog::try_finish_graphs() {
  if (!captured_) return true;
  if (!graphs_have_ended_) {
    const auto has_ended = std::make_shared<std::atomic<bool>>(false);
    start_thread("mesh-gpu-sync", [has_ended, &gpu = completion_->gpu] {
      gpu.attempt(&cu::Driver::cuCtxSynchronize);
      has_ended->store(true);
    }).detach();
    graphs_have_ended_ = has_ended;
  }
  return graphs_have_ended_->load();
}

void GpuWatchdog::reset() {
  std::unique_lock lock(mutex_);
  if (!route_) return;
  if (graphs_have_ended_ && graphs_have_ended_->load()) captured_.reset();
  inspect();
  if ((!in_flight_.empty() || captured_) && !failure_)
    cut_short(in_flight_.empty() ? *captured_ : in_flight_.front().signature,
              Error(Failure::other, "the group was closed before its GPU had finished"));
  // The route is about to go, so the streams must be freed now, or be sure to be freed soon.
  const auto is_waiting = [&] {
    return notice_ != Notice::none || (!route_->runs_ahead_of_members() && Clock::now() < free_at_);
  };
  for (tell_members(lock); failure_ && is_waiting(); lock.lock())
    lock.unlock(), std::this_thread::sleep_for(1ms);
  if (failure_) route_->cut_short(0s), transport_.unreported.clear();
  Gpu& gpu = completion_->gpu;
  const auto is_idle = [completion = std::move(completion_)] { return completion->ended.over(); };
  std::exchange(route_, nullptr)->retire(is_idle);
  gpu.retire(nullptr, is_idle);  // It holds the page that the stream writes to.
  in_flight_.clear();
  trouble_.reset();
  trouble_since_ = kNever;
  failure_.reset();
  captured_.reset();
  graphs_have_ended_.reset();
  verdict_ = std::make_shared<VoidResults>();
  follows_other_group_ = false;
  free_at_ = kNever;
  failed_.store(false);
}

}  // namespace mesh
