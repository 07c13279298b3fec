#include "collective/gpu/gpu_reducer.h"

#include <algorithm>
#include <map>

#include "base/caller.h"
#include "device/cuda/reduce_kernel.h"

namespace mesh {
namespace {

cu::Function load_kernel(Gpu& gpu, const std::string& file) try {
  cu::Module module;
  cu::Function kernel;
  gpu.call("load the reduce kernel", &cu::Driver::cuModuleLoad, &module, file.c_str());
  gpu.call("find the reduce kernel", &cu::Driver::cuModuleGetFunction, &kernel, module,
           "mesh_reduce");
  return kernel;
} catch (const Error& error) {
  Caller().warn(concat(
      error.what(),
      ". Reductions on the GPU use torch's slower operations. Is nvcc newer than the driver?"));
  return nullptr;
}

}  // namespace

// Loading may wait for the whole GPU, so it happens now, before any stream waits for a peer.
GpuReducer::GpuReducer(Gpu& gpu, const std::string& kernel_file, GpuReduce in_torch)
    : gpu_(gpu), in_torch_(std::move(in_torch)) {
  if (kernel_file.empty()) return;
  static std::mutex mutex;
  static std::map<int, cu::Function> loaded;
  const std::lock_guard lock(mutex);
  if (!loaded.contains(gpu.ordinal())) loaded[gpu.ordinal()] = load_kernel(gpu, kernel_file);
  kernel_ = loaded[gpu.ordinal()];
}

void GpuReducer::reduce(const Collective& call, std::span<const Block> sources,
                        Block target) const {
  if (target.empty()) return;
  if (!kernel_ || sources.size() > ReduceLaunch::kMostSources)
    return in_torch_(gpu_, call, sources, target);
  const int count = static_cast<int>(sources.size());
  const Signature& signature = call.signature;
  ReduceLaunch launch{target.data(),
                      {},
                      target.size() / size_of(signature.dtype),
                      count,
                      call.divisor_for(count),
                      signature.dtype,
                      signature.reduction,
                      false};
  cu::Pointer address_bits = address_of(target);
  for (int i = 0; i < count; ++i) {
    launch.sources[i] = sources[i].data();
    address_bits |= address_of(sources[i]);
  }
  launch.aligned = address_bits % ReduceLaunch::kPacketBytes == 0;
  constexpr uint64_t kMostBlocks = 1 << 16;
  const auto blocks = static_cast<unsigned>(std::min(
      kMostBlocks, divide_up(target.size(), ReduceLaunch::kThreads * ReduceLaunch::kPacketBytes)));
  void* parameters[] = {&launch};
  gpu_.call("launch the reduce kernel", &cu::Driver::cuLaunchKernel, kernel_, blocks, 1u, 1u,
            ReduceLaunch::kThreads, 1u, 1u, 0u, call.stream, parameters, nullptr);
}

}  // namespace mesh
