#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "p2p/request.h"
#include "transport/connection.h"

namespace mesh {

// Which ranks are gone, and which have left which group. Used under the messenger's lock.
class Membership {
 public:
  explicit Membership(size_t world_size) : states_(world_size, PeerState::alive) {}

  // True while nobody is gone and nobody has left a group.
  bool complete() const { return gone_ == 0 && groups_.empty(); }
  PeerState state(int rank) const { return states_[rank]; }

  void note_gone(int rank, PeerState fate);
  // A call of `rank` has failed because `culprit` is gone.
  void note_blame(int rank, int culprit, bool died) {
    blames_.insert_or_assign(rank, Blame{culprit, died});
  }
  // A call of this rank's has raised because `culprit` is gone.
  void note_told(int culprit) { told_.insert(culprit); }
  bool was_told(int culprit) const { return told_.contains(culprit); }
  // The group has been put back in step.
  void forget_abandonment(uint64_t context);
  void note_departure(uint64_t context, int rank, Departure departure);
  // `memory`, which other members may be reading, is kept until all have left.
  void note_own_departure(const Group& group, std::shared_ptr<void> memory);
  // Forgets the groups that all members have left, and returns their contexts.
  std::vector<uint64_t> take_dissolved();

  // Why `rank` will never again act in the group, as an error for the caller of `call`.
  std::optional<Error> absence(const Group& group, int rank, const std::string& call) const;
  bool is_absent(uint64_t context, int rank) const;
  // Why no collective of the group can finish, if a member has given up on one.
  std::optional<Error> abandonment(const Group& group, const std::string& call) const;
  // Why a receive that has no message should stop waiting. Reports each death once to any-source.
  std::optional<Error> hopeless(const Request& receive);

 private:
  struct GroupState {
    std::set<int> destroyed;
    std::optional<std::pair<int, Departure>> first_to_give_up;
    std::set<int> reported_dead;
    std::vector<int> members;  // Known once this rank has left.
    std::shared_ptr<void> memory;
  };

  std::vector<PeerState> states_;
  size_t gone_ = 0;
  struct Blame {
    int culprit;
    bool died;
  };
  std::map<int, Blame> blames_;
  std::set<int> told_;
  std::unordered_map<uint64_t, GroupState> groups_;
  std::set<uint64_t> changed_;  // Groups that may have dissolved.
};

}  // namespace mesh
