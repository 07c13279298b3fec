#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "collective/gpu/gpu_transport.h"
#include "runtime/messenger.h"
#include "transport/shm/host.h"
#include "transport/tcp/bridge.h"
#include "transport/tcp/tcp_connection.h"

namespace mesh {

class Communicator;

// One rank's part in one world, from init() to shutdown().
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  struct Wiring {
    std::vector<int> hosts;             // A number for each rank's host.
    std::map<int, Descriptor> sockets;  // To each other rank: a Unix one on this host, else TCP.
    BridgeFactory make_bridge;
    GpuReduce reduce_in_torch{};
    std::string gpu_kernel{};  // The file of the fused reduce kernel, if there is one.
    uint64_t job = 0;          // Tells jobs apart in `mesh status`.
  };

  Engine(int rank, Wiring wiring, const Settings& settings, Caller& caller);

  // Waits for nobody. The engine keeps the communicator until it is closed.
  std::shared_ptr<Communicator> open(uint64_t context, std::vector<int> ranks, Duration timeout);
  // Lets the group's pending work finish, for as long as the caller's timeout allows, and leaves
  // it.
  void close(Communicator& communicator, Caller& caller);
  // The same for all groups and messages. Returns a warning for each kind of thing that was
  // dropped.
  std::vector<std::string> shutdown(Caller& caller, PeerState fate);

  // After an actor call has failed on this rank. While the engine is held, new calls wait.
  void hold(bool held);
  void await_release(Caller& caller) {
    if (held_.load(std::memory_order_acquire)) wait_while_held(caller);
  }
  bool has_jobs_of(uint16_t call);
  // Ends what the call left pending among `participants`. Returns the groups that are out of step.
  std::vector<Group> wind_down(uint16_t call, const std::set<int>& participants, Caller& caller);
  // Once all participants have wound down: drops the call's messages, and renews these groups.
  void recover(uint16_t call, const std::vector<uint64_t>& contexts);

  int rank() const { return rank_; }
  int world_size() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return hosts_[rank]; }
  const std::shared_ptr<Doorbell>& doorbell() const { return doorbell_; }
  const Host& host() const { return host_; }
  GpuTransport& gpu() const { return *gpu_; }
  Messenger& messenger() const { return *messenger_; }

  const BridgeFactory make_bridge;

 private:
  void wait_while_held(Caller& caller);
  std::map<uint64_t, std::shared_ptr<Communicator>> open_groups();

  const int rank_;
  const std::vector<int> hosts_;
  Host host_;
  const std::shared_ptr<Doorbell> doorbell_;
  const std::shared_ptr<GpuTransport> gpu_;
  std::atomic<bool> held_{false};
  std::unique_ptr<TcpPump> pump_;
  std::shared_ptr<Messenger> messenger_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Communicator>> communicators_;
  bool shut_down_ = false;
};

}  // namespace mesh
