#pragma once

// Large broadcasts and reductions among the leaders, piece by piece along a tree.

#include "collective/network/network.h"

namespace mesh {

// One leader's place in a tree of hosts, as global ranks.
struct Tree {
  static Tree binomial(const HostMap& hosts, int root_host);
  static Tree chain(const HostMap& hosts, int root_host);

  std::optional<int> parent;
  std::vector<int> children;  // The one with the most descendants is first.
};

class TreeBroadcast {
 public:
  // Posts the receives of all pieces, straight into `data`.
  TreeBroadcast(Network& network, Block data, int root_host);

  // Waits until this host has the next piece, and starts to pass it on.
  void forward_piece();
  void finish() { transfers_.finish(); }

 private:
  const Tree tree_;
  const Block data_;
  const size_t piece_bytes_;
  Transfers transfers_;
  size_t forwarded_ = 0;
};

// Only the root's host has an output, which may be its input. A host may split its data over
// several calls, at multiples of a piece, whether or not the others do.
void tree_reduce(Network& network, const StepReducer& reducer, Block input, Block output,
                 int root_host);

}  // namespace mesh
