#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace mesh {

enum class Reduction : uint8_t { sum, avg, product, min, max, band, bor, bxor, none };

const char* name_of(Reduction reduction);

struct ReduceArgs {
  std::byte* const* targets;  // Each gets the result. A target may be one of the sources.
  int target_count;
  const std::byte* const* sources;  // Reduced first to last.
  int source_count;
  size_t count;
  int divisor;  // What avg divides the sum by.
};

// Types narrower than float32 accumulate in float32 and are rounded once.
using ReduceKernel = void (*)(const ReduceArgs&);

enum class Simd : uint8_t { portable, avx2, avx512 };

const char* name_of(Simd simd);
Simd best_simd();

// Null where the reduction has no meaning for the dtype.
ReduceKernel find_kernel(DType dtype, Reduction reduction, Simd simd = best_simd());

// As find_kernel, but throws where there is none.
ReduceKernel require_kernel(DType dtype, Reduction reduction);

}  // namespace mesh
