#pragma once

#include <functional>
#include <span>

#include "kernels/strided.h"

namespace mesh {

// These are exact: arrays that are interleaved, such as the columns of a matrix, do not overlap.

// Whether two elements share memory, as after expand() or unfold().
bool overlaps_itself(const Strided& array);
bool overlap(const Strided& a, const Strided& b);

// Calls `found` with the indices of each pair of arrays that overlap, the lower index first.
// Pairs for which `matters` is false are not examined.
void find_overlaps(std::span<const Strided> arrays,
                   const std::function<bool(size_t, size_t)>& matters,
                   const std::function<void(size_t, size_t)>& found);

}  // namespace mesh
