// Reduces the peers' buffers in one pass, first to last. It never waits for a peer: processes that
// share a GPU take turns, so a kernel that spun could starve the one it waits for.

#include "device/cuda/reduce_kernel.h"
#include "kernels/operators.h"

namespace mesh {
namespace {

template <class Format>
struct OnGpu : Format {};

#ifdef __CUDA_ARCH__
template <>
struct OnGpu<Float16> : Float16 {
  __device__ static float load(uint16_t stored) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
  }
  __device__ static uint16_t store(float value) {
    uint16_t stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
  }
};
#endif

template <class Stored, size_t kCount, size_t kAlignment>
struct alignas(kAlignment) Packet {
  Stored parts[kCount];
};

// This thread's share of the packets [first, last).
template <class Format, class Op, size_t kCount, size_t kAlignment>
__device__ void reduce_packets(const ReduceLaunch& launch, size_t first, size_t last) {
  using Loaded = Packet<typename Format::Stored, kCount, kAlignment>;
  const size_t threads = size_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (size_t at = first + size_t{blockIdx.x} * blockDim.x + threadIdx.x; at < last;
       at += threads) {
    typename Format::Value totals[kCount];
    Loaded packet = reinterpret_cast<const Loaded*>(launch.sources[0])[at];
    for (size_t i = 0; i < kCount; ++i) totals[i] = Format::load(packet.parts[i]);
#pragma unroll 1
    for (int source = 1; source < launch.source_count; ++source) {
      packet = reinterpret_cast<const Loaded*>(launch.sources[source])[at];
      for (size_t i = 0; i < kCount; ++i)
        totals[i] = Op::apply(totals[i], Format::load(packet.parts[i]));
    }
    for (size_t i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<Op, Avg>)
        totals[i] /= static_cast<typename Format::Value>(launch.divisor);
      packet.parts[i] = Format::store(totals[i]);
    }
    reinterpret_cast<Loaded*>(launch.target)[at] = packet;
  }
}

struct RunReduction {
  template <class Format, class Op, size_t kParts = 1>
  MESH_ANYWHERE void use() const {
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
    using Stored = typename Format::Stored;
    constexpr size_t kBytes = ReduceLaunch::kPacketBytes;
    // Unrolled sixteen times, the conversions of 8-bit floats would take minutes to compile.
    constexpr bool kIsSlow = sizeof(Stored) == 1 && sizeof(typename Format::Value) > 1;
    constexpr size_t kCount = kIsSlow ? 1 : kBytes / sizeof(Stored);
    const size_t count = launch.count * kParts;
    const size_t packets = launch.aligned ? count / kCount : 0;
    reduce_packets<OnGpu<Format>, Op, kCount, kCount * sizeof(Stored)>(launch, 0, packets);
    reduce_packets<OnGpu<Format>, Op, 1, alignof(Stored)>(launch, packets * kCount, count);
#endif
  }
  MESH_ANYWHERE void none() const {}

  const ReduceLaunch& launch;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(ReduceLaunch::kThreads)
    mesh_reduce(const __grid_constant__ ReduceLaunch launch) {
  choose_operator(launch.dtype, launch.reduction, RunReduction{launch});
}

}  // namespace mesh
