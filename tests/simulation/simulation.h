#pragma once

// A GPU made of threads and host memory, which is stricter than a real one. Streams really run
// later, with seeded delays. The host cannot touch device pointers. A broken rule ends the process.
//
//   SIM_GPUS=2,0            which cards this process sees, as CUDA_VISIBLE_DEVICES does
//   SIM_PEER_ACCESS=no|lie  between different cards
//   SIM_MEMORY=bytes        what one allocation of the driver's may have
//   SIM_IGNORE=name         a driver call that does nothing, to show that the tests notice
//   SIM_SEED=n

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "device/cuda/driver.h"
#include "device/cuda/reduce_kernel.h"

// The table's types are in this namespace. With C linkage, the functions belong to none.
namespace mesh::cu {
#define SIM_DECLARE(name, symbol, ...) extern "C" Result symbol(__VA_ARGS__);
MESH_CUDA_FUNCTIONS(SIM_DECLARE)
#undef SIM_DECLARE
}  // namespace mesh::cu

#define SIM_USE(name, symbol, ...) using mesh::cu::symbol;
MESH_CUDA_FUNCTIONS(SIM_USE)
#undef SIM_USE

extern "C" {

// What the tests ask, through ctypes.
extern std::atomic<long> sim_inits, sim_device_syncs, sim_bytes_through_host, sim_kernels,
    sim_allocations, sim_allocated_bytes;
}

namespace sim {

using namespace mesh;

constexpr cu::Result kInvalidValue = 1, kInvalidContext = 201, kNoPeerAccess = 217;

[[noreturn]] void violation(const std::string& rule);
std::string setting(const char* name, const char* otherwise = "");
void nap();
// Adds a call to those that sim_take_calls() lists.
void note(const char* call);

const std::vector<int>& cards();
// Of the current context. There must be one.
int current_ordinal();
inline int current_card() { return cards()[current_ordinal()]; }
cu::Context context_of(int ordinal);

void enqueue(cu::Stream stream, std::function<void()> work);
bool is_idle(cu::Stream stream);
// What is enqueued on such a stream goes into a graph, and runs at each replay.
bool is_capturing(cu::Stream stream);
void synchronize_device();

// Where the contents of device memory really are. It must be allocated at this moment.
std::byte* resolve(const void* device_pointer, size_t bytes);
// For torch's allocator, which has no limit.
cu::Pointer allocate_unlimited(size_t bytes);
bool is_pinned(const void* host_pointer);
std::atomic<uint32_t>* pinned_word(cu::Pointer pointer);

// Runs mesh's own kernel source, one thread after another, on host pointers.
void run_kernel(const ReduceLaunch& launch, unsigned blocks, unsigned threads);

}  // namespace sim
