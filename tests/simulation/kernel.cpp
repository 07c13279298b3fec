#include <type_traits>

#include "simulation.h"

namespace {

struct Index {
  unsigned x;
};
thread_local Index gridDim, blockDim, blockIdx, threadIdx;

}  // namespace

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#include "device/cuda/reduce_kernel.cu"

void sim::run_kernel(const ReduceLaunch& launch, unsigned blocks, unsigned threads) {
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) mesh::mesh_reduce(launch);
  }
}
