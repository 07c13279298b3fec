#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mesh {

struct Group {
  uint64_t context;        // The same on all members, and no other group's.
  std::vector<int> ranks;  // The global rank of each member.
  int me;                  // This rank's index in `ranks`.
  // Guarded by the messenger's lock.
  mutable bool left = false;
  mutable uint16_t renewals = 0;  // How often its members have put it back in step.

  int size() const { return static_cast<int>(ranks.size()); }
};

}  // namespace mesh
