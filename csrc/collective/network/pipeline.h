#pragma once

#include <array>
#include <cstddef>

namespace mesh {

// While one chunk of a large collective is being reduced, the next is on the network.
inline constexpr size_t kChunksInFlight = 2;

// Takes the chunks through their steps. `begin(slot, chunk)` starts a chunk's first step, and
// `advance(slot)` returns false after its last. The order depends on no timing, so it is the same
// on all hosts.
template <class Begin, class Advance>
void run_pipeline(size_t chunks, Begin begin, Advance advance) {
  std::array<bool, kChunksInFlight> is_busy{};
  for (size_t begun = 0, ended = 0, slot = 0; ended < chunks; slot = (slot + 1) % kChunksInFlight) {
    if (is_busy[slot] && !advance(slot)) is_busy[slot] = false, ++ended;
    if (!is_busy[slot] && begun < chunks) is_busy[slot] = true, begin(slot, begun++);
  }
}

}  // namespace mesh
