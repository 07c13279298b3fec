#include "kernels/strided.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace mesh {
namespace {

struct Axis {
  int64_t size, to, from;
};

// Tiles keep both sides in cache when one of them is transposed. kRun is 0 for a run of any length.
template <size_t kRun>
void copy_plane(std::byte* to, const std::byte* from, Axis inner, Axis outer, size_t run) {
  constexpr int64_t kTile = 32;
  for (int64_t row0 = 0; row0 < outer.size; row0 += kTile) {
    const int64_t rows = std::min(outer.size, row0 + kTile);
    for (int64_t column0 = 0; column0 < inner.size; column0 += kTile) {
      const int64_t columns = std::min(inner.size, column0 + kTile);
      for (int64_t row = row0; row < rows; ++row) {
        for (int64_t column = column0; column < columns; ++column) {
          std::memcpy(to + row * outer.to + column * inner.to,
                      from + row * outer.from + column * inner.from, kRun ? kRun : run);
        }
      }
    }
  }
}

void copy_axes(std::byte* to, const std::byte* from, const Axis* axes, size_t count, size_t run) {
  if (count > 2) {
    const Axis& outer = axes[count - 1];
    for (int64_t i = 0; i < outer.size; ++i) {
      copy_axes(to + i * outer.to, from + i * outer.from, axes, count - 1, run);
    }
    return;
  }
  switch (run) {
    case 1: return copy_plane<1>(to, from, axes[0], axes[1], run);
    case 2: return copy_plane<2>(to, from, axes[0], axes[1], run);
    case 4: return copy_plane<4>(to, from, axes[0], axes[1], run);
    case 8: return copy_plane<8>(to, from, axes[0], axes[1], run);
    default: return copy_plane<0>(to, from, axes[0], axes[1], run);
  }
}

std::vector<Axis> plan(std::vector<Strided::Dimension> dimensions, bool packing) {
  // The tiled plane pairs the densest packed dimension with the densest scattered one.
  if (dimensions.size() > 2) {
    std::sort(dimensions.begin() + 1, dimensions.end(),
              [](auto& a, auto& b) { return std::abs(a.stride) < std::abs(b.stride); });
  }
  std::vector<Axis> axes;
  for (const auto& d : dimensions) {
    axes.push_back(packing ? Axis{d.size, d.packed_stride, d.stride}
                           : Axis{d.size, d.stride, d.packed_stride});
  }
  while (axes.size() < 2) axes.push_back({1, 0, 0});
  return axes;
}

}  // namespace

void Strided::add_outer(int64_t size, int64_t stride) {
  if (size == 1) return;
  if (dimensions_.empty()) {
    const auto run = static_cast<int64_t>(run_);
    if (stride == run) {
      run_ *= size;
    } else {
      dimensions_.push_back({size, stride, run});
    }
    return;
  }
  Dimension& inner = dimensions_.back();
  if (stride == inner.size * inner.stride) {
    inner.size *= size;
  } else {
    dimensions_.push_back({size, stride, inner.size * inner.packed_stride});
  }
}

Block Strided::extent() const {
  int64_t low = 0, high = static_cast<int64_t>(run_);
  for (const Dimension& d : dimensions_) (d.stride < 0 ? low : high) += (d.size - 1) * d.stride;
  return {base_ + low, static_cast<size_t>(high - low)};
}

void Strided::pack(std::byte* packed) const {
  const auto axes = plan(dimensions_, true);
  copy_axes(packed, base_, axes.data(), axes.size(), run_);
}

void Strided::unpack(const std::byte* packed) const {
  const auto axes = plan(dimensions_, false);
  copy_axes(base_, packed, axes.data(), axes.size(), run_);
}

}  // namespace mesh
