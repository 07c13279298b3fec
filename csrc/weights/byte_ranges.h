#pragma once

#include <span>
#include <vector>

#include "rdma/protocol.h"

namespace mesh {

// The parts of an extent that a reader needs. Hosts keep track of what they have in units of
// kGranule bytes, so each range is widened to those.
class ByteRanges {
 public:
  static constexpr uint64_t kGranule = 64;

  struct Axis {
    uint64_t count, stride;
  };

  // Adds `first`, repeated along each axis.
  void add(ByteRange first, std::span<const Axis> axes = {});
  // Sorts the ranges, and cuts them at the multiples of `chunk_bytes`. No part is empty.
  std::vector<ByteRanges> split(uint64_t chunk_bytes) const;

  const std::vector<ByteRange>& list() const { return ranges_; }
  uint64_t bytes() const;

 private:
  std::vector<ByteRange> ranges_;
};

}  // namespace mesh
