#pragma once

// How each dtype is stored and what it is computed in. Only for the reduce kernels: everything has
// internal linkage, so that the linker cannot hand AVX code to the portable build of them.

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define MESH_ANYWHERE __host__ __device__ __forceinline__
#else
#define MESH_ANYWHERE inline
#endif

namespace mesh {
namespace {

MESH_ANYWHERE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
MESH_ANYWHERE uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

// Drops the low `bits` bits, rounding to nearest and ties to even.
MESH_ANYWHERE constexpr uint32_t round_off(uint32_t value, int bits) {
  return (value + ((1u << (bits - 1)) - 1) + ((value >> bits) & 1)) >> bits;
}

template <class T>
struct Plain {
  using Stored = T;
  using Value = T;
  MESH_ANYWHERE static Value load(Stored stored) { return stored; }
  MESH_ANYWHERE static Stored store(Value value) { return value; }
};

struct Boolean {
  using Stored = uint8_t;
  using Value = uint8_t;
  MESH_ANYWHERE static Value load(Stored stored) { return stored != 0; }
  MESH_ANYWHERE static Stored store(Value value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Value = float;
  MESH_ANYWHERE static Value load(Stored stored) { return as_float(uint32_t{stored} << 16); }
  MESH_ANYWHERE static Stored store(Value value) {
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

  MESH_ANYWHERE static Value load(Stored stored) {
    const uint32_t magnitude = stored & (kSign - 1);
    float value = magnitude >> kMantissa
                      ? as_float((magnitude << kShift) + kRebias)
                      : as_float(kSubnormalAnchor + magnitude) - as_float(kSubnormalAnchor);
    if (kSpecials == Specials::ieee && magnitude == kInfinity) value = as_float(0x7f800000);
    const bool nan = kSpecials == Specials::ieee     ? magnitude > kInfinity
                     : kSpecials == Specials::finite ? magnitude == kSign - 1
                                                     : stored == kSign;
    if (nan) value = as_float(0x7fc00000);
    return stored & kSign ? -value : value;
  }

  MESH_ANYWHERE static Stored store(Value value) {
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
  MESH_ANYWHERE static Value load(Stored stored) {
    return {Part::load(stored.real), Part::load(stored.imag)};
  }
  MESH_ANYWHERE static Stored store(Value value) {
    return {Part::store(value.real), Part::store(value.imag)};
  }
};

}  // namespace
}  // namespace mesh
