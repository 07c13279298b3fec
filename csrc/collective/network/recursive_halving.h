#pragma once

#include "collective/network/network.h"
#include "collective/network/segments.h"

namespace mesh {

// A reduce-scatter among the leaders, for any number of them.
//
// A host is responsible for the blocks of the next n hosts, starting with itself, and at first n is
// all of them. In each step it hands the far half to the host at which that half begins, and gets
// as many of its near half from the host as far behind. So each sends every block but its own once,
// in ceil(log2(hosts)) steps.
class RecursiveHalving {
 public:
  RecursiveHalving(Network& network, const StepReducer& reducer)
      : hosts_(network.hosts), reducer_(reducer), transfers_(network.call, kLeaderTag) {}

  // Starts the first step. `totals` has room for the near half's partial results, and this host's
  // block of it gets the result. Adjacent inputs must be their own totals. `incoming` must hold the
  // blocks of hosts / 2 hosts.
  void begin(const Segments& inputs, const Segments& totals, Block incoming);
  // Finishes a step, and starts the next. Returns false if there is none.
  bool advance();

 private:
  void start_step();
  int kept() const { return (held_ + 1) / 2; }
  std::byte* latest(int distance) const;

  const HostMap& hosts_;
  const StepReducer& reducer_;
  Transfers transfers_;
  const Segments *inputs_ = nullptr, *totals_ = nullptr;
  Block incoming_;
  int held_ = 0;     // It is responsible for so many blocks,
  int reduced_ = 0;  // and so many of them have moved from the inputs to the totals.
};

// Reduces the members' large inputs into each one's output. Every host must have one member.
void halving_reduce_scatter(Network& network, const Collective& call);

}  // namespace mesh
