#pragma once

// The part of NCCL that mesh uses, declared here so that building needs no NCCL.
// tests/gpu/declarations.cpp compares this with nccl.h.

#include <cstddef>

struct CUstream_st;
struct ncclComm;

namespace mesh::nccl {

using Result = int;
using Comm = ncclComm*;
using Stream = CUstream_st*;

// This is the first release that can order the launches of several communicators.
inline constexpr int kOldestVersion = 22602;
inline constexpr int kFirstWithRevoke = 22807;

struct UniqueId {
  char bytes[128];
};

// (our name, nccl.h's, value)
#define MESH_NCCL_CONSTANTS(_)      \
  _(kSuccess, ncclSuccess, 0)       \
  _(kInProgress, ncclInProgress, 7) \
  _(kSum, ncclSum, 0)               \
  _(kProduct, ncclProd, 1)          \
  _(kMax, ncclMax, 2)               \
  _(kMin, ncclMin, 3)               \
  _(kAvg, ncclAvg, 4)               \
  _(kInt8, ncclInt8, 0)             \
  _(kUint8, ncclUint8, 1)           \
  _(kInt32, ncclInt32, 2)           \
  _(kUint32, ncclUint32, 3)         \
  _(kInt64, ncclInt64, 4)           \
  _(kUint64, ncclUint64, 5)         \
  _(kFloat16, ncclFloat16, 6)       \
  _(kFloat32, ncclFloat32, 7)       \
  _(kFloat64, ncclFloat64, 8)       \
  _(kBfloat16, ncclBfloat16, 9)

// (name, result, parameters)
#define MESH_NCCL_FUNCTIONS(_)                                                   \
  _(ncclGetVersion, Result, int*)                                                \
  _(ncclGetErrorString, const char*, Result)                                     \
  _(ncclGetLastError, const char*, Comm)                                         \
  _(ncclGetUniqueId, Result, UniqueId*)                                          \
  _(ncclCommInitRank, Result, Comm*, int, UniqueId, int)                         \
  _(ncclCommGetAsyncError, Result, Comm, Result*)                                \
  _(ncclCommFinalize, Result, Comm)                                              \
  _(ncclCommDestroy, Result, Comm)                                               \
  _(ncclCommAbort, Result, Comm)                                                 \
  _(ncclGroupStart, Result, void)                                                \
  _(ncclGroupEnd, Result, void)                                                  \
  _(ncclSend, Result, const void*, size_t, int, int, Comm, Stream)               \
  _(ncclRecv, Result, void*, size_t, int, int, Comm, Stream)                     \
  _(ncclBroadcast, Result, const void*, void*, size_t, int, int, Comm, Stream)   \
  _(ncclAllGather, Result, const void*, void*, size_t, int, Comm, Stream)        \
  _(ncclAllReduce, Result, const void*, void*, size_t, int, int, Comm, Stream)   \
  _(ncclReduce, Result, const void*, void*, size_t, int, int, int, Comm, Stream) \
  _(ncclReduceScatter, Result, const void*, void*, size_t, int, int, Comm, Stream)

#define MESH_CONSTANT(name, theirs, value) inline constexpr int name = value;
MESH_NCCL_CONSTANTS(MESH_CONSTANT)
#undef MESH_CONSTANT

struct Library {
#define MESH_FUNCTION(name, Returned, ...) Returned (*name)(__VA_ARGS__);
  MESH_NCCL_FUNCTIONS(MESH_FUNCTION)
#undef MESH_FUNCTION
  Result (*ncclCommRevoke)(Comm, int) = nullptr;  // From kFirstWithRevoke on.
  int version;
};

// The copy that torch has loaded. Throws if there is none, or it is too old.
const Library& library();

}  // namespace mesh::nccl
