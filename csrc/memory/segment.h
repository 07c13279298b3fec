#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <memory>
#include <mutex>
#include <optional>

#include "base/bytes.h"
#include "base/descriptor.h"

namespace mesh {

// A sparse memfd, ours or a peer's, mapped on demand.
//
// The file is cut into zones that double in size, and nothing lies across two. So one descriptor,
// passed once, serves all later allocations, and an offset becomes a pointer with one table
// look-up.
class Segment {
 public:
  static constexpr int kZones = 20;
  static constexpr uint64_t zone_bytes(int zone) { return kFirstZone << zone; }
  static constexpr uint64_t zone_start(int zone) { return zone_bytes(zone) - kFirstZone; }
  static constexpr int zone_of(uint64_t offset) {
    return std::bit_width(offset / kFirstZone + 1) - 1;
  }

  // Shares one descriptor and one mapping among all the connections to the file's owner.
  static std::shared_ptr<Segment> of_peer(Descriptor file);

  explicit Segment(Descriptor file) : file_(std::move(file)) {}
  Segment(const Segment&) = delete;
  ~Segment();

  int fd() const { return file_.get(); }

  // Throws if the range is not inside the file, so offsets from a peer are safe to pass.
  std::byte* at(uint64_t offset, size_t bytes);
  // The offset of a block, if it lies in this segment.
  std::optional<uint64_t> find(Block block) const;

 private:
  static constexpr uint64_t kFirstZone = 16 << 20;

  std::byte* map(int zone);

  Descriptor file_;
  std::mutex mutex_;
  std::array<std::atomic<std::byte*>, kZones> zones_{};
  std::atomic<int> zones_in_use_{0};
};

}  // namespace mesh
