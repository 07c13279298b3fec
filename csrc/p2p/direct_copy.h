#pragma once

#include <algorithm>
#include <system_error>

#include "base/settings.h"
#include "transport/frame.h"

namespace mesh {

// How both sides cut a direct copy into chunks: at least two, so that each can take one.
struct Chunks {
  Chunks(uint64_t total, const Tuning& tuning)
      : bytes(std::min(tuning.chunk_bytes, round_up(total / 2 + 1, kCacheLine))),
        count(divide_up(total, bytes)) {}

  uint64_t bytes;
  uint64_t count;
};

inline Error direct_copy_error(int peer, int code) {
  return Error(Failure::other,
               concat("could not copy from the memory of rank ", peer, ": ",
                      std::generic_category().message(code),
                      ". If this process may not do that, set MESH_DIRECT_COPY=0"),
               peer);
}

}  // namespace mesh
