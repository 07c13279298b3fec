#pragma once

#include "collective/network/host_map.h"

namespace mesh {

// A block for each host.
struct Segments {
  // Calls `visit(distance, block)` with each message that moves the blocks of the hosts at the
  // distances [first, end) from this one. The distance is that of the message's first host.
  template <class Visit>
  void for_each_message(const HostMap& hosts, int first, int end, Visit visit) const {
    while (first < end) {
      const int start = first;
      Block message = blocks[hosts.at(first)];
      for (++first; are_adjacent && first < end && hosts.at(first) != 0; ++first)
        message = {message.data(), message.size() + blocks[hosts.at(first)].size()};
      if (!message.empty()) visit(start, message);
    }
  }

  std::vector<Block> blocks;
  // Each block begins where the one before it ends. This must be the same on all hosts.
  bool are_adjacent = false;
};

}  // namespace mesh
