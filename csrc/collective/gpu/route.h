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

  // The same for anything. It takes a message for each pair, so it is for setting up.
  template <class Plain>
  std::vector<Plain> share(const Plain& own) {
    std::vector<Plain> all(group.size(), own);
    std::vector<GroupControl::Swap> swaps;
    for (int member = 0; member < group.size(); ++member) {
      if (member != group.me)
        swaps.push_back({group.ranks[member], bytes_of(all[group.me]), bytes_of(all[member])});
    }
    control.swap(caller, call.signature, kBlockTag, swaps);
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

// The blocks of a collective that only moves data. They are empty where nothing goes.
inline Block block_for(const Collective& call, const Group& group, int member) {
  if (call.inputs.empty() || (call.signature.kind == Kind::gather && member != call.signature.root))
    return {};
  return call.inputs[std::ssize(call.inputs) == group.size() ? member : 0];
}

inline Block block_from(const Collective& call, const Group& group, int member) {
  if (std::ssize(call.outputs) == group.size()) return call.outputs[member];
  return !call.outputs.empty() && member == call.signature.root ? call.outputs[0] : Block{};
}

}  // namespace mesh
