#pragma once

#include "core/memory.h"

namespace mesh {

// Copies between blocks of one size. One core cannot saturate memory, so a second thread takes
// chunks of a large copy, if it gets a core in time.
void copy_with_helper(Block to, Block from);

}  // namespace mesh
