#pragma once

// How each dtype is stored and what it is computed in. Only for reduce_kernels.cpp: everything has
// internal linkage, so that the linker cannot hand AVX code to the portable build of that file.

#include <cstddef>
#include <cstdint>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace mesh {
namespace {

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

// Drops the low `bits` bits, rounding to nearest and ties to even.
constexpr uint32_t round_off(uint32_t value, int bits) {
  return (value + ((1u << (bits - 1)) - 1) + ((value >> bits) & 1)) >> bits;
}

template <class T>
struct Plain {
  using Stored = T;
  using Value = T;
  static Value load(Stored stored) { return stored; }
  static Stored store(Value value) { return value; }
};

struct Boolean {
  using Stored = uint8_t;
  using Value = uint8_t;
  static Value load(Stored stored) { return stored != 0; }
  static Stored store(Value value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Value = float;
  static Value load(Stored stored) { return as_float(uint32_t{stored} << 16); }
  static Stored store(Value value) {
    return static_cast<Stored>(value != value ? 0x7fc0 : round_off(as_bits(value), 16));
  }
};

enum class Specials {
  ieee,           // Infinities and NaNs in the top exponent.
  finite,         // "fn": one NaN per sign, and overflow saturates.
  unsigned_zero,  // "fnuz": negative zero is the NaN, and overflow gives it.
};

template <class Bits, int kMantissa, int kBias, Specials kSpecials>
struct SmallFloat {
  using Stored = Bits;
  using Value = float;
  static constexpr uint32_t kSign = 1u << (8 * sizeof(Bits) - 1);
  static constexpr uint32_t kInfinity = (kSign - 1) >> kMantissa << kMantissa;
  static constexpr int kShift = 23 - kMantissa;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  // Adding this float leaves a subnormal's digits, rounded, in the low bits of the sum.
  static constexpr uint32_t kSubnormalAnchor = uint32_t{127 - kBias + kShift + 1} << 23;

  static Value load(Stored stored) {
    const uint32_t magnitude = stored & (kSign - 1);
    float value = magnitude >> kMantissa
                      ? as_float((magnitude << kShift) + kRebias)
                      : as_float(kSubnormalAnchor + magnitude) - as_float(kSubnormalAnchor);
    if (kSpecials == Specials::ieee && magnitude == kInfinity) value = __builtin_inff();
    const bool nan = kSpecials == Specials::ieee     ? magnitude > kInfinity
                     : kSpecials == Specials::finite ? magnitude == kSign - 1
                                                     : stored == kSign;
    if (nan) value = __builtin_nanf("");
    return stored & kSign ? -value : value;
  }

  static Stored store(Value value) {
    const uint32_t bits = as_bits(value) & 0x7fffffff;
    const uint32_t sign = as_bits(value) >> 31 ? kSign : 0;
    const uint32_t magnitude =
        bits >= kRebias + (1u << 23)
            ? round_off(bits - kRebias, kShift)
            : as_bits(as_float(bits) + as_float(kSubnormalAnchor)) - kSubnormalAnchor;
    if (kSpecials == Specials::unsigned_zero) {
      return static_cast<Stored>(magnitude >= kSign ? kSign : magnitude ? sign | magnitude : 0);
    }
    const uint32_t largest = kSpecials == Specials::ieee ? kInfinity : kSign - 2;
    if (value != value) return static_cast<Stored>(sign | (kSign - 1));
    return static_cast<Stored>(sign | (magnitude < largest ? magnitude : largest));
  }
};

using Float16 = SmallFloat<uint16_t, 10, 15, Specials::ieee>;
using Float8E5M2 = SmallFloat<uint8_t, 2, 15, Specials::ieee>;
using Float8E4M3Fn = SmallFloat<uint8_t, 3, 7, Specials::finite>;
using Float8E5M2Fnuz = SmallFloat<uint8_t, 2, 16, Specials::unsigned_zero>;
using Float8E4M3Fnuz = SmallFloat<uint8_t, 3, 8, Specials::unsigned_zero>;

template <class T>
struct Pair {
  T real, imag;
};

template <class Part>
struct Complex {
  using Stored = Pair<typename Part::Stored>;
  using Value = Pair<typename Part::Value>;
  static Value load(Stored stored) { return {Part::load(stored.real), Part::load(stored.imag)}; }
  static Stored store(Value value) { return {Part::store(value.real), Part::store(value.imag)}; }
};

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
  T evens, odds;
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
    store_unaligned(to, round(values.evens) >> 16 | (round(values.odds) & 0xffff0000));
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
#endif

}  // namespace
}  // namespace mesh
