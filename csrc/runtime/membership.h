#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "diagnostics/status.h"
#include "p2p/protocol.h"
#include "transport/peer_table.h"

namespace mesh {

// Why a member has left a group, or one of its collectives. It is the payload of a frame.
struct Departure {
  enum Cause : int32_t {
    destroyed,         // It has left the group for good.
    branch_destroyed,  // So have all members on its side of the group's tree.
    // The other causes are about collectives.
    closed,  // It has shut down, or destroyed the group, in the middle of one.
    timed_out,
    interrupted,
    lost_peer,
    failed,
    voided,     // What it has enqueued on its GPU may read the garbage of another group.
    cancelled,  // Only this cause lets the group go on, in its next generation.
  };

  Cause cause;
  int32_t culprit = -1;  // For lost_peer, this is the global rank that is gone.
  uint32_t generation = 0;
  // The rest is for `cancelled`.
  uint32_t includes_receiver = false;  // The scope includes the rank that reads this.
  uint64_t scope = 0;
  uint64_t position = 0;  // This many collectives of the generation had finished.
};

Departure departure_for(const Error& error);

// Knows which ranks are gone and which have left which group, and ends the requests that need them.
// It is used under the engine's lock.
//
// A rank that destroys a group does not dial all its members. It tells those of its own host, its
// neighbours in a binomial tree of the members, and whoever is connected now or later. That is
// enough, because a rank connects to those that it waits for. The tree also finds out when all have
// left, so that the group can be forgotten: a member reports to a neighbour once it has left, and
// has had the reports of all its other neighbours.
class Membership {
 public:
  struct Abandonment {
    int rank;
    Departure departure;
    Instant heard;
  };

  Membership(Protocol& protocol, PeerTable& peers)
      : protocol_(protocol), peers_(peers), states_(peers.world().size(), PeerState::alive) {}

  // This is false while nobody is gone and nobody has destroyed a group.
  bool has_absences() const { return gone_ != 0 || destroyed_ != 0; }
  PeerState state(int rank) const { return states_[rank]; }
  bool is_absent(uint64_t context, int rank) const;
  // Says why `rank` will never again act in the group, as an error for the caller of `call`.
  Error absence(const Group& group, int rank, const std::string& call) const;

  // Takes what the rank had finished sending, and fails the requests that need more of it.
  void on_gone(int rank, PeerState state);
  // Fails a receive that has no message, if none can come. A receive from any source is told of
  // each death once.
  void fail_if_unmatchable(Request& receive);

  void on_departure(uint64_t context, int rank, Departure departure);
  // Returns the ranks that must be connected before this one leaves the group.
  std::vector<int> first_to_tell(const Group& group) const;
  // `memory` is kept until the members of this host, which may be reading it, have left too.
  void on_own_departure(const Group& group, std::shared_ptr<void> memory);
  // Whether some member of a group that this rank has left is yet to be told. It needs no lock.
  bool has_untold_members() const { return has_untold_members_.load(); }
  void tell_connected_members();
  // Returns what ends the group's collective at this position of a generation, if anything does.
  // A cancellation comes before other causes, since it renews the group whatever else has happened.
  const Abandonment* abandonment(const Group& group, uint32_t generation,
                                 uint64_t position = UINT64_MAX) const;
  Error describe(const Group& group, const Abandonment& abandonment, const std::string& call) const;
  void forget_generation(const Group& group);

  // Between hosts a member waits only for its partners. One that has waited long tells them which
  // ranks it lacks, so that a timeout can name the ranks that are really late.
  void on_late_ranks(int source, const Frame& frame);
  // Replaces each awaited rank by those that it has said it lacks, at this position.
  std::vector<int> trace_late_ranks(const Group& group, uint64_t position,
                                    std::span<const int> awaited) const;

  // A failure notice says that a call of `rank` has raised because `culprit` is gone. It lets a
  // death be named along a chain of ranks that wait for each other.
  void on_failure_notice(int rank, int culprit, bool died);
  bool has_failure_notices() const { return !failure_notices_.empty(); }
  // Returns the death that ends a wait which began at `started`, if one was passed on since.
  std::optional<Error> passed_on_death(const Awaiting& awaiting, Instant started) const;
  // A call of this rank's has raised because `culprit` is gone. Returns true the first time.
  bool note_reported(int culprit) {
    reported_.insert(culprit);
    return passed_on_.insert(culprit).second;
  }

 private:
  struct Generation {
    std::optional<Abandonment> cancelled;  // This has the lowest position.
    std::optional<Abandonment> failed;     // This is the first with another cause.
  };
  struct LateRanks {
    uint16_t generation;
    uint64_t position;
    std::vector<int> ranks;
  };
  struct GroupState {
    std::set<int> destroyed;
    std::map<uint32_t, Generation> abandoned;
    std::optional<Abandonment> closed;
    std::set<int> reported_dead;
    std::map<int, LateRanks> late_ranks;  // These are the latest of each sender.
    std::set<int> destroyed_branches;     // These neighbours in the tree have reported.
    // The rest is set when this rank leaves.
    std::vector<int> members, untold;
    std::vector<int> neighbours, unreported_neighbours;
    std::shared_ptr<void> memory;
  };
  struct FailureNotice {
    int culprit;
    bool died;
    Instant heard;
  };

  std::optional<Error> why_unmatchable(const Request& receive);
  void fail_sends_to(int rank);
  void fail_unmatchable_receives();
  void discard_messages_of(uint64_t context);
  void forget_if_dissolved(uint64_t context);
  void forget(uint64_t context);
  std::vector<int> tree_neighbours(const Group& group) const;
  bool tell(int rank, uint64_t context, Departure::Cause cause);
  void tell_connected(uint64_t context, GroupState& state);

  Protocol& protocol_;
  PeerTable& peers_;
  std::vector<PeerState> states_;
  size_t gone_ = 0, destroyed_ = 0;
  std::unordered_map<uint64_t, GroupState> groups_;
  // Departures from the latest forgotten groups may still be on their way, and are ignored.
  std::set<uint64_t> forgotten_;
  std::deque<uint64_t> forgotten_in_order_;
  std::atomic<bool> has_untold_members_{false};
  std::map<int, std::vector<FailureNotice>> failure_notices_;  // These are by their sender.
  std::set<int> reported_, passed_on_;
};

}  // namespace mesh
