// What the messenger does for collectives, and how members leave a group.

#include <algorithm>
#include <deque>

#include "runtime/messenger_lock.h"

namespace mesh {

void Messenger::wait_for_members(Caller& caller, const Group& group, const Signature& call,
                                 FunctionRef<bool> ready, FunctionRef<std::vector<int>> awaited) {
  const auto check = [&] {
    const std::vector<int> ranks = awaited();
    const auto error = obstacle(group, ranks, call);
    // A member may have done its part, and then left, since we listed it.
    if (error && !ready() && awaited() == ranks) throw *error;
  };
  if (wait(caller, ready, check, [&] { return Awaiting{describe(call, group), awaited()}; }))
    return;
  const std::vector<int> ranks = awaited();
  if (ready()) return;
  throw Error(
      Failure::timeout,
      concat("rank ", rank_, " timed out after ", to_seconds(caller.timeout()), " s in ",
             describe(call, group), ", waiting for ", ranks.empty() ? "NCCL" : name_ranks(ranks),
             ". Check that every member makes this call, or raise the timeout",
             monitor_.describe(ranks)),
      ranks.empty() ? -1 : ranks.front());
}

void Messenger::swap_with_members(Caller& caller, const Group& group, const Signature& call,
                                  int tag, std::span<const Swap> swaps) {
  std::deque<Request> requests;
  for (const Swap& swap : swaps) {
    if (!swap.incoming.empty())
      requests.emplace_back(Request::Direction::receive, group, swap.rank, tag, DType::uint8,
                            swap.incoming);
    if (!swap.outgoing.empty())
      requests.emplace_back(Request::Direction::send, group, swap.rank, tag, DType::uint8,
                            swap.outgoing);
  }
  // A failed request stays awaited, so that the error speaks of the collective.
  const auto succeeded = [](const Request& request) { return request.done() && !request.error(); };
  const auto awaited = [&] {
    std::vector<int> ranks;
    for (const Request& request : requests) {
      // Only a member's absence is left to wait_for_members to explain.
      if (request.error() && !is_absent(group, request.peer)) request.rethrow();
      if (succeeded(request) || (!ranks.empty() && ranks.back() == request.peer)) continue;
      ranks.push_back(request.peer);
    }
    return ranks;
  };
  try {
    {
      const Lock lock(*this, &caller);
      for (Request& request : requests) request.has_timeout = caller.has_timeout(), post(request);
    }
    wait_for_members(
        caller, group, call, [&] { return std::ranges::all_of(requests, succeeded); }, awaited);
  } catch (...) {
    for (Request& request : requests) cancel(request, std::current_exception());
    throw;
  }
}

std::optional<Error> Messenger::obstacle(const Group& group, std::span<const int> awaited,
                                         const Signature& signature) {
  const auto call = [&] { return describe(signature, group); };
  Lock lock(*this);
  lock.changed = false;
  if (closed_)
    return Error(Failure::other, concat(call(), " did not finish: mesh has been shut down"));
  if (group.left)
    return Error(Failure::other, concat(call(), " did not finish: its group was destroyed"));
  if (membership_.complete()) return std::nullopt;
  // A death is named before the departures that it caused.
  const auto is_dead = [&](int rank) { return membership_.state(rank) >= PeerState::died; };
  if (const auto dead = std::ranges::find_if(awaited, is_dead); dead != awaited.end()) {
    return membership_.absence(group, *dead, call());
  }
  if (auto error = membership_.abandonment(group, call())) return error;
  for (const int rank : awaited) {
    if (membership_.is_absent(group.context, rank)) return membership_.absence(group, rank, call());
  }
  return std::nullopt;
}

bool Messenger::is_absent(const Group& group, int rank) {
  Lock lock(*this);
  lock.changed = false;
  return membership_.is_absent(group.context, rank);
}

void Messenger::notify_members(const Group& group, Departure departure) {
  if (closed_) return;
  for (const int rank : group.ranks) {
    if (rank == rank_ || membership_.state(rank) != PeerState::alive) continue;
    outboxes_[rank]->notify({.kind = FrameKind::leave, .context = group.context}, &departure,
                            sizeof departure);
  }
}

void Messenger::give_up(const Group& group, Departure departure) {
  const Lock lock(*this);
  if (departure.cause == Departure::set_back) set_back_call_.store(current_call());
  membership_.note_departure(group.context, rank_, departure);
  notify_members(group, departure);
}

void Messenger::leave(const Group& group, std::shared_ptr<void> memory) {
  {
    const Lock lock(*this);
    group.left = true;
  }
  cancel_all([&](const Request& request) { return request.group->context == group.context; },
             "its group was destroyed");
  const Lock lock(*this);
  notify_members(group, {Departure::destroyed, -1});
  membership_.note_own_departure(group, std::move(memory));
  if (!closed_) advance(false);
  inbox_.drop_unreceived(group.context);
  forget_dissolved_groups();
}

void Messenger::forget_dissolved_groups() {
  for (const uint64_t context : membership_.take_dissolved()) inbox_.drop_unreceived(context);
}

void Messenger::on_leave(int source, const Frame& frame) {
  Departure departure;
  if (frame.bytes != sizeof departure) throw ProtocolError("a departure has the wrong length");
  std::memcpy(&departure, frame.payload, sizeof departure);
  membership_.note_departure(frame.header.context, source, departure);
  if (departure.cause != Departure::destroyed) return;
  for (Request* send : outboxes_[source]->sends()) {
    if (send->group->context != frame.header.context) continue;
    cancel_locked(*send, std::make_exception_ptr(
                             *membership_.absence(*send->group, source, send->describe())));
  }
  fail_hopeless_receives();
  forget_dissolved_groups();
}

}  // namespace mesh
