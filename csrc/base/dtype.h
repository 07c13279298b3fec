#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace mesh {

// (enumerator, torch's name, bytes per element)
#define MESH_DTYPES(_)                       \
  _(boolean, "bool", 1)                      \
  _(uint8, "uint8", 1)                       \
  _(uint16, "uint16", 2)                     \
  _(uint32, "uint32", 4)                     \
  _(uint64, "uint64", 8)                     \
  _(int8, "int8", 1)                         \
  _(int16, "int16", 2)                       \
  _(int32, "int32", 4)                       \
  _(int64, "int64", 8)                       \
  _(float16, "float16", 2)                   \
  _(bfloat16, "bfloat16", 2)                 \
  _(float32, "float32", 4)                   \
  _(float64, "float64", 8)                   \
  _(complex32, "complex32", 4)               \
  _(bcomplex32, "bcomplex32", 4)             \
  _(complex64, "complex64", 8)               \
  _(complex128, "complex128", 16)            \
  _(float8_e5m2, "float8_e5m2", 1)           \
  _(float8_e4m3fn, "float8_e4m3fn", 1)       \
  _(float8_e5m2fnuz, "float8_e5m2fnuz", 1)   \
  _(float8_e4m3fnuz, "float8_e4m3fnuz", 1)   \
  _(float8_e8m0fnu, "float8_e8m0fnu", 1)     \
  _(float4_e2m1fn_x2, "float4_e2m1fn_x2", 1) \
  _(qint8, "qint8", 1)                       \
  _(quint8, "quint8", 1)                     \
  _(qint32, "qint32", 4)                     \
  _(quint4x2, "quint4x2", 1)                 \
  _(quint2x4, "quint2x4", 1)                 \
  _(bits1x8, "bits1x8", 1)                   \
  _(bits2x4, "bits2x4", 1)                   \
  _(bits4x2, "bits4x2", 1)                   \
  _(bits8, "bits8", 1)                       \
  _(bits16, "bits16", 2)                     \
  _(uint1, "uint1", 1)                       \
  _(uint2, "uint2", 1)                       \
  _(uint3, "uint3", 1)                       \
  _(uint4, "uint4", 1)                       \
  _(uint5, "uint5", 1)                       \
  _(uint6, "uint6", 1)                       \
  _(uint7, "uint7", 1)                       \
  _(int1, "int1", 1)                         \
  _(int2, "int2", 1)                         \
  _(int3, "int3", 1)                         \
  _(int4, "int4", 1)                         \
  _(int5, "int5", 1)                         \
  _(int6, "int6", 1)                         \
  _(int7, "int7", 1)                         \
  _(object, "object", 1) /* A pickle: its receiver learns the length from the message. */

enum class DType : uint8_t {
#define MESH_ENUMERATOR(id, name, bytes) id,
  MESH_DTYPES(MESH_ENUMERATOR)
#undef MESH_ENUMERATOR
};

struct DTypeInfo {
  const char* name;
  size_t bytes;
};

inline constexpr DTypeInfo kDTypes[] = {
#define MESH_INFO(id, name, bytes) {name, bytes},
    MESH_DTYPES(MESH_INFO)
#undef MESH_INFO
};

constexpr bool is_valid(DType dtype) { return dtype <= DType::object; }
constexpr size_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }
constexpr const char* name_of(DType dtype) {
  return is_valid(dtype) ? kDTypes[static_cast<size_t>(dtype)].name : "an unknown dtype";
}

// "100 x float32", or "an object".
inline std::string describe(DType dtype, uint64_t count) {
  return dtype == DType::object ? "an object" : std::to_string(count) + " x " + name_of(dtype);
}

}  // namespace mesh
