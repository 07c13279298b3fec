#pragma once

#include <cstdint>

#include "base/clock.h"

namespace mesh {

// Sizes that choose a route or an algorithm. All ranks of a job must agree on them.
// The defaults and meanings are in mesh/_settings.py.
struct Tuning {
  uint64_t ring_bytes;
  uint64_t eager_bytes;
  uint64_t frame_bytes;
  uint64_t chunk_bytes;
  uint64_t stage_bytes;
  uint64_t slice_bytes;
  uint64_t direct_bytes;
  uint64_t shared_bytes;
  uint64_t network_bytes;
  uint64_t bucket_bytes;
  uint64_t gpu_piece_bytes;
  uint64_t gpu_stage_bytes;
  uint64_t gpu_bucket_bytes;
  uint64_t piggyback_bytes;
  uint64_t network_piece_bytes;
};

inline constexpr size_t kMostLocalRanks = 256;
// Asynchronous messages under way on a rank, and asynchronous collectives in a group.
inline constexpr size_t kMostPending = 1 << 18;

struct Settings {
  Tuning tuning;
  uint64_t buffer_limit;
  Duration warn_after;
  bool direct_copy;
  bool agree_between_hosts;
  bool cuda_ipc;
  bool crowded;      // This host has more ranks than usable cores.
  bool ucx = false;  // Frames to other hosts go over UCX, and not over the TCP socket.
};

}  // namespace mesh
