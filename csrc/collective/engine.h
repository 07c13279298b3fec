#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "collective/gpu/gpu_transport.h"
#include "runtime/messenger.h"

namespace mesh {

class Communicator;
class JobMonitor;

// One rank's part in one world, from init() to shutdown(). It owns the other parts.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  struct GpuOptions {
    GpuReduce reduce_in_torch{};
    std::string kernel_file{};  // This has the fused reduce kernel, if there is one.
  };

  // Waits for nobody. Other ranks connect through `listeners`.
  Engine(World world, std::vector<Descriptor> listeners, const Settings& settings, GpuOptions gpu);
  ~Engine();

  // Waits until the ranks before and after this one are connected, after which the end of any rank
  // is noticed. Returns those that are still missing at the caller's timeout.
  std::vector<int> await_neighbours(Caller& caller);
  // Connects a rank of this host, and waits until both know which routes are open.
  std::shared_ptr<ShmConnection> await_local(Caller& caller, int rank);

  // Waits for nobody. The engine keeps the communicator until it is closed.
  std::shared_ptr<Communicator> open(uint64_t context, std::vector<int> ranks, Duration timeout);
  // Lets the group's pending work finish, as far as the caller's timeout allows, and leaves it.
  void close(Communicator& communicator, Caller& caller);
  // Does the same for all groups and messages. Returns a warning for each kind of dropped work.
  std::vector<std::string> shutdown(Caller& caller, PeerState own_state);

  // Waits for what the stream has so far. Throws if a collective among that was cut short.
  void confirm_gpu_results(Caller& caller, GpuStream stream);

  // This rank leaves the scope unfinished. runtime/cancellation.h says what follows.
  void cancel(const ScopePtr& scope, const std::string& reason);
  bool is_cancelled(uint64_t scope);
  // Says that a process has left the scope, and will not tell this engine by itself.
  void note_left(const CancelScope& scope, uint64_t process);
  // Returns how often the name has been used, once cancelled scopes have wound down.
  uint32_t count_name(Caller& caller, uint64_t name, bool advance);

  const World& world() const { return peers_.world(); }
  int rank() const { return world().rank; }
  int world_size() const { return world().size(); }
  int host_of(int rank) const { return world().peers[rank].host; }
  const Settings& settings() const { return settings_; }
  PeerTable& peers() { return peers_; }
  Arena& arena() { return *peers_.endpoint().arena(); }
  GpuTransport& gpu() { return gpu_; }
  Progress& progress() { return progress_; }
  Messenger& messenger() { return messenger_; }

 private:
  RankStatus* find_status(int rank, bool may_connect);
  FrameCounts count_remote_frames();

  const Settings settings_;
  PeerTable peers_;
  const std::unique_ptr<Arena::Allocation> status_;
  Monitor monitor_;
  std::unique_ptr<JobMonitor> job_monitor_;  // A job of one host has none.
  GpuTransport gpu_;
  Runtime runtime_;
  Progress progress_;
  Messenger messenger_;

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Communicator>> communicators_;
  bool shut_down_ = false;
};

}  // namespace mesh
