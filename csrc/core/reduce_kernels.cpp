// Compiled once per instruction set, with MESH_FIND_KERNEL naming the entry point.

#include "core/number_formats.h"
#include "core/reduce.h"

namespace mesh {
namespace {

struct Sum {
  template <class T>
  static T fold(T a, T b) {
    return static_cast<T>(a + b);
  }
};

struct Avg : Sum {};

struct Product {
  template <class T>
  static T fold(T a, T b) {
    return static_cast<T>(a * b);
  }
  // Otherwise these would be promoted to signed ints, which may overflow.
  static uint16_t fold(uint16_t a, uint16_t b) { return static_cast<uint16_t>(uint32_t{a} * b); }
  template <class T>
  static Pair<T> fold(Pair<T> a, Pair<T> b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
};

// A NaN wins, as in torch.minimum and torch.maximum.
struct Min {
  template <class T>
  static T fold(T a, T b) {
    return (b < a) | (b != b) ? b : a;
  }
};

struct Max {
  template <class T>
  static T fold(T a, T b) {
    return (b > a) | (b != b) ? b : a;
  }
};

struct And {
  template <class T>
  static T fold(T a, T b) {
    return a & b;
  }
};

struct Or {
  template <class T>
  static T fold(T a, T b) {
    return a | b;
  }
};

struct Xor {
  template <class T>
  static T fold(T a, T b) {
    return a ^ b;
  }
};

template <class Op, class T>
T fold(T a, T b) {
  return Op::fold(a, b);
}

template <class Op, class T>
Halves<T> fold(Halves<T> a, Halves<T> b) {
  return {Op::fold(a.evens, b.evens), Op::fold(a.odds, b.odds)};
}

template <class T, class Divisor>
T divide(T total, Divisor divisor) {
  return total / divisor;
}

template <class T>
Halves<T> divide(Halves<T> total, float divisor) {
  return {total.evens / divisor, total.odds / divisor};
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
        totals[i] = fold<Op>(totals[i], Lanes<Format>::load(source + i * kLanes));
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

// kParts is how many elements of Format make one of the dtype, as 2 for a complex sum.
template <class Format, class Op, size_t kParts = 1>
void reduce(const ReduceArgs& args) {
  const size_t count = args.count * kParts;
  size_t done = 0;
  if constexpr (sizeof(typename Lanes<Format>::Values) > sizeof(typename Format::Value)) {
    done = reduce_batches<Format, Op, 4>(args, 0, count);
  }
  reduce_batches<Single<Format>, Op, 1>(args, done, count);
}

template <class Format>
ReduceKernel floating(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum: return reduce<Format, Sum>;
    case Reduction::avg: return reduce<Format, Avg>;
    case Reduction::product: return reduce<Format, Product>;
    case Reduction::min: return reduce<Format, Min>;
    case Reduction::max: return reduce<Format, Max>;
    default: return nullptr;
  }
}

template <class Part>
ReduceKernel complex(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum: return reduce<Part, Sum, 2>;
    case Reduction::avg: return reduce<Part, Avg, 2>;
    case Reduction::product: return reduce<Complex<Part>, Product>;
    default: return nullptr;
  }
}

// Arithmetic is unsigned: it wraps, and gives the same bits for signed types.
template <class T, class Unsigned = T>
ReduceKernel integer(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum: return reduce<Plain<Unsigned>, Sum>;
    case Reduction::product: return reduce<Plain<Unsigned>, Product>;
    case Reduction::min: return reduce<Plain<T>, Min>;
    case Reduction::max: return reduce<Plain<T>, Max>;
    case Reduction::band: return reduce<Plain<uint8_t>, And, sizeof(T)>;
    case Reduction::bor: return reduce<Plain<uint8_t>, Or, sizeof(T)>;
    case Reduction::bxor: return reduce<Plain<uint8_t>, Xor, sizeof(T)>;
    default: return nullptr;
  }
}

ReduceKernel boolean(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum:
    case Reduction::max:
    case Reduction::bor: return reduce<Boolean, Or>;
    case Reduction::product:
    case Reduction::min:
    case Reduction::band: return reduce<Boolean, And>;
    case Reduction::bxor: return reduce<Boolean, Xor>;
    default: return nullptr;
  }
}

}  // namespace

ReduceKernel MESH_FIND_KERNEL(DType dtype, Reduction reduction) {
  switch (dtype) {
    case DType::boolean: return boolean(reduction);
    case DType::uint8: return integer<uint8_t>(reduction);
    case DType::uint16: return integer<uint16_t>(reduction);
    case DType::uint32: return integer<uint32_t>(reduction);
    case DType::uint64: return integer<uint64_t>(reduction);
    case DType::int8: return integer<int8_t, uint8_t>(reduction);
    case DType::int16: return integer<int16_t, uint16_t>(reduction);
    case DType::int32: return integer<int32_t, uint32_t>(reduction);
    case DType::int64: return integer<int64_t, uint64_t>(reduction);
    case DType::float16: return floating<Float16>(reduction);
    case DType::bfloat16: return floating<BFloat16>(reduction);
    case DType::float32: return floating<Plain<float>>(reduction);
    case DType::float64: return floating<Plain<double>>(reduction);
    case DType::complex32: return complex<Float16>(reduction);
    case DType::complex64: return complex<Plain<float>>(reduction);
    case DType::complex128: return complex<Plain<double>>(reduction);
    case DType::float8_e5m2: return floating<Float8E5M2>(reduction);
    case DType::float8_e4m3fn: return floating<Float8E4M3Fn>(reduction);
    case DType::float8_e5m2fnuz: return floating<Float8E5M2Fnuz>(reduction);
    case DType::float8_e4m3fnuz: return floating<Float8E4M3Fnuz>(reduction);
    default: return nullptr;
  }
}

}  // namespace mesh
