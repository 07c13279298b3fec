#pragma once

#include "base/bytes.h"

namespace mesh {

// Copies between blocks of one size. One core cannot saturate memory, so a second thread takes
// chunks of a large copy, if it gets a core in time.
void copy_in_parallel(Block to, Block from);

}  // namespace mesh
