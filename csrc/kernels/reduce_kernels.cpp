// Compiled once per instruction set, with MESH_FIND_KERNEL naming the entry point.

#include "kernels/lanes.h"
#include "kernels/operators.h"

namespace mesh {
namespace {

template <class Op, class T>
T reduce(T a, T b) {
  return Op::apply(a, b);
}

template <class Op, class T>
Halves<T> reduce(Halves<T> a, Halves<T> b) {
  return {Op::apply(a.first, b.first), Op::apply(a.second, b.second)};
}

template <class T, class Divisor>
T divide(T total, Divisor divisor) {
  return total / divisor;
}

template <class T>
Halves<T> divide(Halves<T> total, float divisor) {
  return {total.first / divisor, total.second / divisor};
}

// One element at a time, for what is left over.
template <class Format>
struct Single : Format {};

// Reduces whole batches of kRegisters registers from `first` on, and returns where it stopped.
// A batch reads all sources before it writes, so targets may be sources.
template <class Format, class Op, size_t kRegisters>
size_t reduce_batches(const ReduceArgs args, size_t first, size_t count) {
  using Stored = typename Format::Stored;
  using Values = typename Lanes<Format>::Values;
  constexpr size_t kLanes = sizeof(Values) / sizeof(typename Format::Value);
  for (; first + kRegisters * kLanes <= count; first += kRegisters * kLanes) {
    Values totals[kRegisters];
    const Stored* source = reinterpret_cast<const Stored*>(args.sources[0]) + first;
#pragma GCC unroll 4
    for (size_t i = 0; i < kRegisters; ++i) totals[i] = Lanes<Format>::load(source + i * kLanes);
    for (int s = 1; s < args.source_count; ++s) {
      source = reinterpret_cast<const Stored*>(args.sources[s]) + first;
#pragma GCC unroll 4
      for (size_t i = 0; i < kRegisters; ++i)
        totals[i] = reduce<Op>(totals[i], Lanes<Format>::load(source + i * kLanes));
    }
    if constexpr (__is_same(Op, Avg)) {
#pragma GCC unroll 4
      for (Values& total : totals)
        total = divide(total, static_cast<typename Format::Value>(args.divisor));
    }
    for (int t = 0; t < args.target_count; ++t) {
      Stored* target = reinterpret_cast<Stored*>(args.targets[t]) + first;
#pragma GCC unroll 4
      for (size_t i = 0; i < kRegisters; ++i) Lanes<Format>::store(target + i * kLanes, totals[i]);
    }
  }
  return first;
}

template <class Format, class Op, size_t kParts>
void reduce(const ReduceArgs& args) {
  const size_t count = args.count * kParts;
  size_t done = 0;
  if constexpr (sizeof(typename Lanes<Format>::Values) > sizeof(typename Format::Value)) {
    done = reduce_batches<Format, Op, 4>(args, 0, count);
  }
  reduce_batches<Single<Format>, Op, 1>(args, done, count);
}

struct PickKernel {
  template <class Format, class Op, size_t kParts = 1>
  ReduceKernel use() const {
    return reduce<Format, Op, kParts>;
  }
  ReduceKernel none() const { return nullptr; }
};

}  // namespace

ReduceKernel MESH_FIND_KERNEL(DType dtype, Reduction reduction) {
  return choose_operator(dtype, reduction, PickKernel());
}

}  // namespace mesh
