// Compiles only if mesh's declarations have the ABI of the real header.

#include <cstddef>
#include <string_view>
#include <type_traits>

// Enums are ints, and a struct may have another name, but its size must be the same.
template <class Ours, class Theirs>
constexpr bool fits() {
  if constexpr (std::is_same_v<Ours, Theirs>) {
    return true;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return fits<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else if constexpr (std::is_class_v<Ours> && std::is_class_v<Theirs>) {
    return sizeof(Ours) == sizeof(Theirs);
  } else {
    return std::is_same_v<Ours, int> && std::is_enum_v<Theirs> && sizeof(Theirs) == sizeof(int);
  }
}

template <class Ours, class... OurParameters, class Theirs, class... TheirParameters>
constexpr bool same_abi(Ours (*)(OurParameters...), Theirs (*)(TheirParameters...)) {
  return fits<Ours, Theirs>() && (fits<OurParameters, TheirParameters>() && ...);
}

#define TEXT(expanded) #expanded

#ifdef CHECK_CUDA
#include "device/cuda/driver.h"
constexpr mesh::cu::Driver kOurs{};
// The header turns each name into its current symbol, so the members are taken first.
#define TAKE(name, symbol, ...) constexpr auto ours_##symbol = kOurs.name;
MESH_CUDA_FUNCTIONS(TAKE)

#include <cuda.h>

#define SYMBOL(name) TEXT(name)
#define CHECK_FUNCTION(name, symbol, ...)          \
  static_assert(same_abi(ours_##symbol, &symbol)); \
  static_assert(std::string_view(SYMBOL(name)) == #symbol);
MESH_CUDA_FUNCTIONS(CHECK_FUNCTION)
#define CHECK_CONSTANT(name, theirs, value) static_assert(mesh::cu::name == theirs);
MESH_CUDA_CONSTANTS(CHECK_CONSTANT)
static_assert(offsetof(mesh::cu::PoolProperties, location_type) ==
              offsetof(CUmemPoolProps, location.type));
static_assert(offsetof(mesh::cu::PoolProperties, device) == offsetof(CUmemPoolProps, location.id));
#endif

#ifdef CHECK_NCCL
#include <nccl.h>

#include "device/nccl/library.h"

#define CHECK_FUNCTION(name, ...) static_assert(same_abi(mesh::nccl::Library{}.name, &name));
MESH_NCCL_FUNCTIONS(CHECK_FUNCTION)
#define CHECK_CONSTANT(name, theirs, value) static_assert(mesh::nccl::name == theirs);
MESH_NCCL_CONSTANTS(CHECK_CONSTANT)
CHECK_FUNCTION(ncclCommRevoke)
#endif
