#pragma once

#include <vector>

#include "base/bytes.h"

namespace mesh {

struct CopyPiece {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
};

// One core cannot saturate memory, so up to `threads` - 1 further threads take chunks of a large
// copy, if they get a core in time.
void copy_in_parallel(std::vector<CopyPiece> pieces, int threads);
// Copies between blocks of one size, with two threads.
void copy_in_parallel(Block to, Block from);

}  // namespace mesh
