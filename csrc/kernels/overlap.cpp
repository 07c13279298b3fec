#include "kernels/overlap.h"

#include <algorithm>
#include <numeric>

namespace mesh {
namespace {

// The address of each run of bytes, in ascending order.
std::vector<intptr_t> sorted_runs(const Strided& array) {
  std::vector<intptr_t> starts{reinterpret_cast<intptr_t>(array.base())};
  for (const Strided::Dimension& dimension : array.dimensions()) {
    const size_t inner = starts.size();
    for (int64_t index = 1; index < dimension.size && dimension.stride != 0; ++index) {
      for (size_t i = 0; i < inner; ++i) starts.push_back(starts[i] + index * dimension.stride);
    }
  }
  std::ranges::sort(starts);
  return starts;
}

// True for slices of one array along an inner dimension: all their runs repeat with one period,
// and take different parts of it.
bool take_turns(const Strided& a, const Strided& b) {
  int64_t period = 0;
  for (const Strided* array : {&a, &b}) {
    for (const auto& dimension : array->dimensions()) period = std::gcd(period, dimension.stride);
  }
  if (period == 0) return false;
  const int64_t distance =
      reinterpret_cast<intptr_t>(b.base()) - reinterpret_cast<intptr_t>(a.base());
  const auto shift = static_cast<size_t>((distance % period + period) % period);
  return a.run() <= shift && shift + b.run() <= static_cast<size_t>(period);
}

}  // namespace

bool overlaps_itself(const Strided& array) {
  std::vector<Strided::Dimension> dimensions = array.dimensions();
  std::ranges::sort(dimensions, {}, [](const auto& d) { return std::abs(d.stride); });
  auto spanned = static_cast<int64_t>(array.run());
  bool nested = true;
  for (const Strided::Dimension& dimension : dimensions) {
    if (dimension.stride == 0) return true;
    nested &= std::abs(dimension.stride) >= spanned;
    spanned += (dimension.size - 1) * std::abs(dimension.stride);
  }
  if (nested) return false;
  const std::vector<intptr_t> starts = sorted_runs(array);
  const auto too_close = [&](intptr_t a, intptr_t b) { return size_t(b - a) < array.run(); };
  return std::ranges::adjacent_find(starts, too_close) != starts.end();
}

bool overlap(const Strided& a, const Strided& b) {
  if (!overlap(a.extent(), b.extent()) || take_turns(a, b)) return false;
  const std::vector<intptr_t> of_a = sorted_runs(a), of_b = sorted_runs(b);
  for (size_t i = 0, j = 0; i < of_a.size() && j < of_b.size();) {
    const bool a_first = of_a[i] <= of_b[j];
    if (size_t(std::abs(of_b[j] - of_a[i])) < (a_first ? a : b).run()) return true;
    ++(a_first ? i : j);
  }
  return false;
}

void find_overlaps(std::span<const Strided> arrays,
                   const std::function<bool(size_t, size_t)>& matters,
                   const std::function<void(size_t, size_t)>& found) {
  std::vector<std::pair<Block, size_t>> by_start;
  by_start.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i].run() != 0) by_start.emplace_back(arrays[i].extent(), i);
  }
  std::ranges::sort(by_start, {}, [](const auto& entry) { return entry.first.data(); });
  for (auto first = by_start.begin(); first != by_start.end(); ++first) {
    for (auto next = first + 1; next != by_start.end() && overlap(first->first, next->first);
         ++next) {
      const auto [low, high] = std::minmax(first->second, next->second);
      if (matters(low, high) && overlap(arrays[low], arrays[high])) found(low, high);
    }
  }
}

}  // namespace mesh
