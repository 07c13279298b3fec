#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mesh {

struct Group {
  uint64_t context;        // The same on all members, and no other group's.
  std::vector<int> ranks;  // The global rank of each member.
  int me;                  // This rank's index in `ranks`.
  // The engine's lock guards these.
  mutable bool left = false;
  mutable uint32_t generation = 0;  // It rises when the group is renewed after a cancellation.

  int size() const { return static_cast<int>(ranks.size()); }
};

}  // namespace mesh
