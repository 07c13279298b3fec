#pragma once

// The part of the CUDA driver that mesh uses, declared here so that building needs no toolkit.
// tests/gpu/declarations.cpp compares this with cuda.h.

#include <cstddef>
#include <cstdint>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmemPoolHandle_st;
struct CUmod_st;
struct CUstream_st;

namespace mesh::cu {

using Result = int;
using Context = CUctx_st*;
using Event = CUevent_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using Pool = CUmemPoolHandle_st*;
using Stream = CUstream_st*;
using Pointer = unsigned long long;

struct IpcHandle {
  char bytes[64];
};
struct Uuid {
  char bytes[16];
};

// (our name, cuda.h's, value)
#define MESH_CUDA_CONSTANTS(_)                                             \
  _(kSuccess, CUDA_SUCCESS, 0)                                             \
  _(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                             \
  _(kNotReady, CUDA_ERROR_NOT_READY, 600)                                  \
  _(kNonBlockingStream, CU_STREAM_NON_BLOCKING, 1)                         \
  _(kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)                       \
  _(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                    \
  _(kReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 4)               \
  _(kReuseByWaiting, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 3) \
  _(kPinnedAllocation, CU_MEM_ALLOCATION_TYPE_PINNED, 1)                   \
  _(kOnDevice, CU_MEM_LOCATION_TYPE_DEVICE, 1)                             \
  _(kEventWithoutTiming, CU_EVENT_DISABLE_TIMING, 2)                       \
  _(kRegisterPortable, CU_MEMHOSTREGISTER_PORTABLE, 1)                     \
  _(kRegisterMapped, CU_MEMHOSTREGISTER_DEVICEMAP, 2)                      \
  _(kLazyPeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                \
  _(kWaitAtLeast, CU_STREAM_WAIT_VALUE_GEQ, 0)                             \
  _(kWriteAfterFence, CU_STREAM_WRITE_VALUE_DEFAULT, 0)

// (the name in cuda.h, the symbol that it stands for there, parameters)
#define MESH_CUDA_FUNCTIONS(_)                                                                  \
  _(cuInit, cuInit, unsigned)                                                                   \
  _(cuGetErrorString, cuGetErrorString, Result, const char**)                                   \
  _(cuDeviceGet, cuDeviceGet, int*, int)                                                        \
  _(cuDeviceGetUuid_v2, cuDeviceGetUuid_v2, Uuid*, int)                                         \
  _(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, Context*, int)                          \
  _(cuCtxPushCurrent, cuCtxPushCurrent_v2, Context)                                             \
  _(cuCtxPopCurrent, cuCtxPopCurrent_v2, Context*)                                              \
  _(cuStreamCreate, cuStreamCreate, Stream*, unsigned)                                          \
  _(cuCtxSynchronize, cuCtxSynchronize)                                                         \
  _(cuStreamSynchronize, cuStreamSynchronize, Stream)                                           \
  _(cuStreamIsCapturing, cuStreamIsCapturing, Stream, int*)                                     \
  _(cuStreamWaitEvent, cuStreamWaitEvent, Stream, Event, unsigned)                              \
  _(cuStreamWaitValue32, cuStreamWaitValue32_v2, Stream, Pointer, uint32_t, unsigned)           \
  _(cuStreamWriteValue32, cuStreamWriteValue32_v2, Stream, Pointer, uint32_t, unsigned)         \
  _(cuEventCreate, cuEventCreate, Event*, unsigned)                                             \
  _(cuEventDestroy, cuEventDestroy_v2, Event)                                                   \
  _(cuEventRecord, cuEventRecord, Event, Stream)                                                \
  _(cuEventQuery, cuEventQuery, Event)                                                          \
  _(cuMemAlloc, cuMemAlloc_v2, Pointer*, size_t)                                                \
  _(cuMemFree, cuMemFree_v2, Pointer)                                                           \
  _(cuMemPoolCreate, cuMemPoolCreate, Pool*, const PoolProperties*)                             \
  _(cuMemPoolSetAttribute, cuMemPoolSetAttribute, Pool, int, void*)                             \
  _(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, Pointer*, size_t, Pool, Stream)           \
  _(cuThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, int*)                 \
  _(cuMemFreeAsync, cuMemFreeAsync, Pointer, Stream)                                            \
  _(cuMemHostRegister, cuMemHostRegister_v2, void*, size_t, unsigned)                           \
  _(cuMemHostUnregister, cuMemHostUnregister, void*)                                            \
  _(cuMemHostGetDevicePointer, cuMemHostGetDevicePointer_v2, Pointer*, void*, unsigned)         \
  _(cuMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2, Pointer, Pointer, size_t, Stream)                  \
  _(cuMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, Pointer, const void*, size_t, Stream)              \
  _(cuMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2, void*, Pointer, size_t, Stream)                    \
  _(cuIpcGetMemHandle, cuIpcGetMemHandle, IpcHandle*, Pointer)                                  \
  _(cuIpcOpenMemHandle, cuIpcOpenMemHandle_v2, Pointer*, IpcHandle, unsigned)                   \
  _(cuIpcCloseMemHandle, cuIpcCloseMemHandle, Pointer)                                          \
  _(cuModuleLoad, cuModuleLoad, Module*, const char*)                                           \
  _(cuModuleGetFunction, cuModuleGetFunction, Function*, Module, const char*)                   \
  _(cuLaunchKernel, cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, Stream, void**, void**)

#define MESH_CONSTANT(name, theirs, value) inline constexpr int name = value;
MESH_CUDA_CONSTANTS(MESH_CONSTANT)
#undef MESH_CONSTANT

struct PoolProperties {
  int allocation_type = kPinnedAllocation;
  int handle_types = 0;
  int location_type = kOnDevice;
  int device;
  uint64_t defaults[9] = {};
};

struct Driver {
#define MESH_FUNCTION(name, symbol, ...) Result (*name)(__VA_ARGS__);
  MESH_CUDA_FUNCTIONS(MESH_FUNCTION)
#undef MESH_FUNCTION
};

// Loads and initialises the driver on first use.
const Driver& driver();
// Throws "could not <doing>: <cause>" unless `result` is a success.
void check(Result result, const char* doing);

}  // namespace mesh::cu
