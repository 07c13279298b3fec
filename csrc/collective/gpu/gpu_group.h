#pragma once

#include <deque>

#include "collective/engine.h"
#include "collective/gpu/route.h"
#include "collective/hierarchical/hierarchical.h"

namespace mesh {

// One group's collectives on GPUs. It has the members agree on the host, chooses the route, and
// watches over the work that is enqueued.
//
// A call returns before the GPU has run it. If a member then dies, or the timeout passes, a thread
// lets the streams go on, says that the results are void, and has every later call raise.
class GpuGroup {
 public:
  GpuGroup(GroupControl& control, Engine& engine, Workspace& workspace,
           std::optional<Hierarchical>& hierarchical);

  void run(Caller& caller, const Collective& call);
  void require_intact() const {
    if (failed_.load(std::memory_order_acquire)) throw_failure();
  }
  bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  bool is_busy() const;
  // Null before the first call.
  const char* route_name() const;

  // Waits until the GPU has finished, and the other members need nothing more from this process.
  void finish(Caller& caller);
  // Cuts short what is left, and starts afresh.
  void reset();

 private:
  class HostRound;
  struct Operation {
    uint32_t number;
    Signature signature;
    Instant deadline;
  };
  // How far the GPU has got. The watcher reads it from memory, because a call of the driver's could
  // block behind the very work that it has to free.
  struct Completion;

  [[noreturn]] void throw_failure() const;
  std::unique_ptr<GpuRoute> choose_route(GpuCall& gpu_call);
  void launch(GpuCall& gpu_call);
  bool watch();
  void retire_finished();
  std::optional<Error> find_failure(const Operation& oldest);
  void cut_short(const Signature& call, const Error& cause);

  const Group& group_;
  GroupControl& control_;
  Engine& engine_;
  Workspace& workspace_;
  std::optional<Hierarchical>& hierarchical_;

  mutable std::mutex mutex_;
  std::unique_ptr<GpuRoute> route_;
  std::shared_ptr<Completion> completion_;
  std::deque<Operation> in_flight_;
  std::optional<Error> failure_;
  std::atomic<bool> failed_{false};
  // These belong to the watching thread.
  Instant next_look_{};
  Instant abandoned_since_ = kNever;
  ProgressThread watcher_;
};

}  // namespace mesh
