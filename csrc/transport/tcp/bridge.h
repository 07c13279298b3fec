#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/group.h"

namespace mesh {

// Moves the bytes of collectives between hosts, one rank acting for each. torch's Gloo does it.
//
// A transfer cannot be cancelled, so it holds on to `owner`, which keeps its buffers alive. It
// calls `done` on any thread.
class Bridge {
 public:
  using Done = std::function<void(std::exception_ptr)>;

  virtual ~Bridge() = default;

  // The parts of both buffers lie one after another, by host.
  virtual void all_to_all(std::shared_ptr<void> owner, Block outgoing,
                          std::vector<int64_t> outgoing_sizes, Block incoming,
                          std::vector<int64_t> incoming_sizes, Done done) = 0;
  virtual void broadcast(std::shared_ptr<void> owner, Block data, int root_host, Done done) = 0;
};

// Gives every leader's text, by host. All leaders must call it together.
using Introduce = std::function<std::vector<std::string>(std::string)>;

// Called at the same point by all the ranks of `leaders`. `introduce` works only during the call.
using BridgeFactory =
    std::function<std::unique_ptr<Bridge>(const Group& leaders, const Introduce& introduce)>;

}  // namespace mesh
