#include "memory/huge_pages.h"

#include <sys/mman.h>

#include <array>
#include <bit>
#include <fstream>
#include <mutex>

#include "base/clock.h"

namespace mesh {
namespace {

constexpr int kCollapse = 25;  // This is MADV_COLLAPSE, of Linux 6.1, which older headers lack.

// The latest buffers. The least recently used one of a set makes way for a new one.
class TransferCounts {
 public:
  struct Entry {
    Block buffer;
    uint64_t transfers = 0, used_at = 0;
    size_t moved = 0;  // These are bytes, in the present pass over the buffer.
    bool is_moving = false, is_huge = false;
  };

  Entry& find(Block buffer) {
    const uint64_t hash = reinterpret_cast<uintptr_t>(buffer.data()) * 0x9E3779B97F4A7C15;
    auto& set = sets_[(hash >> 32) % sets_.size()];
    auto entry = std::ranges::find_if(set, [&](const Entry& known) {
      return known.buffer.data() == buffer.data() && known.buffer.size() == buffer.size();
    });
    if (entry == set.end())
      *(entry = std::ranges::min_element(set, {}, &Entry::used_at)) = {buffer};
    entry->used_at = ++clock_;
    return *entry;
  }

  std::mutex mutex;

 private:
  std::array<std::array<Entry, 8>, 64> sets_{};
  uint64_t clock_ = 0;
};

TransferCounts transfer_counts;

// The kernel would collapse pages even against the administrator's choice.
bool are_huge_pages_allowed() {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

void move_some_pages(TransferCounts::Entry& entry, Duration budget) {
  static const bool is_allowed = are_huge_pages_allowed();
  const auto start = reinterpret_cast<uintptr_t>(entry.buffer.data());
  const uintptr_t first = round_up(start, kHugePage);
  const size_t total = round_down(start + entry.buffer.size(), kHugePage) - first;
  for (const Instant end = Clock::now() + budget; entry.is_moving && Clock::now() < end;) {
    void* page = reinterpret_cast<void*>(first + entry.moved);
    const bool has_moved = is_allowed && madvise(page, kHugePage, kCollapse) == 0;
    entry.moved += kHugePage;
    entry.is_moving = has_moved && entry.moved < total;
    if (!entry.is_moving) entry.is_huge = has_moved;
  }
}

}  // namespace

void note_transfer(Block buffer, bool is_hurried) {
  if (buffer.size() < kLeastForHugePages) return;
  // The counts are only advice, so no thread waits for another, nor a forked child for ever.
  std::unique_lock lock(transfer_counts.mutex, std::try_to_lock);
  if (!lock) return;
  // By the fourth transfer, small pages have cost as much as moving will. The address may later
  // belong to fresh pages, so that is repeated, but ever more rarely.
  TransferCounts::Entry& entry = transfer_counts.find(buffer);
  if (++entry.transfers >= 4 && std::has_single_bit(entry.transfers) && !entry.is_moving)
    entry.is_moving = true, entry.moved = 0;
  move_some_pages(entry, is_hurried ? 2ms : 250ms);
}

bool suits_direct_copy(Block buffer) {
  // AMD's cores pass data to each other quickly enough to beat the pinning of small pages.
  if (buffer.size() <= (32 << 10) || !is_amd()) return true;
  if (buffer.size() < kLeastForHugePages) return false;
  const std::unique_lock lock(transfer_counts.mutex, std::try_to_lock);
  return lock && transfer_counts.find(buffer).is_huge;
}

}  // namespace mesh
