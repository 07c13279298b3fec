#include "memory/huge_pages.h"

#include <sys/mman.h>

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
    std::vector<uintptr_t> to_move{};  // These huge pages are left in the present pass.
    bool covers_buffer = false;        // Whether that pass leaves at most an eighth on small pages.
    bool is_huge = false;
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

void plan_move(TransferCounts::Entry& entry) {
  const auto first = reinterpret_cast<uintptr_t>(entry.buffer.data());
  const uintptr_t end = first + entry.buffer.size();
  entry.to_move = find_movable_pages(first, end);
  size_t uncovered = entry.buffer.size();
  for (const uintptr_t page : entry.to_move)
    uncovered -= std::min(page + kHugePage, end) - std::max(page, first);
  entry.covers_buffer = uncovered <= entry.buffer.size() / 8;
  entry.is_huge &= entry.covers_buffer;
}

void move_some_pages(TransferCounts::Entry& entry, Duration budget) {
  std::vector<uintptr_t>& pages = entry.to_move;
  for (const Instant end = Clock::now() + budget; !pages.empty() && Clock::now() < end;) {
    const bool has_moved =
        madvise(reinterpret_cast<void*>(pages.back()), kHugePage, kCollapse) == 0;
    has_moved ? pages.pop_back() : pages.clear();
    if (pages.empty()) entry.is_huge = has_moved && entry.covers_buffer;
  }
}

}  // namespace

void note_transfer(Caller& caller, Block buffer, bool blocks) {
  if (buffer.size() < kLeastForHugePages) return;
  // The counts are only advice, so no thread waits for another, nor a forked child for ever.
  std::unique_lock lock(transfer_counts.mutex, std::try_to_lock);
  if (!lock) return;
  static const bool is_allowed = are_huge_pages_allowed();
  if (!is_allowed) return;
  TransferCounts::Entry& entry = transfer_counts.find(buffer);
  // After that much traffic, small pages have cost as much as moving will. The address may later
  // belong to fresh pages, so the move is repeated, but ever more rarely.
  const bool pays = ++entry.transfers >= 4 && entry.transfers * buffer.size() >= (64 << 20);
  const bool is_moving = !entry.to_move.empty();
  if (!is_moving && !(pays && std::has_single_bit(entry.transfers))) return;
  caller.release();
  if (!is_moving) plan_move(entry);
  move_some_pages(entry, blocks && !caller.has_timeout() ? 250ms : 2ms);
}

bool suits_direct_copy(Block buffer) {
  // AMD's cores pass data to each other quickly enough to beat the pinning of small pages.
  if (!is_amd() || (!buffer.empty() && buffer.size() <= (32 << 10))) return true;
  if (buffer.size() < kLeastForHugePages) return false;
  const std::unique_lock lock(transfer_counts.mutex, std::try_to_lock);
  return lock && transfer_counts.find(buffer).is_huge;
}

}  // namespace mesh
