#pragma once

#include <deque>
#include <map>
#include <set>

#include "base/function_ref.h"
#include "p2p/protocol.h"

namespace mesh {

// Knows which cancel scopes have been cancelled, and by whom. It is used under the engine's lock.
//
// A rank cancels a scope when it leaves that work unfinished. It ends its own operations of the
// scope, drops the scope's messages, and then tells the other participants. Their operations in the
// scope fail if they need that rank, so each of them cancels the scope in turn.
//
// The news travels on the same connection as messages. So whatever a rank sends in a later scope
// comes after it, and is never taken by a receive of the cancelled one.
//
// A scope winds down until all its participants have left it. Later collectives wait for that,
// since only then is it known which groups were abandoned half-way and have to be renewed.
class Cancellation {
 public:
  explicit Cancellation(Protocol& protocol) : protocol_(protocol) {
    protocol.inbox.refusal = [this](const Request& receive) { return refusal(receive); };
  }

  // This is false until a scope has been cancelled somewhere. It needs no lock.
  bool is_in_use() const { return in_use_.load(std::memory_order_acquire); }
  bool is_cancelled(uint64_t scope) const { return scopes_.contains(scope); }
  bool is_cancelled_here(uint64_t scope) const;

  // Starts to cancel a scope on this rank. Returns false if that has been done before.
  bool begin(uint64_t scope, const std::vector<int>& participants);
  // Tells a participant that this rank has left the scope. None of its operations may be running.
  void announce(uint64_t scope, const std::string& reason, Peer& peer);
  // Says that a rank, which may be this one, has left the scope.
  void note_left(uint64_t scope, int rank);
  // Whether this rank has left the scope, and has said so.
  bool has_left(uint64_t scope) const;
  // Handles a peer's `scope_left` or `name_count`.
  void on_frame(int source, const Frame& frame);

  // Returns the error for an operation of this scope that needs these ranks, if it cannot finish.
  std::optional<Error> failure(uint64_t scope, std::span<const int> ranks,
                               FunctionRef<std::string> call) const;
  // Returns the error for a receive that must not be posted.
  std::optional<Error> refusal(const Request& receive) const;
  // Returns the ranks that are still inside a scope, other than `own`, which this rank cancelled
  // before the given time. Earlier work comes first on every rank, so it must not wait for them.
  std::set<int> winding_down(uint64_t own, Instant before = kNever) const;
  void on_gone(int rank);

  // A collective of this group was abandoned in this scope, so the scope can use it no more.
  void note_abandoned(uint64_t scope, uint64_t context);
  bool has_abandoned(uint64_t scope, uint64_t context) const;
  // Returns how many scopes have done that.
  uint64_t count_abandonments(uint64_t context) const {
    const auto found = abandonments_.find(context);
    return found == abandonments_.end() ? 0 : found->second;
  }

  // Ranks tell their groups apart by counting how often each name has been used. This returns the
  // count so far. A rank that left a scope early catches up with the counts of the others.
  uint32_t count_name(uint64_t name, bool advance, uint64_t scope);

 private:
  struct Leaver {
    std::string reason;
    uint64_t order;  // Its messages from this Arrival::order on belong to later scopes.
  };
  struct Scope {
    bool is_cancelled_here = false;
    Instant cancelled_at{};
    std::map<int, Leaver> leavers;
    std::set<uint64_t> abandoned_groups;
    std::map<uint64_t, uint32_t> name_counts;  // These apply once it is cancelled here.
  };
  struct NameUse {
    uint64_t scope, name;
    uint32_t count;
  };

  Scope& record_of(uint64_t scope);
  void catch_up(Scope& record);
  void fail_requests_that_need(uint64_t scope, int rank);

  Protocol& protocol_;
  std::atomic<bool> in_use_{false};
  std::unordered_map<uint64_t, Scope> scopes_;
  std::deque<uint64_t> oldest_first_;
  std::map<uint64_t, std::set<int>> still_inside_;  // This has the scopes that are winding down.
  std::unordered_map<uint64_t, uint64_t> abandonments_;
  std::unordered_map<uint64_t, uint32_t> name_counts_;
  std::deque<NameUse> recent_names_;
};

}  // namespace mesh
