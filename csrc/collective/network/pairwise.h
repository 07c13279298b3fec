#pragma once

#include "collective/network/network.h"

namespace mesh {

// Moves the large blocks of gather, scatter and all_to_all, each as one message from its sender to
// its receiver. Leaders would only add copies. Blocks of at most `moved` bytes are left out.
void pairwise_exchange(Network& network, const Collective& call, size_t moved);

}  // namespace mesh
