#include "runtime/membership.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace mesh {
namespace {

std::string cannot_finish(int own_rank, const std::string& call, int rank) {
  return concat("rank ", own_rank, " cannot finish ", call, ": rank ", rank);
}

std::string explain(PeerState state, bool uses_ucx) {
  switch (state) {
    case PeerState::shut_down:
      return " has shut down or exited. Check that it makes the matching call first";
    case PeerState::vanished:
      return " has exited or died. Check that it makes the matching call first, and see its output";
    case PeerState::crashed: return " exited with an exception; see its traceback";
    case PeerState::unreachable:
      return concat(
          " can no longer be reached. Its host is down, the network is cut or a firewall "
          "is in the way, or it needs MESH_ADDRESS set to another of its addresses",
          uses_ucx ? ". Also check that the devices which UCX_NET_DEVICES and UCX_TLS "
                     "leave to UCX reach that host"
                   : "");
    case PeerState::garbled: return " sent data that breaks mesh's protocol, and was cut off";
    case PeerState::excluded:
      return " no longer answers this rank, which another rank could not reach. Check the network";
    case PeerState::refused:
      return " could not be connected, because one of the two ran out of file descriptors or "
             "memory. Raise the limit on open files (ulimit -n)";
    default: return " died. It was killed, crashed or ran out of memory; see its output";
  }
}

}  // namespace

Departure departure_for(const Error& error) {
  return {error.failure == Failure::peer_died ? Departure::lost_peer
          : error.failure == Failure::timeout ? Departure::timed_out
                                              : Departure::failed,
          error.rank};
}

bool Membership::is_absent(uint64_t context, int rank) const {
  if (states_[rank] != PeerState::alive) return true;
  const auto found = destroyed_ == 0 ? groups_.end() : groups_.find(context);
  return found != groups_.end() && found->second.destroyed.contains(rank);
}

Error Membership::absence(const Group& group, int rank, const std::string& call) const {
  const std::string stuck = cannot_finish(group.ranks[group.me], call, rank);
  const PeerState state = states_[rank];
  if (state == PeerState::alive)
    return Error(Failure::other, stuck + " has destroyed this group", rank);
  if (const auto notices = failure_notices_.find(rank); notices != failure_notices_.end()) {
    const FailureNotice& last = notices->second.back();
    const bool crashed = state == PeerState::crashed;
    if (!reported_.contains(last.culprit) &&
        (crashed || (last.died && state == PeerState::shut_down))) {
      return Error(Failure::peer_died,
                   concat(stuck, crashed ? " exited with an exception" : " has shut down",
                          " after it lost rank ", last.culprit),
                   last.culprit);
    }
  }
  Error error(Failure::peer_died, stuck + explain(state, peers_.endpoint().uses_ucx()), rank);
  error.peer_left_in_order = state == PeerState::shut_down;
  return error;
}

void Membership::on_gone(int rank, PeerState state) {
  if (states_[rank] == PeerState::alive) {
    if (Peer* peer = protocol_.find(rank); peer && state != PeerState::garbled) {
      protocol_.drain(*peer);
      if (!is_death(state)) protocol_.gpu_messages.progress();
      if (states_[rank] != PeerState::alive) return;  // Its last frames were garbled.
    }
    ++gone_;
  } else if (states_[rank] != PeerState::vanished) {
    return;
  }
  states_[rank] = state;
  // Dropping sends receives back to waiting, so it must come between the sends and the receives.
  fail_sends_to(rank);
  protocol_.drop(rank);
  fail_unmatchable_receives();
  std::vector<uint64_t> contexts;
  for (const auto& [context, group] : groups_) contexts.push_back(context);
  for (const uint64_t context : contexts) forget_if_dissolved(context);
}

void Membership::fail_sends_to(int rank) {
  const Peer* peer = protocol_.find(rank);
  if (!peer) return;
  for (Request* send : peer->outbox.sends()) {
    if (is_absent(send->group->context, rank))
      protocol_.cancel(*send, absence(*send->group, rank, send->describe()));
  }
}

void Membership::fail_unmatchable_receives() {
  for (Request* receive : protocol_.inbox.posted().all()) fail_if_unmatchable(*receive);
}

void Membership::fail_if_unmatchable(Request& receive) {
  if (const auto error = why_unmatchable(receive)) protocol_.cancel(receive, *error);
}

std::optional<Error> Membership::why_unmatchable(const Request& receive) {
  const Group& group = *receive.group;
  if (receive.peer != kAnySource) {
    if (!is_absent(group.context, receive.peer)) return std::nullopt;
    return absence(group, receive.peer, receive.describe());
  }
  // A rank that shut down in good order is no news while others may still send.
  int last_absent = -1;
  int absent = 0;
  int present = -1;
  for (const int rank : group.ranks) {
    if (!is_absent(group.context, rank)) {
      if (rank != protocol_.rank()) present = rank;
      continue;
    }
    ++absent;
    last_absent = rank;
    if (is_death(states_[rank]) && groups_[group.context].reported_dead.insert(rank).second) {
      reported_.insert(rank);
      return absence(group, rank, receive.describe());
    }
  }
  // The rest may have destroyed the group too, which they tell only to ranks that are connected.
  // One at a time is asked, until one is found that stays.
  if (absent != 0 && present >= 0 && !protocol_.find(present) &&
      !peers_.world().is_local(present)) {
    try {
      peers_.connect(present);
    } catch (const Error& error) {
      return error;
    }
  }
  if (absent == 0 || absent < group.size() - 1) return std::nullopt;
  return absence(group, last_absent, receive.describe() + ", with nobody left to send");
}

void Membership::on_departure(uint64_t context, int rank, Departure departure) {
  if (forgotten_.contains(context)) return;
  GroupState& state = groups_[context];
  const Abandonment abandonment{rank, departure, Clock::now()};
  if (departure.cause == Departure::destroyed) {
    destroyed_ += state.destroyed.insert(rank).second;
    fail_sends_to(rank);
    fail_unmatchable_receives();
    forget_if_dissolved(context);
  } else if (departure.cause == Departure::branch_destroyed) {
    state.destroyed_branches.insert(rank);
    forget_if_dissolved(context);
  } else if (departure.cause == Departure::closed) {
    if (!state.closed) state.closed = abandonment;
  } else if (departure.cause == Departure::cancelled) {
    auto& lowest = state.abandoned[departure.generation].cancelled;
    if (!lowest || departure.position < lowest->departure.position) lowest = abandonment;
  } else if (auto& first = state.abandoned[departure.generation].failed; !first) {
    first = abandonment;
  }
}

// On one host all members tell each other, so they need no tree.
std::vector<int> Membership::tree_neighbours(const Group& group) const {
  std::vector<int> ranks;
  if (std::ranges::all_of(group.ranks, [&](int rank) { return peers_.world().is_local(rank); }))
    return ranks;
  const int lowest_bit =
      group.me == 0 ? std::bit_ceil<unsigned>(group.size()) : group.me & -group.me;
  if (group.me != 0) ranks.push_back(group.ranks[group.me - lowest_bit]);
  for (int bit = 1; bit < lowest_bit && group.me + bit < group.size(); bit *= 2)
    ranks.push_back(group.ranks[group.me + bit]);
  return ranks;
}

std::vector<int> Membership::first_to_tell(const Group& group) const {
  std::vector<int> ranks = tree_neighbours(group);
  std::ranges::copy_if(group.ranks, std::back_inserter(ranks),
                       [&](int rank) { return peers_.world().is_local(rank); });
  return ranks;
}

void Membership::on_own_departure(const Group& group, std::shared_ptr<void> memory) {
  GroupState& state = groups_[group.context];
  state.members = state.untold = group.ranks;
  std::erase(state.untold, protocol_.rank());
  state.neighbours = state.unreported_neighbours = tree_neighbours(group);
  state.memory = std::move(memory);
  tell_connected(group.context, state);
  if (!state.untold.empty()) has_untold_members_.store(true);
  discard_messages_of(group.context);
  on_departure(group.context, protocol_.rank(), {Departure::destroyed});
}

// Returns false if the rank lives, and is not connected.
bool Membership::tell(int rank, uint64_t context, Departure::Cause cause) {
  if (states_[rank] != PeerState::alive) return true;
  Peer* peer = protocol_.find(rank);
  const Departure departure{cause};
  if (peer)
    peer->outbox.notify({.kind = FrameKind::departure, .context = context}, &departure,
                        sizeof departure);
  return peer != nullptr;
}

void Membership::tell_connected(uint64_t context, GroupState& state) {
  std::erase_if(state.untold, [&](int rank) { return tell(rank, context, Departure::destroyed); });
}

void Membership::tell_connected_members() {
  bool has_untold = false;
  for (auto& [context, state] : groups_) {
    tell_connected(context, state);
    has_untold |= !state.untold.empty();
  }
  has_untold_members_.store(has_untold);
}

void Membership::discard_messages_of(uint64_t context) {
  for (const ArrivalPtr& arrival : protocol_.inbox.unexpected().in_group(context))
    protocol_.inbox.discard(arrival);
}

void Membership::forget_if_dissolved(uint64_t context) {
  GroupState& state = groups_.at(context);
  if (state.members.empty()) return;
  const auto has_left = [&](int rank) { return is_absent(context, rank); };
  const auto cannot_read = [&](int rank) {
    return !peers_.world().is_local(rank) || has_left(rank);
  };
  if (state.memory && std::ranges::all_of(state.members, cannot_read)) state.memory.reset();

  const bool all_have_left = std::ranges::all_of(state.members, has_left);
  const auto is_silent = [&](int rank) {
    return !all_have_left && !state.destroyed_branches.contains(rank);
  };
  const auto silent = std::ranges::count_if(state.neighbours, is_silent);
  std::erase_if(state.unreported_neighbours, [&](int rank) {
    return silent == is_silent(rank) && tell(rank, context, Departure::branch_destroyed);
  });
  if (all_have_left || (silent == 0 && !state.neighbours.empty())) forget(context);
}

void Membership::forget(uint64_t context) {
  constexpr size_t kGroupsRemembered = 1 << 12;
  destroyed_ -= groups_.extract(context).mapped().destroyed.size();
  discard_messages_of(context);
  forgotten_.insert(context);
  forgotten_in_order_.push_back(context);
  if (forgotten_in_order_.size() > kGroupsRemembered) {
    forgotten_.erase(forgotten_in_order_.front());
    forgotten_in_order_.pop_front();
  }
  if (groups_.empty()) has_untold_members_.store(false);
}

const Membership::Abandonment* Membership::abandonment(const Group& group, uint32_t generation,
                                                       uint64_t position) const {
  const auto state = groups_.find(group.context);
  if (state == groups_.end()) return nullptr;
  const auto& closed = state->second.closed;
  if (const auto found = state->second.abandoned.find(generation);
      found != state->second.abandoned.end()) {
    const auto& [cancelled, failed] = found->second;
    // The member that cancelled had done its part in all earlier collectives, so those can finish.
    // A group that a member has closed is never renewed.
    if (cancelled && cancelled->departure.position <= position && !closed) return &*cancelled;
    if (failed) return &*failed;
  }
  return closed ? &*closed : nullptr;
}

void Membership::forget_generation(const Group& group) {
  auto& abandoned = groups_.at(group.context).abandoned;
  abandoned.erase(abandoned.begin(), abandoned.upper_bound(group.generation));
  // A member that was quicker may have sent the first steps of a later generation already.
  for (const ArrivalPtr& arrival : protocol_.inbox.unexpected().in_group(group.context)) {
    if (is_step(arrival->header.tag) &&
        static_cast<int16_t>(arrival->header.generation - group.generation) <= 0)
      protocol_.inbox.discard(arrival);
  }
}

Error Membership::describe(const Group& group, const Abandonment& abandonment,
                           const std::string& call) const {
  const int rank = abandonment.rank, own_rank = group.ranks[group.me];
  const Departure& departure = abandonment.departure;
  const std::string stuck = cannot_finish(own_rank, call, rank);
  const auto out_of_step = [&](Failure failure, const char* what) {
    return Error(failure,
                 concat(stuck, what,
                        " in a collective of this group, which is now out of step. Make a new "
                        "group, or shut down and init again"),
                 rank);
  };
  switch (departure.cause) {
    case Departure::lost_peer: {
      if (departure.culprit == own_rank)
        return Error(Failure::peer_died,
                     stuck + " gave up because it lost its connection to this rank", rank);
      return Error(Failure::peer_died,
                   concat(stuck, " gave up because rank ", departure.culprit, " is gone"),
                   departure.culprit);
    }
    case Departure::closed:
      return Error(Failure::other,
                   stuck + " shut down or destroyed the group in the middle of a collective", rank);
    case Departure::cancelled:
      return Error(Failure::cancelled,
                   stuck + " gave up, because the call that it was in had failed on another rank",
                   rank);
    case Departure::timed_out: return out_of_step(Failure::timeout, " timed out");
    case Departure::voided: return out_of_step(Failure::other, " may have used invalid data");
    case Departure::interrupted: return out_of_step(Failure::other, " was interrupted");
    default: return out_of_step(Failure::other, " failed");
  }
}

void Membership::on_late_ranks(int source, const Frame& frame) {
  std::vector<int> ranks(frame.bytes / sizeof(int));
  copy_bytes(ranks.data(), frame.payload, ranks.size() * sizeof(int));
  const auto is_unknown = [&](int rank) { return rank < 0 || rank >= std::ssize(states_); };
  if (ranks.empty() || std::ranges::any_of(ranks, is_unknown))
    throw ProtocolError("a frame names a rank that does not exist");
  const FrameHeader& header = frame.header;
  if (!forgotten_.contains(header.context))
    groups_[header.context].late_ranks[source] = {header.generation, header.count,
                                                  std::move(ranks)};
}

std::vector<int> Membership::trace_late_ranks(const Group& group, uint64_t position,
                                              std::span<const int> awaited) const {
  const auto state = groups_.find(group.context);
  if (state == groups_.end()) return {awaited.begin(), awaited.end()};
  std::set<int> late;
  for (const int rank : awaited) {
    const auto told = state->second.late_ranks.find(rank);
    const bool is_current = told != state->second.late_ranks.end() &&
                            told->second.generation == static_cast<uint16_t>(group.generation) &&
                            told->second.position == position &&
                            std::ranges::count(told->second.ranks, protocol_.rank()) == 0;
    is_current ? late.insert(told->second.ranks.begin(), told->second.ranks.end())
               : void(late.insert(rank));
  }
  return {late.begin(), late.end()};
}

void Membership::on_failure_notice(int rank, int culprit, bool died) {
  if (culprit < 0 || culprit >= std::ssize(states_))
    throw ProtocolError("a failure notice names a rank that does not exist");
  std::vector<FailureNotice>& notices = failure_notices_[rank];
  if (std::ranges::count(notices, culprit, &FailureNotice::culprit) == 0)
    notices.push_back({culprit, died, Clock::now()});
}

std::optional<Error> Membership::passed_on_death(const Awaiting& awaiting, Instant started) const {
  if (awaiting.needs != Awaiting::all) return std::nullopt;
  for (const int rank : awaiting.ranks) {
    const auto notices = failure_notices_.find(rank);
    if (notices == failure_notices_.end()) continue;
    for (const FailureNotice& notice : notices->second) {
      // A wait that began after the other rank had raised, or this one had, is the survivors'.
      if (!notice.died || notice.heard <= started || reported_.contains(notice.culprit)) continue;
      return Error(Failure::peer_died,
                   concat(cannot_finish(protocol_.rank(), awaiting.call, rank),
                          " was waiting for rank ", notice.culprit, ", which died"),
                   notice.culprit);
    }
  }
  return std::nullopt;
}

}  // namespace mesh
