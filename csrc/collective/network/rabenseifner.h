#pragma once

#include "collective/network/network.h"

namespace mesh {

// A large all-reduce among the leaders, in place: a reduce-scatter, and then an all-gather. Each
// element's result is computed on one host, so all get the same bits.
void rabenseifner_all_reduce(Network& network, const StepReducer& reducer, Block data);

}  // namespace mesh
