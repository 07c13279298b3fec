#include "weights/extent.h"

#include <unistd.h>

#include <bit>

#include "base/error.h"

namespace mesh {
namespace {

constexpr uint64_t kBytesPerWord = 64 * ByteRanges::kGranule;
constexpr uint64_t kFileViewBytes = 256 << 20;
// Offsets are never used twice, so the page tables of old views would only grow.
constexpr Duration kFileViewLife = 60s;

}  // namespace

uint64_t Extent::span(uint64_t bytes) {
  // This is the largest page size that Linux uses, and the hosts of a store may differ in it.
  constexpr uint64_t kAlignment = 64 << 10;
  return round_up(bytes + (1 + divide_up(bytes, kBytesPerWord)) * sizeof(uint64_t), kAlignment);
}

Extent::Extent(const Descriptor& file, uint64_t offset, uint64_t bytes) : bytes_(bytes) {
  const uint64_t end = offset + span(bytes);
  // The seal refuses the call if another process has made the file longer meanwhile.
  if (size_of_file(file) < end && ftruncate(file.get(), static_cast<off_t>(end)) != 0 &&
      errno != EPERM)
    fail_system("grow shared memory");
  mapping_ = Mapping::of_range(file, offset, span(bytes));
}

uint64_t Extent::stamp() const { return std::atomic_ref(*trailer()).load(); }

void Extent::reset(uint64_t stamp) {
  // A process that dies in here leaves the stamp 0, which no version has.
  std::atomic_ref(*trailer()).store(0);
  std::memset(trailer() + 1, 0, divide_up(bytes_, kBytesPerWord) * sizeof(uint64_t));
  std::atomic_ref(*trailer()).store(stamp);
}

// Calls `visit` with each word of the bitmap, the bits of the ranges in it, and its first offset.
template <class Visit>
void Extent::for_each_word(const ByteRanges& ranges, Visit visit) const {
  for (const ByteRange& range : ranges.list()) {
    if (range.end() > bytes_) fail(Failure::bad_value, "a range lies outside its extent");
    for (uint64_t at = range.offset; at < range.end();) {
      const uint64_t base = round_down(at, kBytesPerWord);
      const uint64_t end = std::min(range.end(), base + kBytesPerWord);
      const uint64_t bits = ~uint64_t{0} >> (64 - (end - at) / ByteRanges::kGranule);
      visit(std::atomic_ref(trailer()[1 + base / kBytesPerWord]),
            bits << (at - base) / ByteRanges::kGranule, base);
      at = end;
    }
  }
}

ByteRanges Extent::missing(const ByteRanges& wanted) const {
  ByteRanges absent;
  for_each_word(wanted, [&](std::atomic_ref<uint64_t> word, uint64_t mask, uint64_t base) {
    for (uint64_t bits = mask & ~word.load(std::memory_order_acquire); bits != 0;) {
      const int first = std::countr_zero(bits), count = std::countr_one(bits >> first);
      absent.add({base + first * ByteRanges::kGranule, count * ByteRanges::kGranule});
      bits &= bits + (uint64_t{1} << first);  // The carry clears this run of ones.
    }
  });
  return absent;
}

void Extent::mark_present(const ByteRanges& ranges) {
  for_each_word(ranges, [](std::atomic_ref<uint64_t> word, uint64_t mask, uint64_t) {
    word.fetch_or(mask, std::memory_order_release);
  });
}

Block FileWindow::at(uint64_t offset, size_t bytes) {
  const uint64_t base = round_down(offset, kFileViewBytes);
  const Instant now = Clock::now();
  auto found = views_.find(base);
  if (found == views_.end()) {
    std::erase_if(views_, [&](auto& view) { return now - view.second.last_use > kFileViewLife; });
    found = views_.emplace(base, View{Mapping::of_range(*file_, base, kFileViewBytes), now}).first;
  }
  found->second.last_use = now;
  return clip({found->second.mapping.data(), kFileViewBytes}, offset - base, bytes);
}

}  // namespace mesh
