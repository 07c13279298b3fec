#pragma once

#include "diagnostics/relay.h"
#include "diagnostics/sample.h"
#include "transport/peer_table.h"

namespace mesh {

// Collects a sample of every rank of the job, in bounded time.
//
// One rank of each host answers for all ranks there, from their shared status. The questions pass
// down a binary tree of the hosts, whose root is this one, so a survey adds at most three
// connections to a host. A silent rank is replaced by the next of its host, and a silent host is
// passed over.
//
// This only keeps the books. Its owner sends the questions, and brings the answers.
class Survey {
 public:
  static constexpr Duration kTimeLimit = 3s;

  Survey(const PeerTable& peers, Instant now);
  // Returns a survey of the ranks that this one found idle, on the routes that have worked.
  Survey repeated_for_idle_ranks(Instant now) const;

  // Returns the routes on which to ask now. One that has only this rank stands for this host.
  std::vector<Route> take_due_questions(Instant now);
  void add_answer(const Route& route, Samples answer);
  bool is_over(Instant now) const;

  Instant started() const { return started_; }
  const Samples& samples() const { return samples_; }
  // The route on which the rank's host has answered. It is empty if that has not.
  const Route& route_to_host_of(int rank) const { return hosts_[place_of_[rank]].route; }

 private:
  struct Host {
    std::vector<int> ranks;
    Route route{};
    size_t questions = 0;
    Instant first_asked_at = kNever;
    Instant due_at{};
  };

  // The host's living ranks that have no sample yet.
  std::vector<int> missing_ranks(const Host& host) const;
  const Host* find_relay(size_t place, Instant now) const;

  const PeerTable& peers_;
  Instant started_;
  std::vector<Host> hosts_;  // They form a binary heap.
  std::vector<size_t> place_of_;
  Samples samples_;
};

}  // namespace mesh
