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
    return static_cast<T>(1u * a * b);  // 1u keeps uint16 from being promoted to a signed int.
  }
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

template <class Format>
constexpr size_t kBatch = 256 / sizeof(typename Format::Value);

// Reads all sources before it writes, so targets may be sources. A whole batch stays in registers.
template <class Format, class Op>
[[gnu::always_inline]] inline void reduce_batch(const ReduceArgs& args, size_t first,
                                                size_t count) {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  Value total[kBatch<Format>];
  load_many<Format>(total, reinterpret_cast<const Stored*>(args.sources[0]) + first, count);
  for (int s = 1; s < args.source_count; ++s) {
    const Stored* source = reinterpret_cast<const Stored*>(args.sources[s]) + first;
    if constexpr (__is_same(Format, Float16)) {
      Value next[kBatch<Format>];
      load_many<Format>(next, source, count);
      for (size_t i = 0; i < count; ++i) total[i] = Op::fold(total[i], next[i]);
    } else {
      for (size_t i = 0; i < count; ++i) total[i] = Op::fold(total[i], Format::load(source[i]));
    }
  }
  if constexpr (__is_same(Op, Avg)) {
    const auto divisor = static_cast<Value>(args.divisor);
    for (size_t i = 0; i < count; ++i) total[i] /= divisor;
  }
  for (int t = 0; t < args.target_count; ++t) {
    store_many<Format>(reinterpret_cast<Stored*>(args.targets[t]) + first, total, count);
  }
}

// kParts is 2 where a complex number can be treated as two real ones.
template <class Format, class Op, size_t kParts = 1>
void reduce(const ReduceArgs& shared_args) {
  const ReduceArgs args = shared_args;  // A local copy cannot alias the stores.
  const size_t count = args.count * kParts;
  size_t first = 0;
  for (; first + kBatch<Format> <= count; first += kBatch<Format>) {
    reduce_batch<Format, Op>(args, first, kBatch<Format>);
  }
  for (; first < count; ++first) reduce_batch<Format, Op>(args, first, 1);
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
