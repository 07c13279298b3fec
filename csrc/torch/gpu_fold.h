#pragma once

#include "cuda/folder.h"

namespace mesh {

// A GpuFold made of torch's operations, with the fused kernel's results. The call's stream must be
// the current one.
void fold_in_torch(const Gpu& gpu, const Collective& call, std::span<const Block> sources,
                   Block target);

}  // namespace mesh
