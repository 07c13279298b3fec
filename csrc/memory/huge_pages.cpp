#include "memory/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <vector>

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
    bool is_huge = false;
    // These describe the present pass over the buffer.
    std::vector<uintptr_t> to_move{};
    size_t moved_bytes = 0;
    int failures_in_a_row = 0;
  };

  Entry* find(Block buffer) {
    Set& set = set_of(buffer);
    const auto entry = std::ranges::find_if(set, [&](const Entry& known) {
      return known.buffer.data() == buffer.data() && known.buffer.size() == buffer.size();
    });
    return entry == set.end() ? nullptr : &*entry;
  }

  Entry& count(Block buffer) {
    Entry* entry = find(buffer);
    if (!entry)
      *(entry = &*std::ranges::min_element(set_of(buffer), {}, &Entry::used_at)) = {buffer};
    entry->used_at = ++clock_;
    ++entry->transfers;
    return *entry;
  }

  std::mutex mutex;

 private:
  using Set = std::array<Entry, 8>;
  static constexpr size_t kSets = 64;

  // Large buffers have sets of their own, so that many smaller ones cannot push them out.
  Set& set_of(Block buffer) {
    const uint64_t hash = reinterpret_cast<uintptr_t>(buffer.data()) * 0x9E3779B97F4A7C15;
    return sets_[buffer.size() >= 2 * kHugePage][(hash >> 32) % kSets];
  }

  std::array<std::array<Set, kSets>, 2> sets_{};
  uint64_t clock_ = 0;
};

// It is never destroyed, since a thread may still communicate while the process exits.
TransferCounts& transfer_counts = *new TransferCounts;

// The kernel would collapse pages even against the administrator's choice.
bool are_huge_pages_allowed() {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

// The huge pages that overlap [first, end), and that lie within one private, anonymous mapping.
// The kernel moves no others, but may report success for them.
std::vector<uintptr_t> find_movable_pages(uintptr_t first, uintptr_t end) {
  std::vector<uintptr_t> pages;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t from = 0, to = 0;
    if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR, &from, &to) != 2 || from >= end) break;
    if (to <= first || line.find(" rw-p 00000000 00:00 0 ") == std::string::npos) continue;
    uintptr_t page = std::max(round_up(from, kHugePage), round_down(first, kHugePage));
    for (; page < end && page + kHugePage <= to; page += kHugePage) pages.push_back(page);
  }
  return pages;
}

bool is_mostly_resident(uintptr_t huge_page) {
  std::array<unsigned char, kHugePage / kPage> states{};
  mincore(reinterpret_cast<void*>(huge_page), kHugePage, states.data());
  const size_t resident = std::ranges::count_if(states, [](int state) { return state & 1; });
  return resident * getpagesize() >= kHugePage / 2;
}

void move_some_pages(TransferCounts::Entry& entry, Instant deadline) {
  const auto first = reinterpret_cast<uintptr_t>(entry.buffer.data());
  const uintptr_t end = first + entry.buffer.size();
  std::vector<uintptr_t>& pages = entry.to_move;
  while (!pages.empty()) {
    const uintptr_t page = pages.back();
    pages.pop_back();
    const size_t overlap = std::min(page + kHugePage, end) - std::max(page, first);
    // A huge page makes all its memory resident, even what a neighbour has never touched.
    if (overlap < kHugePage && !is_mostly_resident(page)) continue;
    if (madvise(reinterpret_cast<void*>(page), kHugePage, kCollapse) == 0) {
      entry.moved_bytes += overlap, entry.failures_in_a_row = 0;
    } else if (++entry.failures_in_a_row == 3) {
      pages.clear();  // One failure may be a neighbour's pinned page, but more will only repeat.
    }
    if (!pages.empty() && Clock::now() >= deadline) return;
  }
  entry.is_huge = entry.moved_bytes >= entry.buffer.size() - entry.buffer.size() / 8;
}

}  // namespace

void note_transfer(Caller& caller, Block buffer, bool blocks) {
  if (buffer.size() < kLeastForHugePages) return;
  // The counts are only advice, so no thread waits for another, nor a forked child for ever.
  std::unique_lock lock(transfer_counts.mutex, std::try_to_lock);
  if (!lock) return;
  static const bool is_allowed = are_huge_pages_allowed();
  if (!is_allowed) return;
  TransferCounts::Entry& entry = transfer_counts.count(buffer);
  // After that much traffic, small pages have cost as much as moving will. The address may later
  // belong to fresh pages, so the move is repeated, but ever more rarely.
  const bool pays = entry.transfers >= 4 && entry.transfers * buffer.size() >= (64 << 20);
  const bool is_moving = !entry.to_move.empty();
  if (!is_moving && !(pays && std::has_single_bit(entry.transfers))) return;
  caller.release();
  const Instant deadline = Clock::now() + (blocks && !caller.has_timeout() ? 250ms : 2ms);
  if (!is_moving) {
    const auto first = reinterpret_cast<uintptr_t>(buffer.data());
    entry.to_move = find_movable_pages(first, first + buffer.size());
    entry.moved_bytes = entry.failures_in_a_row = 0;
  }
  move_some_pages(entry, deadline);
}

bool suits_direct_copy(Block buffer) {
  // AMD's cores pass data to each other quickly enough to beat the pinning of small pages.
  if (!is_amd() || buffer.size() <= (32 << 10)) return true;
  if (buffer.size() < kLeastForHugePages) return false;
  const std::unique_lock lock(transfer_counts.mutex, std::try_to_lock);
  const TransferCounts::Entry* entry = lock ? transfer_counts.find(buffer) : nullptr;
  return entry && entry->is_huge;
}

}  // namespace mesh
