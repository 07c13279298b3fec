#pragma once

#include <algorithm>

#include "collective/group_control.h"
#include "device/nccl/launch_order.h"

namespace mesh {

// What a member posts beside its signature, so that one rendezvous settles all that a launch needs.
struct LaunchInfo {
  void merge(const LaunchInfo& other);

  uint64_t turn = 0;  // The highest proposal for the launch order.
  // When the members arrived, in microseconds of their wall clocks.
  int64_t first_arrival = 0, last_arrival = 0;
  uint32_t fill = 0;  // Over CUDA IPC, what the member's counter says once its buffer is filled.
  bool all_propose = false;
  bool all_in_one_buffer = false;  // Members whose blocks lie differently must make one NCCL call.
  bool any_captures = false, all_capture = false;
};

// The hosts of a group's members, during one launch of collectives on their GPUs.
class GpuCall {
 public:
  GpuCall(GroupControl& control, Caller& caller, std::span<const Collective> calls);

  // Posts `own`, and waits for every member's. Throws on all of them if their calls differ.
  virtual void rendezvous() = 0;
  // What a member has posted in the latest rendezvous. Only for a group on one host.
  virtual LaunchInfo posted_by(int member) const = 0;

  // Gathers anything. On one host it takes a message for each pair, so it is for setting up.
  template <class Plain>
  std::vector<Plain> share(const Plain& mine) {
    std::vector<Plain> everyones(group.size(), mine);
    fill_in_others(std::as_writable_bytes(std::span(everyones)));
    return everyones;
  }

  // Runs `step`. If it fails on any member, all throw its reason.
  void together(FunctionRef<void> step);
  // Throws an error that every member is known to find, which leaves them in step.
  [[noreturn]] void refuse(const std::string& reason) const;

  const Group& group;
  GroupControl& control;
  Caller& caller;
  const std::span<const Collective> calls;  // There are several if they were coalesced.
  const Signature signature;                // It stands for all of them.
  const GpuStream stream;

  LaunchInfo own;
  LaunchInfo all;            // Without a rendezvous, this is the member's own.
  size_t largest_block = 0;  // Of all members, after a rendezvous.
  bool is_prepared = false;  // The first rendezvous came after GpuRoute::prepare().
  std::optional<LaunchOrder::Turn> turn;

 protected:
  ~GpuCall() = default;

  // `everyones` has an equal part for each member.
  virtual void fill_in_others(Block everyones) = 0;
};

// How a group's collectives move data between GPUs.
class GpuRoute {
 public:
  virtual ~GpuRoute() = default;

  virtual const char* name() const = 0;
  // Does what can come before the rendezvous, which may yet refuse the call.
  virtual void prepare(GpuCall& gpu_call) = 0;
  // Enqueues the call on its stream.
  virtual void run(GpuCall& gpu_call) = 0;
  // Begins the orderly end. Returns whether the other members no longer depend on this process.
  virtual bool flush() = 0;
  // Hands the memory to Gpu::retire. It is in use until `is_idle`.
  virtual void retire(std::function<bool()> is_idle) = 0;

  // The rest may be called on any thread, also during run().
  // Throws if what was enqueued cannot be trusted.
  virtual void check() = 0;
  // Has check() throw on the other members, where the route can do that by itself.
  virtual void mark_void() {}
  // Lets the streams go on after this delay, with or without their data. Only a route that runs
  // ahead of its members can wait.
  virtual void cut_short(Duration delay) = 0;
  // Whether the GPUs wait for each other by themselves. A launch then needs no rendezvous, can be
  // captured, and may wait for one that a member has yet to make.
  virtual bool runs_ahead_of_members() const = 0;
};

}  // namespace mesh
