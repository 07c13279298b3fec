#include "kernels/reduce.h"

#include "base/error.h"

namespace mesh {

// reduce_kernels.cpp, compiled once for each instruction set.
ReduceKernel find_kernel_portable(DType, Reduction);
ReduceKernel find_kernel_avx2(DType, Reduction);
ReduceKernel find_kernel_avx512(DType, Reduction);

const char* name_of(Reduction reduction) {
  constexpr const char* kNames[] = {"sum", "avg", "product", "min", "max", "band", "bor", "bxor"};
  return reduction < Reduction::none ? kNames[static_cast<size_t>(reduction)] : "none";
}

const char* name_of(Simd simd) {
#ifdef __aarch64__
  if (simd == Simd::portable) return "neon";  // Every such processor has it.
#endif
  constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<size_t>(simd)];
}

Simd best_simd() {
#ifdef __x86_64__
  static const Simd best = [] {
    if (!__builtin_cpu_supports("avx2")) return Simd::portable;
    const bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
    return wide ? Simd::avx512 : Simd::avx2;
  }();
  return best;
#else
  return Simd::portable;
#endif
}

ReduceKernel find_kernel(DType dtype, Reduction reduction, [[maybe_unused]] Simd simd) {
#ifdef __x86_64__
  if (simd == Simd::avx512) return find_kernel_avx512(dtype, reduction);
  if (simd == Simd::avx2) return find_kernel_avx2(dtype, reduction);
#endif
  return find_kernel_portable(dtype, reduction);
}

ReduceKernel require_kernel(DType dtype, Reduction reduction) {
  if (const ReduceKernel kernel = find_kernel(dtype, reduction)) return kernel;
  const bool can_sum = reduction == Reduction::avg && find_kernel(dtype, Reduction::sum);
  fail(Failure::bad_type, "the reduction '", name_of(reduction), "' has no meaning for ",
       name_of(dtype), can_sum ? "; convert to a floating dtype, or sum and divide" : "");
}

}  // namespace mesh
