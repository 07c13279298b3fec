#pragma once

// What each reduction means for each dtype. The kernels for the CPU and for the GPU share this.

#include "kernels/number_formats.h"
#include "kernels/reduce.h"

namespace mesh {
namespace {

struct Sum {
  template <class T>
  MESH_ANYWHERE static T apply(T a, T b) {
    return static_cast<T>(a + b);
  }
};

struct Avg : Sum {};

struct Product {
  template <class T>
  MESH_ANYWHERE static T apply(T a, T b) {
    return static_cast<T>(a * b);
  }
  // Otherwise these would be promoted to signed ints, which may overflow.
  MESH_ANYWHERE static uint16_t apply(uint16_t a, uint16_t b) {
    return static_cast<uint16_t>(uint32_t{a} * b);
  }
  template <class T>
  MESH_ANYWHERE static Pair<T> apply(Pair<T> a, Pair<T> b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
};

// A NaN wins, as in torch.minimum and torch.maximum.
struct Min {
  template <class T>
  MESH_ANYWHERE static T apply(T a, T b) {
    return ((b < a) | (b != b)) ? b : a;
  }
};

struct Max {
  template <class T>
  MESH_ANYWHERE static T apply(T a, T b) {
    return ((b > a) | (b != b)) ? b : a;
  }
};

struct And {
  template <class T>
  MESH_ANYWHERE static T apply(T a, T b) {
    return a & b;
  }
};

struct Or {
  template <class T>
  MESH_ANYWHERE static T apply(T a, T b) {
    return a | b;
  }
};

struct Xor {
  template <class T>
  MESH_ANYWHERE static T apply(T a, T b) {
    return a ^ b;
  }
};

template <class Format, class Choice>
MESH_ANYWHERE auto floating(Reduction reduction, Choice choice) {
  switch (reduction) {
    case Reduction::sum: return choice.template use<Format, Sum>();
    case Reduction::avg: return choice.template use<Format, Avg>();
    case Reduction::product: return choice.template use<Format, Product>();
    case Reduction::min: return choice.template use<Format, Min>();
    case Reduction::max: return choice.template use<Format, Max>();
    default: return choice.none();
  }
}

template <class Part, class Choice>
MESH_ANYWHERE auto complex(Reduction reduction, Choice choice) {
  switch (reduction) {
    case Reduction::sum: return choice.template use<Part, Sum, 2>();
    case Reduction::avg: return choice.template use<Part, Avg, 2>();
    case Reduction::product: return choice.template use<Complex<Part>, Product>();
    default: return choice.none();
  }
}

// Arithmetic is unsigned: it wraps, and gives the same bits for signed types.
template <class T, class Unsigned = T, class Choice>
MESH_ANYWHERE auto integer(Reduction reduction, Choice choice) {
  switch (reduction) {
    case Reduction::sum: return choice.template use<Plain<Unsigned>, Sum>();
    case Reduction::product: return choice.template use<Plain<Unsigned>, Product>();
    case Reduction::min: return choice.template use<Plain<T>, Min>();
    case Reduction::max: return choice.template use<Plain<T>, Max>();
    case Reduction::band: return choice.template use<Plain<uint8_t>, And, sizeof(T)>();
    case Reduction::bor: return choice.template use<Plain<uint8_t>, Or, sizeof(T)>();
    case Reduction::bxor: return choice.template use<Plain<uint8_t>, Xor, sizeof(T)>();
    default: return choice.none();
  }
}

template <class Choice>
MESH_ANYWHERE auto boolean(Reduction reduction, Choice choice) {
  switch (reduction) {
    case Reduction::sum:
    case Reduction::max:
    case Reduction::bor: return choice.template use<Boolean, Or>();
    case Reduction::product:
    case Reduction::min:
    case Reduction::band: return choice.template use<Boolean, And>();
    case Reduction::bxor: return choice.template use<Boolean, Xor>();
    default: return choice.none();
  }
}

// Returns `choice.use<Format, Op, kParts>()`, or `choice.none()` where the reduction has no
// meaning. kParts is how many elements of Format make one of the dtype, as 2 for a complex sum.
template <class Choice>
MESH_ANYWHERE auto choose_operator(DType dtype, Reduction reduction, Choice choice) {
  switch (dtype) {
    case DType::boolean: return boolean(reduction, choice);
    case DType::uint8: return integer<uint8_t>(reduction, choice);
    case DType::uint16: return integer<uint16_t>(reduction, choice);
    case DType::uint32: return integer<uint32_t>(reduction, choice);
    case DType::uint64: return integer<uint64_t>(reduction, choice);
    case DType::int8: return integer<int8_t, uint8_t>(reduction, choice);
    case DType::int16: return integer<int16_t, uint16_t>(reduction, choice);
    case DType::int32: return integer<int32_t, uint32_t>(reduction, choice);
    case DType::int64: return integer<int64_t, uint64_t>(reduction, choice);
    case DType::float16: return floating<Float16>(reduction, choice);
    case DType::bfloat16: return floating<BFloat16>(reduction, choice);
    case DType::float32: return floating<Plain<float>>(reduction, choice);
    case DType::float64: return floating<Plain<double>>(reduction, choice);
    case DType::bcomplex32: return complex<BFloat16>(reduction, choice);
    case DType::complex32: return complex<Float16>(reduction, choice);
    case DType::complex64: return complex<Plain<float>>(reduction, choice);
    case DType::complex128: return complex<Plain<double>>(reduction, choice);
    case DType::float8_e5m2: return floating<Float8E5M2>(reduction, choice);
    case DType::float8_e4m3fn: return floating<Float8E4M3Fn>(reduction, choice);
    case DType::float8_e5m2fnuz: return floating<Float8E5M2Fnuz>(reduction, choice);
    case DType::float8_e4m3fnuz: return floating<Float8E4M3Fnuz>(reduction, choice);
    default: return choice.none();
  }
}

}  // namespace
}  // namespace mesh
