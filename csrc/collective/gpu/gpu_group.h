#pragma once

#include "collective/engine.h"
#include "collective/gpu/gpu_watchdog.h"
#include "collective/hierarchical/hierarchical.h"

namespace mesh {

// One group's collectives on GPUs. It has the members agree on the host, chooses the route, and
// hands what is enqueued to the watchdog. A call returns before the GPU has run it.
class GpuGroup {
 public:
  GpuGroup(GroupControl& control, Engine& engine, Workspace& workspace,
           std::optional<Hierarchical>& hierarchical);

  // Several calls become one launch, where the route can do that.
  void run(Caller& caller, std::span<const Collective> calls);
  // Throws unless the work that has ended on the GPU is valid.
  void await_verdict(Caller& caller, const Signature& call);
  bool has_judged_ended_work() { return watchdog_.has_judged_ended_work(); }
  void require_intact() const { watchdog_.require_intact(); }
  std::shared_ptr<const VoidResults> verdict() const { return watchdog_.verdict(); }
  bool has_failed() const { return watchdog_.has_failed(); }
  bool is_busy() const { return watchdog_.is_busy(); }
  bool has_graphs() const { return watchdog_.has_graphs(); }
  // Null before the first call.
  const char* route_name() const { return route_name_.load(); }
  // How often the members' hosts have waited for each other, apart from setting up.
  uint64_t rendezvous_count() const { return rendezvous_count_.load(std::memory_order_relaxed); }

  // Waits until the GPU has finished, and the other members need nothing more from this process.
  void finish(Caller& caller);
  // Cuts short what is left, and starts afresh.
  void reset();

 private:
  class HostRound;

  // Returns the earliest time at which a member can have launched the call.
  Instant agree(GpuCall& gpu_call, bool has_data);
  void set_up(GpuCall& gpu_call);
  std::unique_ptr<GpuRoute> choose_route(GpuCall& gpu_call);
  void capture(GpuCall& gpu_call);

  const Group& group_;
  GroupControl& control_;
  Engine& engine_;
  Workspace& workspace_;
  std::optional<Hierarchical>& hierarchical_;

  std::unique_ptr<GpuRoute> route_;
  std::atomic<const char*> route_name_{nullptr};
  std::atomic<uint64_t> rendezvous_count_{0};
  GpuWatchdog watchdog_;
};

}  // namespace mesh
