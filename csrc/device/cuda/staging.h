#pragma once

// A rank's staging memory on its GPU, which other ranks of the host read, and the counters by which
// their streams and hosts take turns.
//
// The counters lie in shared host memory, and not in IPC events, so that the host can let a stream
// go on when the rank that it waits for has died.

#include "base/settings.h"
#include "device/cuda/device_memory.h"
#include "transport/shm/shm_connection.h"

namespace mesh {

struct StagingControl {
  static constexpr int kCounters = 8;

  MemoryTicket ticket;
  std::atomic<bool> available;
  std::atomic<bool> cut_short;  // The owner has let streams go on without their data.
  std::atomic<bool> opened_by[kMostLocalRanks];
  struct alignas(2 * kCacheLine) {
    std::atomic<uint32_t> value;
  } counters[kCounters];
};
static_assert(sizeof(StagingControl) <= kPage);

class Staging {
 public:
  Block block() const { return block_; }
  StagingControl& control() const { return *control_; }

  // Counters wrap around, here as in the driver.
  bool has_reached(int counter, uint32_t value) const {
    return static_cast<int32_t>(control_->counters[counter].value.load(std::memory_order_acquire) -
                                value) >= 0;
  }
  void set_now(int counter, uint32_t value) const {
    control_->counters[counter].value.store(value, std::memory_order_release);
  }
  // Once the stream's earlier work is visible everywhere.
  void set_on(GpuStream stream, int counter, uint32_t value) const;
  // Only for a value whose set_on() has been enqueued. The driver cannot see this order, and keeps
  // it safely only when it is also the order of submission.
  void await_on(GpuStream stream, int counter, uint32_t value) const;

 protected:
  Staging(Gpu& gpu, std::shared_ptr<void> page_owner, std::byte* page);

  Gpu& gpu_;
  const std::shared_ptr<void> page_owner_;
  StagingControl* const control_;
  const Pinned pinned_;
  Block block_;
};

class OwnStaging : public Staging {
 public:
  // A reader passes its index in `readers` to PeerStaging. Entries may be null.
  OwnStaging(Gpu& gpu, Arena& arena, size_t bytes,
             std::vector<std::shared_ptr<ShmConnection>> readers);

  uint64_t address() const { return address_; }
  // Lets no further reader in. True once none has it open, so that it may be freed.
  bool close();

 private:
  OwnStaging(Gpu& gpu, const std::shared_ptr<Arena::Allocation>& page, size_t bytes);

  const uint64_t address_;
  const DeviceMemory memory_;
  std::vector<std::shared_ptr<ShmConnection>> readers_;
};

class PeerStaging : public Staging {
 public:
  PeerStaging(Gpu& gpu, const std::shared_ptr<ShmConnection>& owner, int owner_rank,
              uint64_t address, size_t bytes, int reader);
  ~PeerStaging() { close(); }

 private:
  void close();

  const int reader_;
  std::optional<PeerMemory> memory_;
};

}  // namespace mesh
