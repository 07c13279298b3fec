#pragma once

// What a rank is doing, in memory that the other ranks of its host, and `mesh status`, can read.

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/doorbell.h"
#include "base/settings.h"

namespace mesh {

// A wait, as its call describes it.
struct Awaiting {
  enum Needs : uint8_t {
    all,
    any,
    own_thread,  // Another thread of this rank, which has a wait of its own if it is stuck.
  };

  std::string call;
  std::vector<int> ranks;
  Needs needs = all;
  // The call goes on once this one of the ranks has acted. The others belong to its later steps,
  // for which they may be waiting themselves, so only their failure concerns this wait.
  std::optional<int> next_needed{};
  Duration timeout = kForever;  // The awaited work may have one of its own.
};

// A wait that has lasted long enough to be shown.
struct ShownWait {
  static constexpr size_t kMostRanks = kMostLocalRanks;

  uint64_t serial;  // Zero for none. New whenever anything here changes.
  Instant since;
  Awaiting::Needs needs;
  bool in_background;
  bool ends_soon;  // By its timeout.
  uint32_t rank_count;
  int32_t ranks[kMostRanks];
  char call[160];
  char place[240];  // The caller's file and line.

  std::vector<int> awaited() const {
    return {ranks, ranks + std::min<size_t>(rank_count, kMostRanks)};
  }
  std::string describe() const;
};

class WaitSlot {
 public:
  // A sequence lock: the version is odd while the one owner writes, and readers discard torn
  // copies.
  void write(const ShownWait& wait);
  std::optional<ShownWait> read() const;

  std::atomic<bool> taken;
  std::atomic<uint64_t> looks;  // Rises for as long as the owner is awake to news.
  std::atomic<Instant> looked_at;
  std::atomic<uint64_t> deadlocked;  // The serial of a wait that another rank has found deadlocked.
  std::atomic<uint64_t> suspected;  // The same, if another thread or a callback could still end it.

 private:
  std::atomic<uint32_t> version_;
  std::atomic<uint64_t> words_[divide_up(sizeof(ShownWait), 8)];
};

// The frames that a rank has exchanged with one rank of another host.
struct FrameCount {
  uint64_t sent = 0, read = 0;

  bool operator==(const FrameCount&) const = default;
};
using FrameCounts = std::map<int, FrameCount>;

// A table of frame counts follows this in memory, with room for every rank of the world.
struct RankStatus {
  static constexpr uint64_t kOffset = kPage;  // It lies here in the rank's arena.
  static constexpr size_t kSlots = 8;
  static constexpr uint64_t kSend = 0xfe, kReceive = 0xff;  // Beside the collectives' kinds.

  // These are on the path of every call. Counting with plain stores is cheap, and threads that
  // race lose no more than a count.
  static void add(std::atomic<uint64_t>& counter, uint64_t amount) {
    counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
  }
  void note_call(uint64_t kind, int peer, uint64_t bytes) {
    last_call.store(uint64_t{static_cast<uint32_t>(peer)} << 32 | (kind + 1),
                    std::memory_order_relaxed);
    add(bytes_moved, bytes);
    add(activity, 1);
  }

  static constexpr uint64_t kFirstPurpose = 0x80;

  // The size with the table.
  static size_t bytes(int world_size);

  std::string describe_last_call() const;
  std::vector<ShownWait> waits() const;
  // The counts are valid for as long as the activity stays the same. There is only one writer.
  void write_frame_counts(uint64_t at_activity, const FrameCounts& counts);
  std::optional<FrameCounts> read_frame_counts(uint64_t at_activity) const;

  // Written once. The layout is for readers that may be of another version.
  alignas(kCacheLine) uint64_t layout;
  uint64_t job;
  int32_t rank, world_size, pid;
  char host[72];
  bool spans_hosts;
  std::atomic<bool> has_left;

  alignas(kCacheLine) std::atomic<uint64_t> activity;
  std::atomic<uint64_t> last_call;
  std::atomic<uint64_t> bytes_moved;

  // What might yet act for this rank, as of its latest look.
  alignas(kCacheLine) std::atomic<int> user_threads;
  std::atomic<int> background_jobs;
  std::atomic<bool> has_callbacks;

  WaitSlot slots[kSlots];
  std::atomic<bool> is_being_reported;  // Another rank is writing the report.
  char deadlock_report[4096];           // A slot's `deadlocked` publishes this.
  char deadlock_warning[4096];          // A slot's `suspected` publishes this.
  // A deadlocked wait raises only from then on, so that other hosts have the report before they
  // see what follows from the error.
  std::atomic<Instant> raises_at;

  // The rest is for a job of several hosts, as job_monitor.h explains.
  std::atomic<uint32_t> depth;
  std::atomic<Instant> surveyed_at;  // When a search for deadlocks last read this status.
  std::atomic<uint64_t> counts_version, counted_at_activity, counted_peers;

  // `mesh status` takes a ticket and rings. The rank asks all hosts, and puts the answer into its
  // arena. The answered ticket is zero while it replaces one answer with the next.
  Doorbell monitor_bell;
  std::atomic<uint64_t> latest_ticket, answered_ticket, answer_offset, answer_bytes;
};

template <size_t kSize>
void write_text(char (&to)[kSize], std::string_view text) {
  to[text.copy(to, kSize - 1)] = 0;
}

template <size_t kSize>
std::string read_text(const char (&from)[kSize]) {
  return {from, strnlen(from, kSize)};
}

}  // namespace mesh
