#pragma once

// What the ranks of one host share to move data between their GPUs: staging memory, and the
// counters by which their streams and hosts take turns. Each has a page in its owner's arena, whose
// address is all that another rank needs.

#include "base/settings.h"
#include "device/cuda/device_memory.h"
#include "transport/shm/shm_connection.h"

namespace mesh {

// They lie in shared host memory, and not in IPC events, so that the host can let a stream go on
// when the rank that it waits for has died.
class StreamCounters {
 public:
  static constexpr int kCounters = 8;

  StreamCounters(Gpu& gpu, Arena& arena) : StreamCounters(gpu, arena.allocate(kPage)) {}
  StreamCounters(Gpu& gpu, const std::shared_ptr<ShmConnection>& owner, uint64_t address);

  uint64_t address() const { return address_; }
  // The rest of the page, which starts as zeros.
  template <class Plain>
  Plain& beside() const {
    static_assert(kCounters * sizeof(Counter) + sizeof(Plain) <= kPage);
    return *reinterpret_cast<Plain*>(counters_ + kCounters);
  }

  // Counters wrap around, here as in the driver.
  bool has_reached(int counter, uint32_t value) const {
    const uint32_t present = counters_[counter].value.load(std::memory_order_acquire);
    return static_cast<int32_t>(present - value) >= 0;
  }
  void set_now(int counter, uint32_t value) const {
    counters_[counter].value.store(value, std::memory_order_release);
  }
  // Once the stream's earlier work is visible everywhere.
  void set_on(GpuStream stream, int counter, uint32_t value) const;
  // Only for a value whose set_on() has been enqueued. The driver cannot see this order, and keeps
  // it safely only when it is also the order of submission.
  void await_on(GpuStream stream, int counter, uint32_t value) const;

 private:
  struct alignas(2 * kCacheLine) Counter {
    std::atomic<uint32_t> value;
  };

  StreamCounters(Gpu& gpu, const std::shared_ptr<Arena::Allocation>& page);

  Gpu& gpu_;
  const std::shared_ptr<void> page_owner_;
  const uint64_t address_;
  Counter* const counters_;
  const Pinned pinned_;
};

// The ranks that may open a rank's staging memory. Each passes its index here to PeerStaging.
using Readers = std::vector<std::shared_ptr<ShmConnection>>;

struct StagingControl {
  MemoryTicket ticket;
  std::atomic<bool> available;
  std::atomic<bool> opened_by[kMostLocalRanks];
};
static_assert(sizeof(StagingControl) <= kPage);

class OwnStaging {
 public:
  OwnStaging(Gpu& gpu, Arena& arena, size_t bytes)
      : page_(arena.allocate(kPage)), memory_(gpu, bytes) {}

  Block block() const { return memory_.block(); }
  // Lets other ranks open it, and returns its address.
  uint64_t share();
  // Lets no further reader in. True once none has it open, so that it may be freed.
  bool close(const Readers& readers);

 private:
  StagingControl& control() const {
    return *reinterpret_cast<StagingControl*>(page_->block.data());
  }

  const std::unique_ptr<Arena::Allocation> page_;
  const DeviceMemory memory_;
};

class PeerStaging {
 public:
  PeerStaging(Gpu& gpu, std::shared_ptr<ShmConnection> owner, int owner_rank, uint64_t address,
              size_t reader);
  ~PeerStaging() { close(); }

  Block block() const { return memory_->block(); }

 private:
  void close();

  const std::shared_ptr<ShmConnection> owner_;
  StagingControl& control_;
  const size_t reader_;
  std::optional<PeerMemory> memory_;
};

}  // namespace mesh
