#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/messenger.h"
#include "net/bridge.h"
#include "net/link.h"
#include "shm/host.h"

namespace mesh {

class Communicator;

// One rank's part in one world, from init() to shutdown().
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  struct Wiring {
    std::vector<int> hosts;             // A number for each rank's host.
    std::map<int, Descriptor> sockets;  // To each other rank: a Unix one on this host, else TCP.
    BridgeFactory make_bridge;
    uint64_t job = 0;  // Tells jobs apart in `mesh status`.
  };

  Engine(int rank, Wiring wiring, const Settings& settings, Caller& caller);

  // Waits for nobody. The engine keeps the communicator until it is closed.
  std::shared_ptr<Communicator> open(uint64_t context, std::vector<int> ranks, Duration timeout);
  // Lets the group's pending work finish, for as long as the caller's timeout allows, and leaves
  // it.
  void close(Communicator& communicator, Caller& caller);
  // The same for all groups and messages. Returns a warning for each kind of thing that was
  // dropped.
  std::vector<std::string> shutdown(Caller& caller, Fate fate);

  int rank() const { return rank_; }
  int world_size() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return hosts_[rank]; }
  const std::shared_ptr<Doorbell>& doorbell() const { return doorbell_; }
  const Host& host() const { return host_; }
  Messenger& messenger() const { return *messenger_; }

  const BridgeFactory make_bridge;

 private:
  const int rank_;
  const std::vector<int> hosts_;
  Host host_;
  const std::shared_ptr<Doorbell> doorbell_;
  std::unique_ptr<LinkPump> pump_;
  std::shared_ptr<Messenger> messenger_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Communicator>> communicators_;
  bool shut_down_ = false;
};

}  // namespace mesh
