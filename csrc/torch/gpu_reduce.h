#pragma once

#include "collective/gpu/gpu_reducer.h"

namespace mesh {

// A GpuReduce made of torch's operations, with the fused kernel's results. The call's stream must
// be the current one.
void reduce_in_torch(const Gpu& gpu, const Collective& call, std::span<const Block> sources,
                     Block target);

}  // namespace mesh
