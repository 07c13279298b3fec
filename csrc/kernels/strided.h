#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/bytes.h"

namespace mesh {

// Elements scattered in memory, and their copy to and from row-major order.
class Strided {
 public:
  Strided(std::byte* base, size_t element_bytes) : base_(base), run_(element_bytes) {}

  // Adds the next dimension, innermost first. The stride is in bytes and may be negative.
  void add_outer(int64_t size, int64_t stride);

  void pack(std::byte* packed) const;
  void unpack(const std::byte* packed) const;

  struct Dimension {
    int64_t size, stride, packed_stride;
  };

  std::byte* base() const { return base_; }
  size_t run() const { return run_; }
  const std::vector<Dimension>& dimensions() const { return dimensions_; }
  // From the lowest byte of any element to the highest.
  Block extent() const;

 private:
  std::byte* base_;
  size_t run_;                         // Bytes that lie together.
  std::vector<Dimension> dimensions_;  // Innermost first.
};

}  // namespace mesh
