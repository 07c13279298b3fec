#include "collective/group_control.h"

#include <algorithm>

#include "collective/transfers.h"

namespace mesh {
namespace {

using QuietLock = Progress::QuietLock;

// A member of another host may die after it has done its part, and the collective then still ends
// well. If the wait goes on for this long, the part is taken to be missing.
constexpr Duration kOutliveDeathFor = 1s;
// A member says whom it lacks after this long, or after a quarter of its timeout.
constexpr Duration kTellDependentsAfter = 1s;

bool is_cancellation(const Membership::Abandonment* abandonment) {
  return abandonment && abandonment->departure.cause == Departure::cancelled;
}

}  // namespace

void GroupControl::wait(Caller& caller, const Signature& call, FunctionRef<bool> ready,
                        FunctionRef<std::vector<int>> awaited, std::optional<int> next_needed) {
  Instant first_check = kNever, death_seen = kNever;
  std::vector<int> last_told;
  const auto check = [&] {
    const std::vector<int> ranks = awaited();
    auto error = find_failure(caller.scope_id(), ranks, call);
    // The ranks that would pass this death on may not have begun the collective yet.
    if (const auto death = error ? std::nullopt : find_remote_death(call)) {
      death_seen = std::min(death_seen, Clock::now());
      if (Clock::now() - death_seen >= kOutliveDeathFor) error = death;
    }
    // A member may have done its part, and then left, since we listed it.
    if (error && !ready() && awaited() == ranks) throw *error;
    if (dependents_.empty() || has_agreed) return;
    first_check = std::min(first_check, Clock::now());
    if (Clock::now() - first_check >= std::min(kTellDependentsAfter, caller.timeout() / 4))
      tell_dependents(ranks, last_told);
  };
  const auto describe_wait = [&] {
    return Awaiting{describe(call, group_), awaited(), Awaiting::all, next_needed};
  };
  if (progress_.wait(caller, ready, check, describe_wait)) return;
  const std::vector<int> ranks = awaited();
  if (!ready()) throw timeout_error(caller, call, ranks);
}

void GroupControl::poll_until(Caller& caller, const Signature& call, FunctionRef<bool> ready) {
  if (ready()) return;
  struct Polling {
    Caller& caller;
    ~Polling() { caller.polls = false; }
  } const polling{caller};
  caller.polls = true;
  caller.release();
  wait(caller, call, ready, [&] {
    // Whoever has failed. As long as nobody has, this is no wait for a rank.
    std::vector<int> absent = group_.ranks;
    std::erase_if(absent, [&](int rank) { return !has_died(rank); });
    return absent;
  });
}

// Once the members have agreed, all are known to have come.
std::vector<int> GroupControl::trace_late_ranks(std::span<const int> awaited) {
  if (has_agreed) return {awaited.begin(), awaited.end()};
  return QuietLock(progress_)->membership.trace_late_ranks(group_, finished_, awaited);
}

void GroupControl::tell_dependents(std::span<const int> awaited, std::vector<int>& last_told) {
  constexpr size_t kMostNamed = 64;
  std::vector<int> late = trace_late_ranks(awaited);
  late.resize(std::min(late.size(), kMostNamed));
  if (late.empty() || std::exchange(last_told, late) == late) return;
  const Lock lock(progress_);
  const FrameHeader header{.kind = FrameKind::late_ranks,
                           .generation = static_cast<uint16_t>(group_.generation),
                           .context = group_.context,
                           .count = finished_};
  for (const int rank : dependents_) {
    if (Peer* peer = lock->try_connect(rank))
      peer->outbox.notify(header, late.data(), late.size() * sizeof(int));
  }
}

Error GroupControl::timeout_error(Caller& caller, const Signature& call,
                                  std::span<const int> awaited) {
  const std::vector<int> ranks = trace_late_ranks(awaited);
  return Error(Failure::timeout,
               concat("rank ", group_.ranks[group_.me], " timed out after ",
                      to_seconds(caller.timeout()), " s in ", describe(call, group_),
                      ", waiting for ", ranks.empty() ? "its GPU or NCCL" : name_ranks(ranks),
                      ". Check that every member makes this call, or raise the timeout",
                      progress_.monitor().describe(ranks)),
               ranks.empty() ? -1 : ranks.front());
}

void GroupControl::swap(Caller& caller, const Signature& call, int tag,
                        std::span<const Swap> swaps) {
  const RunningCall running{*this, &caller, &call};
  Transfers transfers(running, tag);
  for (const Swap& swap : swaps) {
    transfers.receive(swap.rank, swap.incoming);
    transfers.send(swap.rank, swap.outgoing);
  }
  transfers.finish();
}

bool GroupControl::explains_failure_of(int rank) {
  const QuietLock lock(progress_);
  return lock->membership.is_absent(group_.context, rank) ||
         is_cancellation(find_abandonment(lock));
}

const Membership::Abandonment* GroupControl::find_abandonment(const Lock& lock) const {
  return lock->membership.abandonment(group_, group_.generation, finished_);
}

std::optional<Error> GroupControl::find_failure(uint64_t scope, std::span<const int> awaited,
                                                const Signature& signature) {
  const auto call = [&] { return describe(signature, group_); };
  const QuietLock lock(progress_);
  const Membership& membership = lock->membership;
  if (lock->closed)
    return Error(Failure::other, concat(call(), " did not finish: mesh has been shut down"));
  if (group_.left)
    return Error(Failure::other, concat(call(), " did not finish: its group was destroyed"));
  // A cause is named before the departures that it has led to.
  const auto is_dead = [&](int rank) { return membership.state(rank) >= PeerState::died; };
  if (const auto dead = std::ranges::find_if(awaited, is_dead); dead != awaited.end())
    return membership.absence(group_, *dead, call());
  if (auto error = lock->cancellation.failure(scope, awaited, call)) return error;
  if (const auto* abandonment = find_abandonment(lock))
    return membership.describe(group_, *abandonment, call());
  for (const int rank : awaited) {
    if (membership.is_absent(group_.context, rank)) return membership.absence(group_, rank, call());
  }
  return std::nullopt;
}

std::optional<Error> GroupControl::find_remote_death(const Signature& call) {
  const PeerTable& peers = progress_.peers();
  if (peers.notice_count() == 0) return std::nullopt;
  const QuietLock lock(progress_);
  for (const int rank : group_.ranks) {
    if (!peers.world().is_local(rank) && is_death(lock->membership.state(rank)))
      return lock->membership.absence(group_, rank, describe(call, group_));
  }
  return std::nullopt;
}

GroupControl::News GroupControl::read_news(const Signature& call) {
  for (const int rank : group_.ranks) {
    if (!has_died(rank)) continue;
    const auto text =
        concat("rank ", rank, " died before ", describe(call, group_), " had finished");
    return {true, Error(Failure::peer_died, text, rank)};
  }
  if (!progress_.try_lock()) return {false, std::nullopt};
  Lock lock(progress_, std::adopt_lock);
  lock.changed = !lock->closed && lock->protocol.drain_all();
  const auto* abandonment = lock->membership.abandonment(group_, group_.generation);
  if (!abandonment) return {true, std::nullopt};
  return {true, lock->membership.describe(group_, *abandonment, describe(call, group_)),
          abandonment->departure.cause == Departure::voided};
}

bool GroupControl::give_up_on_gpu(Departure departure, const Error& error) {
  Lock lock(progress_);
  if (lock->closed) return false;
  give_up(lock, departure, &error);
  return lock.changed = lock->protocol.gpu_messages.void_sends(error);
}

Error GroupControl::prefer_death_to(const Error& error) const {
  const Instant end = Clock::now() + (error.may_be_a_death ? 1s : 0s);
  for (;; std::this_thread::sleep_for(5ms)) {
    for (const int rank : group_.ranks) {
      if (has_died(rank)) return Error(Failure::peer_died, concat("rank ", rank, " died"), rank);
    }
    if (Clock::now() >= end) return error;
  }
}

void GroupControl::notify_members(const Lock& lock, Departure departure, const CancelScope* scope) {
  for (const int rank : group_.ranks) {
    Peer* peer = lock->try_connect(rank);
    if (!peer) continue;
    departure.includes_receiver = scope && scope->includes(lock->peers.world().peers[rank].process);
    peer->outbox.notify({.kind = FrameKind::departure, .context = group_.context}, &departure,
                        sizeof departure);
  }
}

void GroupControl::give_up(Departure departure, const Error* error) {
  give_up(Lock(progress_), departure, error);
}

void GroupControl::give_up(const Lock& lock, Departure departure, const Error* error) {
  departure.generation += group_.generation;
  // The first member to fail has told all the others. A second notice could be taken for the cause.
  const auto* earlier = lock->membership.abandonment(group_, departure.generation);
  const bool is_consequence = earlier && !is_cancellation(earlier) &&
                              earlier->rank != lock->rank() && error &&
                              error->rank == earlier->rank;
  lock->membership.on_departure(group_.context, lock->rank(), departure);
  if (!is_consequence) notify_members(lock, departure);
  if (error) lock->pass_on(*error);
}

void GroupControl::leave(std::shared_ptr<void> memory) {
  {
    const Lock lock(progress_);
    group_.left = true;
  }
  messenger_.cancel_all(
      [&](const Request& request) { return request.group->context == group_.context; },
      Failure::other, "its group was destroyed");
  Lock(progress_)->leave(group_, std::move(memory));
}

std::optional<Error> GroupControl::cancellation(uint64_t scope, const Signature& signature) {
  const auto call = [&] { return describe(signature, group_); };
  const QuietLock lock(progress_);
  if (auto error = lock->cancellation.failure(scope, group_.ranks, call)) return error;
  if (!lock->cancellation.has_abandoned(scope, group_.context)) return std::nullopt;
  return Error(Failure::cancelled, concat("rank ", lock->rank(), " cannot finish ", call(),
                                          ": the call that it is in has failed on another rank"));
}

void GroupControl::abandon_running(const ScopePtr& scope) {
  const Lock lock(progress_);
  if (!is_cancellation(find_abandonment(lock))) abandon(lock, scope);
}

void GroupControl::skip(const ScopePtr& scope, bool is_owed) {
  const Lock lock(progress_);
  // A thread that outlives its scope must not disturb the scopes that came after it.
  if (!scope || (lock->cancellation.has_left(scope->id) && !is_owed)) return;
  if (!lock->cancellation.has_abandoned(scope->id, group_.context)) abandon(lock, scope);
}

void GroupControl::abandon(const Lock& lock, const ScopePtr& scope) {
  if (group_.size() == 1) return;
  const uint64_t id = scope ? scope->id : 0;
  const Departure departure{.cause = Departure::cancelled,
                            .generation = group_.generation,
                            .includes_receiver = true,
                            .scope = id,
                            .position = finished_};
  lock->cancellation.note_abandoned(id, group_.context);
  lock->membership.on_departure(group_.context, lock->rank(), departure);
  notify_members(lock, departure, scope.get());
}

std::vector<int> GroupControl::members_winding_down(uint64_t own_scope, Instant called) {
  const std::set<int> inside = QuietLock(progress_)->cancellation.winding_down(own_scope, called);
  std::vector<int> ranks;
  if (!inside.empty())
    std::ranges::copy_if(group_.ranks, std::back_inserter(ranks),
                         [&](int rank) { return inside.contains(rank); });
  return ranks;
}

uint32_t GroupControl::await_generation(Caller& caller, const Signature& call, Instant called) {
  const auto awaited = [&] { return members_winding_down(caller.scope_id(), called); };
  const auto check = [&] {
    const std::vector<int> ranks = awaited();
    const QuietLock lock(progress_);
    for (const int rank : ranks) lock->try_connect(rank);  // It may have failed to dial us.
    const auto* abandonment = lock->membership.abandonment(group_, group_.generation);
    if (lock->closed || group_.left ||
        (abandonment && abandonment->departure.cause == Departure::closed))
      fail(Failure::other, describe(call, group_), " did not start: its group was closed");
  };
  const auto describe_wait = [&] {
    std::vector<int> ranks = awaited();
    std::erase(ranks, group_.ranks[group_.me]);
    return Awaiting{describe(call, group_) + ", after a call that failed", ranks};
  };
  if (!progress_.wait(caller, [&] { return awaited().empty(); }, check, describe_wait)) {
    fail(Failure::timeout, "rank ", group_.ranks[group_.me], " timed out after ",
         to_seconds(caller.timeout()), " s in ", describe(call, group_), ", waiting for ",
         name_ranks(awaited()), " to leave an earlier call, which has failed");
  }
  const QuietLock lock(progress_);
  uint32_t generation = group_.generation;
  while (is_cancellation(lock->membership.abandonment(group_, generation))) ++generation;
  return generation;
}

bool GroupControl::expects_renewal() {
  {
    Lock lock(progress_);
    lock.changed = !lock->closed && lock->protocol.drain_all();
  }
  if (!members_winding_down(0, kNever).empty()) return true;
  const QuietLock lock(progress_);
  return is_cancellation(lock->membership.abandonment(group_, group_.generation));
}

bool GroupControl::renew(uint32_t generation) {
  const Lock lock(progress_);
  bool took_part = false;
  for (; group_.generation != generation; ++group_.generation) {
    const Membership::Abandonment& cause = *lock->membership.abandonment(group_, group_.generation);
    took_part |= cause.departure.includes_receiver;
    if (!cause.departure.includes_receiver) foreign_cancellation_ = cause;
    lock->membership.forget_generation(group_);
  }
  finished_ = 0;
  return took_part;
}

void GroupControl::meet(Caller& caller, const Signature& call) {
  std::vector<std::byte> tokens(group_.size());
  std::vector<Swap> swaps;
  for (int member = 0; member < group_.size(); ++member) {
    if (member != group_.me)
      swaps.push_back({group_.ranks[member], {&tokens[group_.me], 1}, {&tokens[member], 1}});
  }
  swap(caller, call, kWorkspaceTag, swaps);
}

// The members that cancelled will not repeat their collective for work that this rank had begun by
// then. Later work, and work that includes them, is taken to be meant for their next collective.
void GroupControl::require_not_overtaken(Caller& caller, const Signature& call) {
  if (!foreign_cancellation_) return;
  const Membership::Abandonment cause = *foreign_cancellation_;
  if (const ScopePtr& scope = caller.scope()) {
    if (scope->opened > cause.heard ||
        scope->includes(progress_.peers().world().peers[cause.rank].process))
      return;
  } else if (std::exchange(reported_generation_, cause.departure.generation) ==
             cause.departure.generation) {
    return;  // Outside any scope there is no telling old work from new, so one call is refused.
  }
  throw QuietLock(progress_)->membership.describe(group_, cause, describe(call, group_));
}

}  // namespace mesh
