#pragma once

#include <string>

#include "collective/collective.h"
#include "device/cuda/device.h"

namespace mesh {

// Enqueues the reduction of `call` over the sources, in their order. The target may be one of them.
using GpuReduce = std::function<void(const Gpu& gpu, const Collective& call,
                                     std::span<const Block> sources, Block target)>;

// Reduces on the GPU: with the fused kernel if one was built and loads, and else through torch.
class GpuReducer {
 public:
  GpuReducer(Gpu& gpu, const std::string& kernel_file, GpuReduce in_torch);

  void reduce(const Collective& call, std::span<const Block> sources, Block target) const;
  bool is_fused() const { return kernel_ != nullptr; }

 private:
  Gpu& gpu_;
  const GpuReduce in_torch_;
  cu::Function kernel_ = nullptr;
};

}  // namespace mesh
