#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mesh {

struct Group {
  uint64_t context;           // The same on all members, and no other group's.
  std::vector<int> ranks;     // The global rank of each member.
  int me;                     // This rank's index in `ranks`.
  mutable bool left = false;  // Guarded by the messenger's lock.

  int size() const { return static_cast<int>(ranks.size()); }
};

}  // namespace mesh
