#pragma once

#include <algorithm>

#include "collective/group_control.h"

namespace mesh {

// The hosts of a group's members, during one collective on their GPUs.
class GpuCall {
 public:
  GpuCall(GroupControl& control, Caller& caller, const Collective& call)
      : group(control.group()), control(control), caller(caller), call(call) {}

  // Waits for every member's `own`.
  virtual std::span<const Signature> gather(const Signature& own) = 0;

  // The same for anything. On one host it takes a message for each pair, so it is for setting up.
  template <class Plain>
  std::vector<Plain> share(const Plain& own) {
    std::vector<Plain> all(group.size(), own);
    fill_in_others(std::as_writable_bytes(std::span(all)));
    return all;
  }

  // Runs `step`. If it fails on any member, all throw its reason.
  void together(FunctionRef<void> step);
  // Waits for something that the GPU or NCCL does.
  void poll_until(FunctionRef<bool> ready);

  const Group& group;
  GroupControl& control;
  Caller& caller;
  const Collective& call;
  size_t largest_block = 0;  // Of all members, once they have agreed.

 protected:
  ~GpuCall() = default;

  // `all` has an equal part for each member.
  virtual void fill_in_others(Block all) = 0;
};

// How a group's collectives move data between GPUs.
class GpuRoute {
 public:
  virtual ~GpuRoute() = default;

  virtual const char* name() const = 0;
  // Enqueues the call on its stream.
  virtual void run(GpuCall& gpu_call) = 0;
  // Whether the other members no longer depend on this process.
  virtual bool is_flushed() = 0;
  // Hands the memory to Gpu::retire. It is in use until `is_idle`.
  virtual void retire(std::function<bool()> is_idle) = 0;

  // The rest may be called on any thread, also during run().
  // Throws if what was enqueued cannot be trusted.
  virtual void check() = 0;
  // Lets the streams go on, with or without their data.
  virtual void cut_short() = 0;
  // Whether enqueued work may wait for a launch that a member has yet to make.
  virtual bool runs_ahead_of_members() const = 0;
};

}  // namespace mesh
