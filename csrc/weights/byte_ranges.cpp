#include "weights/byte_ranges.h"

#include <algorithm>

#include "base/bytes.h"

namespace mesh {

void ByteRanges::add(ByteRange first, std::span<const Axis> axes) {
  if (first.bytes == 0) return;
  if (!axes.empty()) {
    for (uint64_t i = 0; i < axes[0].count; ++i)
      add({first.offset + i * axes[0].stride, first.bytes}, axes.subspan(1));
    return;
  }
  const uint64_t begin = round_down(first.offset, kGranule), end = round_up(first.end(), kGranule);
  if (!ranges_.empty() && ranges_.back().offset <= begin && begin <= ranges_.back().end()) {
    ByteRange& last = ranges_.back();
    last.bytes = std::max(last.end(), end) - last.offset;
  } else {
    ranges_.push_back({begin, end - begin});
  }
}

std::vector<ByteRanges> ByteRanges::split(uint64_t chunk_bytes) const {
  std::vector<ByteRange> sorted = ranges_;
  std::ranges::sort(sorted, {}, &ByteRange::offset);
  std::vector<ByteRanges> chunks;
  uint64_t at = 0, chunk_end = 0;
  for (const ByteRange& range : sorted) {
    for (at = std::max(at, range.offset); at < range.end();) {
      if (at >= chunk_end) {
        chunks.emplace_back();
        chunk_end = round_down(at, chunk_bytes) + chunk_bytes;
      }
      const uint64_t end = std::min(range.end(), chunk_end);
      chunks.back().add({at, end - at});
      at = end;
    }
  }
  return chunks;
}

uint64_t ByteRanges::bytes() const {
  uint64_t total = 0;
  for (const ByteRange& range : ranges_) total += range.bytes;
  return total;
}

}  // namespace mesh
