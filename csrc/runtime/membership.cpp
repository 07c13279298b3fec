#include "runtime/membership.h"

#include <algorithm>
#include <utility>

namespace mesh {

void Membership::note_gone(int rank, PeerState fate) {
  states_[rank] = fate;
  ++gone_;
  for (const auto& [context, state] : groups_) changed_.insert(context);
}

void Membership::note_departure(uint64_t context, int rank, Departure departure) {
  GroupState& state = groups_[context];
  if (departure.cause == Departure::destroyed) {
    state.destroyed.insert(rank);
    changed_.insert(context);
  } else if (!state.first_to_give_up) {
    state.first_to_give_up = {rank, departure};
  }
}

void Membership::forget_abandonment(uint64_t context) {
  const auto found = groups_.find(context);
  if (found == groups_.end()) return;
  found->second.first_to_give_up.reset();
  if (found->second.destroyed.empty() && found->second.reported_dead.empty()) groups_.erase(found);
}

void Membership::note_own_departure(const Group& group, std::shared_ptr<void> memory) {
  note_departure(group.context, group.ranks[group.me], {Departure::destroyed, -1});
  GroupState& state = groups_[group.context];
  state.members = group.ranks;
  state.memory = std::move(memory);
}

std::vector<uint64_t> Membership::take_dissolved() {
  std::vector<uint64_t> dissolved;
  for (const uint64_t context : std::exchange(changed_, {})) {
    const std::vector<int>& members = groups_[context].members;
    if (!members.empty() &&
        std::ranges::all_of(members, [&](int rank) { return is_absent(context, rank); })) {
      groups_.erase(context);
      dissolved.push_back(context);
    }
  }
  return dissolved;
}

bool Membership::is_absent(uint64_t context, int rank) const {
  if (states_[rank] != PeerState::alive) return true;
  const auto found = groups_.find(context);
  return found != groups_.end() && found->second.destroyed.contains(rank);
}

std::optional<Error> Membership::absence(const Group& group, int rank,
                                         const std::string& call) const {
  if (!is_absent(group.context, rank)) return std::nullopt;
  const std::string stuck =
      concat("rank ", group.ranks[group.me], " cannot finish ", call, ": rank ", rank);
  if (const auto blame = blames_.find(rank); blame != blames_.end()) {
    const auto [culprit, died] = blame->second;
    const bool crashed = states_[rank] == PeerState::crashed;
    if (!was_told(culprit) && (crashed || (died && states_[rank] == PeerState::shut_down))) {
      return Error(Failure::peer_died,
                   concat(stuck, crashed ? " exited with an exception" : " has shut down",
                          " after it lost rank ", culprit),
                   culprit);
    }
  }
  switch (states_[rank]) {
    case PeerState::alive: return Error(Failure::other, stuck + " has destroyed this group", rank);
    case PeerState::shut_down:
      return Error(Failure::peer_died,
                   stuck + " has shut down or exited. Check that it makes the matching call first",
                   rank);
    case PeerState::crashed:
      return Error(Failure::peer_died, stuck + " exited with an exception; see its traceback",
                   rank);
    case PeerState::unreachable:
      return Error(Failure::peer_died,
                   stuck + " can no longer be reached. Its host is down, or the network is cut",
                   rank);
    case PeerState::garbled:
      return Error(Failure::peer_died,
                   stuck + " sent data that breaks mesh's protocol, and was cut off", rank);
    default:
      return Error(Failure::peer_died,
                   stuck + " died. It was killed, crashed or ran out of memory; see its output",
                   rank);
  }
}

std::optional<Error> Membership::abandonment(const Group& group, const std::string& call) const {
  const auto found = groups_.find(group.context);
  if (found == groups_.end() || !found->second.first_to_give_up) return std::nullopt;
  const auto [rank, departure] = *found->second.first_to_give_up;
  const std::string stuck =
      concat("rank ", group.ranks[group.me], " cannot finish ", call, ": rank ", rank);
  if (departure.cause == Departure::lost_peer && departure.culprit == group.ranks[group.me]) {
    return Error(Failure::peer_died, stuck + " gave up because it lost its connection to this rank",
                 rank);
  }
  if (departure.cause == Departure::lost_peer) {
    return Error(Failure::peer_died,
                 concat(stuck, " gave up because rank ", departure.culprit, " is gone"),
                 departure.culprit);
  }
  if (departure.cause == Departure::closed) {
    return Error(Failure::other,
                 stuck + " shut down or destroyed the group in the middle of a collective", rank);
  }
  if (departure.cause == Departure::set_back) {
    Error error(Failure::other, stuck + " gave up, because an endpoint raised on another rank",
                rank);
    error.is_setback = true;
    return error;
  }
  const bool timed_out = departure.cause == Departure::timed_out;
  const char* what = timed_out                                   ? " timed out"
                     : departure.cause == Departure::interrupted ? " was interrupted"
                                                                 : " failed";
  return Error(timed_out ? Failure::timeout : Failure::other,
               concat(stuck, what,
                      " in a collective of this group, which is now out of step. "
                      "Make a new group, or shut down and init again"),
               rank);
}

std::optional<Error> Membership::hopeless(const Request& receive) {
  const Group& group = *receive.group;
  if (receive.peer != kAnySource) {
    if (!is_absent(group.context, receive.peer)) return std::nullopt;
    return absence(group, receive.peer, receive.describe());
  }
  // A rank that shut down in good order is no news while others may still send.
  int last_absent = -1;
  int absent = 0;
  for (const int rank : group.ranks) {
    if (!is_absent(group.context, rank)) continue;
    ++absent;
    last_absent = rank;
    if (is_death(states_[rank]) && groups_[group.context].reported_dead.insert(rank).second) {
      note_told(rank);
      return absence(group, rank, receive.describe());
    }
  }
  if (absent == 0 || absent < group.size() - 1) return std::nullopt;
  return absence(group, last_absent, receive.describe() + ", with nobody left to send");
}

}  // namespace mesh
