#pragma once

// The number formats, a vector register at a time. Only for reduce_kernels.cpp.

#ifdef __F16C__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/number_formats.h"

namespace mesh {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t kBytes = kVectorBytes>
using Vector [[gnu::vector_size(kBytes)]] = T;

template <class Loaded>
Loaded load_unaligned(const void* from) {
  Loaded loaded;
  __builtin_memcpy(&loaded, from, sizeof loaded);
  return loaded;
}

template <class Stored>
void store_unaligned(void* to, Stored stored) {
  __builtin_memcpy(to, &stored, sizeof stored);
}

// A format's elements, a register at a time. Without a specialisation, one at a time.
template <class Format>
struct Lanes {
  using Values = typename Format::Value;
  static Values load(const typename Format::Stored* from) { return Format::load(*from); }
  static void store(typename Format::Stored* to, Values values) { *to = Format::store(values); }
};

template <class T>
struct Lanes<Plain<T>> {
  using Values = Vector<T>;
  static Values load(const T* from) { return load_unaligned<Values>(from); }
  static void store(T* to, Values values) { store_unaligned(to, values); }
};

template <>
struct Lanes<Boolean> : Lanes<Plain<uint8_t>> {
  static Values load(const uint8_t* from) { return Values(load_unaligned<Values>(from) != 0) & 1; }
};

template <class T>
struct Halves {
  T first, second;
};

// Each 32-bit lane holds two elements. Taken as evens and odds, they need no shuffling.
template <>
struct Lanes<BFloat16> {
  using Values = Halves<Vector<float>>;
  using Bits = Vector<uint32_t>;

  static Values load(const uint16_t* from) {
    const auto both = load_unaligned<Bits>(from);
    return {Vector<float>(both << 16), Vector<float>(both & 0xffff0000)};
  }
  static void store(uint16_t* to, Values values) {
    store_unaligned(to, round(values.first) >> 16 | (round(values.second) & 0xffff0000));
  }
  static Bits round(Vector<float> values) {
    const auto bits = Bits(values);
    return values != values ? Bits{} + 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
  }
};

#ifdef __F16C__
template <>
struct Lanes<Float16> {
  using Values = Vector<float, 32>;
  static Values load(const uint16_t* from) {
    return _mm256_cvtph_ps(load_unaligned<Vector<long long, 16>>(from));
  }
  static void store(uint16_t* to, Values values) {
    store_unaligned<Vector<long long, 16>>(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};
#elif defined(__aarch64__)
// The compiler makes NEON of the vectors above. Only this conversion needs intrinsics.
template <>
struct Lanes<Float16> {
  using Values = Halves<Vector<float>>;
  static Values load(const uint16_t* from) {
    const auto all = load_unaligned<float16x8_t>(from);
    return {vcvt_f32_f16(vget_low_f16(all)), vcvt_high_f32_f16(all)};
  }
  static void store(uint16_t* to, Values values) {
    store_unaligned(to, vcvt_high_f16_f32(vcvt_f16_f32(values.first), values.second));
  }
};
#endif

}  // namespace
}  // namespace mesh
