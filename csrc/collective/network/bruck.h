#pragma once

#include "collective/network/network.h"
#include "collective/network/segments.h"

namespace mesh {

// Bruck's all-gather among the leaders, for any number of them. It takes the steps of
// RecursiveHalving backwards, so both use the same connections.
class BruckAllGather {
 public:
  explicit BruckAllGather(Network& network)
      : hosts_(network.hosts), transfers_(network.call, kLeaderTag) {}

  // Starts the first step. This host's block is only read, and the others are filled.
  void begin(const Segments& segments);
  // Finishes a step, and starts the next. Returns false if there is none.
  bool advance();

  void run(const Segments& segments) {
    for (begin(segments); advance();) {
    }
  }

 private:
  void start_step();

  const HostMap& hosts_;
  Transfers transfers_;
  const Segments* segments_ = nullptr;
  int steps_left_ = 0;
};

}  // namespace mesh
