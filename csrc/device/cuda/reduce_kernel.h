#pragma once

#include "kernels/reduce.h"

namespace mesh {

// The one parameter of the kernel mesh_reduce.
struct ReduceLaunch {
  static constexpr int kMostSources = 64;
  static constexpr unsigned kThreads = 256;
  static constexpr size_t kPacketBytes = 16;  // What a thread loads at once.

  std::byte* target;  // May be one of the sources.
  const std::byte* sources[kMostSources];
  size_t count;
  int source_count;
  int divisor;
  DType dtype;
  Reduction reduction;
  bool aligned;  // Every pointer, to a packet.
};

}  // namespace mesh
