// The simulated driver's memory. A device pointer leads to pages that nobody may touch.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "base/bytes.h"
#include "simulation.h"

using namespace sim;

std::atomic<long> sim_allocations, sim_allocated_bytes;

namespace {

// In the page in front of the contents.
struct Header {
  std::atomic<pid_t> importers[64];
};

struct Region {
  enum Kind { shareable, stream_ordered, imported } kind;
  size_t bytes;
  std::byte* mapping;
  int file;
  int card;

  Header& header() const { return *reinterpret_cast<Header*>(mapping); }
};

struct Handle {
  pid_t owner;
  int file, card;
  size_t bytes;
};

struct Memory {
  std::mutex mutex;
  std::map<cu::Pointer, Region> regions;
  std::map<const std::byte*, size_t> pinned;
  cu::Pointer next = cu::Pointer{1} << 56;  // No address that a CPU has, and never used twice.
};
Memory& memory = *new Memory;

constexpr cu::Pointer kPinnedAlias = cu::Pointer{1} << 60;

cu::Pointer add_region(Region::Kind kind, size_t bytes, int file) {
  const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  auto* mapping =
      static_cast<std::byte*>(mmap(nullptr, kPage + bytes, PROT_READ | PROT_WRITE, flags, file, 0));
  if (kind == Region::stream_ordered) std::memset(mapping + kPage, 0xa5, bytes);
  const int card = current_card();
  const std::lock_guard lock(memory.mutex);
  const cu::Pointer address = memory.next;
  memory.next += round_up(bytes + kPage, kPage);
  memory.regions[address] = {kind, bytes, mapping, file, card};
  return address;
}

Region region_at(cu::Pointer address, Region::Kind kind) {
  const std::lock_guard lock(memory.mutex);
  const auto found = memory.regions.find(address);
  if (found == memory.regions.end() || found->second.kind != kind)
    violation("a pointer is not the start of an allocation of the kind that this call takes");
  return found->second;
}

void remove_region(cu::Pointer address, Region::Kind kind) {
  const Region region = region_at(address, kind);
  {
    const std::lock_guard lock(memory.mutex);
    memory.regions.erase(address);
  }
  munmap(region.mapping, kPage + region.bytes);
  if (region.file >= 0) close(region.file);
}

bool is_too_much(size_t bytes) {
  return bytes > std::stoull(setting("SIM_MEMORY", "1000000000000"));
}

bool is_running(pid_t pid) {
  return access(("/proc/" + std::to_string(pid) + "/fd/1").c_str(), F_OK) == 0;
}

}  // namespace

std::byte* sim::resolve(const void* device_pointer, size_t bytes) {
  if (bytes == 0) return nullptr;
  const auto address = reinterpret_cast<cu::Pointer>(device_pointer);
  const std::lock_guard lock(memory.mutex);
  auto found = memory.regions.upper_bound(address);
  if (found == memory.regions.begin() ||
      (--found, address + bytes > found->first + found->second.bytes))
    violation("a stream touches memory that is freed, or is not the GPU's");
  return found->second.mapping + kPage + (address - found->first);
}

cu::Pointer sim::allocate_unlimited(size_t bytes) {
  return add_region(Region::stream_ordered, bytes, -1);
}

bool sim::is_pinned(const void* host_pointer) {
  const auto* start = static_cast<const std::byte*>(host_pointer);
  const std::lock_guard lock(memory.mutex);
  auto found = memory.pinned.upper_bound(start);
  return found != memory.pinned.begin() && (--found, start < found->first + found->second);
}

std::atomic<uint32_t>* sim::pinned_word(cu::Pointer pointer) {
  auto* word = reinterpret_cast<std::atomic<uint32_t>*>(pointer ^ kPinnedAlias);
  if (!is_pinned(word)) violation("a stream uses a word that is not in registered host memory");
  return word;
}

extern "C" {

cu::Result cuMemAlloc_v2(cu::Pointer* address, size_t bytes) {
  note(__func__);
  if (is_too_much(bytes)) return cu::kOutOfMemory;
  const int file = memfd_create("simulated-gpu", MFD_CLOEXEC);
  if (ftruncate(file, static_cast<off_t>(kPage + bytes)) != 0) return cu::kOutOfMemory;
  ++sim_allocations, sim_allocated_bytes += static_cast<long>(bytes);
  return *address = add_region(Region::shareable, bytes, file), 0;
}

cu::Result cuMemFree_v2(cu::Pointer address) {
  note(__func__);
  for (const auto& importer : region_at(address, Region::shareable).header().importers) {
    if (importer != 0 && is_running(importer))
      violation("memory is freed while another process has it open");
  }
  ++sim_device_syncs, synchronize_device();
  --sim_allocations,
      sim_allocated_bytes -= static_cast<long>(region_at(address, Region::shareable).bytes);
  return remove_region(address, Region::shareable), 0;
}

cu::Result cuMemPoolCreate(cu::Pool* pool, const cu::PoolProperties*) {
  note(__func__);
  return *pool = nullptr, 0;
}
cu::Result cuMemPoolSetAttribute(cu::Pool, int, void*) {
  note(__func__);
  return 0;
}

cu::Result cuMemAllocFromPoolAsync(cu::Pointer* address, size_t bytes, cu::Pool, cu::Stream) {
  note(__func__);
  if (bytes == 0 || is_too_much(bytes)) return cu::kOutOfMemory;
  return *address = allocate_unlimited(bytes), 0;
}

cu::Result cuMemFreeAsync(cu::Pointer address, cu::Stream stream) {
  note(__func__);
  return enqueue(stream, [=] { remove_region(address, Region::stream_ordered); }), 0;
}

cu::Result cuIpcGetMemHandle(cu::IpcHandle* shared, cu::Pointer address) {
  note(__func__);
  const Region region = region_at(address, Region::shareable);
  const Handle handle{getpid(), region.file, region.card, region.bytes};
  return std::memcpy(shared, &handle, sizeof handle), 0;
}

cu::Result cuIpcOpenMemHandle_v2(cu::Pointer* address, cu::IpcHandle shared, unsigned) {
  note(__func__);
  Handle handle;
  std::memcpy(&handle, &shared, sizeof handle);
  if (handle.owner == getpid()) return kInvalidContext;
  const std::string access = handle.card == current_card() ? "" : setting("SIM_PEER_ACCESS");
  if (access == "no") return kNoPeerAccess;
  const std::string path =
      "/proc/" + std::to_string(handle.owner) + "/fd/" + std::to_string(handle.file);
  const int file = access == "lie" ? -1 : open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0 && access != "lie") return kInvalidValue;
  *address = add_region(Region::imported, handle.bytes, file);
  for (auto& importer : region_at(*address, Region::imported).header().importers) {
    if (pid_t free = 0; importer.compare_exchange_strong(free, getpid())) break;
  }
  return 0;
}

cu::Result cuIpcCloseMemHandle(cu::Pointer address) {
  note(__func__);
  for (auto& importer : region_at(address, Region::imported).header().importers) {
    if (pid_t own = getpid(); importer.compare_exchange_strong(own, 0)) break;
  }
  return remove_region(address, Region::imported), 0;
}

cu::Result cuMemHostRegister_v2(void* pages, size_t bytes, unsigned) {
  note(__func__);
  if (current_ordinal(), is_pinned(pages) || reinterpret_cast<uintptr_t>(pages) % kPage != 0)
    return kInvalidValue;
  const std::lock_guard lock(memory.mutex);
  return memory.pinned[static_cast<std::byte*>(pages)] = bytes, 0;
}

cu::Result cuMemHostUnregister(void* pages) {
  note(__func__);
  ++sim_device_syncs;
  const std::lock_guard lock(memory.mutex);
  return memory.pinned.erase(static_cast<std::byte*>(pages)) ? 0 : kInvalidValue;
}

cu::Result cuMemHostGetDevicePointer_v2(cu::Pointer* address, void* pages, unsigned) {
  note(__func__);
  return *address = reinterpret_cast<cu::Pointer>(pages) ^ kPinnedAlias,
         is_pinned(pages) ? 0 : kInvalidValue;
}

}  // extern "C"
