#pragma once

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/bytes.h"

namespace mesh {

// The buffers that make up one message, end to end, as an MPI struct datatype lists them. The
// receiver gets them in one buffer. For a direct copy, it first reads the sender's list.
class GatherList {
 public:
  struct Entry {
    uint64_t address;
    uint64_t end;  // This is an offset within the message.
  };

  GatherList() = default;
  explicit GatherList(size_t count) : entries_(count) {}

  void add(Block buffer) {
    if (!buffer.empty())
      entries_.push_back({reinterpret_cast<uintptr_t>(buffer.data()), bytes() + buffer.size()});
  }

  size_t count() const { return entries_.size(); }
  size_t bytes() const { return entries_.empty() ? 0 : entries_.back().end; }
  Block table() { return std::as_writable_bytes(std::span(entries_)); }

  // The rest of the buffer in which this offset lies, or nothing if the list ends before it.
  Block from(size_t offset) const {
    const auto entry = std::ranges::upper_bound(entries_, offset, {}, &Entry::end);
    if (entry == entries_.end() || entry->end <= offset) return {};
    const uint64_t start = entry == entries_.begin() ? 0 : entry[-1].end;
    return {reinterpret_cast<std::byte*>(entry->address + offset - start), entry->end - offset};
  }

  // The buffer that holds more than half of the message, or nothing if none does.
  Block main_buffer() const {
    const auto entry = std::ranges::upper_bound(entries_, bytes() / 2, {}, &Entry::end);
    const Block buffer = from(entry == entries_.begin() ? 0 : entry[-1].end);
    return buffer.size() > bytes() / 2 ? buffer : Block{};
  }

  // Calls `copy(offset, part)` for the parts of a range, until that returns an errno.
  template <class Copy>
  int for_each(size_t offset, size_t bytes, Copy copy) const {
    for (const size_t end = offset + bytes; offset < end;) {
      const Block part = clip(from(offset), 0, end - offset);
      if (const int code = part.empty() ? EFAULT : copy(offset, part)) return code;
      offset += part.size();
    }
    return 0;
  }

 private:
  std::vector<Entry> entries_;
};

}  // namespace mesh
