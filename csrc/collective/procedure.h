#pragma once

#include "base/function_ref.h"
#include "collective/collective.h"
#include "p2p/work.h"

namespace mesh {

class GroupRunner;

// Runs the collectives of a procedure.
class Steps {
 public:
  Steps(GroupRunner& runner, Caller& caller) : runner_(runner), caller_(caller) {}
  void run(const Collective& call);
  // For calls on one GPU stream, which become one launch.
  void run_coalesced(std::span<const Collective> calls);
  // Waits for work of this rank's GPU, as part of `call`. Throws if the group's results are void.
  void await_gpu(const Signature& call, FunctionRef<bool> has_finished);
  void run_without_timeout(const Collective& call);
  const Group& group() const;

 private:
  GroupRunner& runner_;
  Caller& caller_;
};

// One or more collectives that run without another call of this rank in between.
class Procedure : public Attachment {
 public:
  // What errors call it before it has begun.
  virtual Signature signature() const = 0;
  virtual void perform(Steps& steps) = 0;
  // The ordinal of the GPU that its data is on, or kOnHost.
  virtual int gpu() const { return kOnHost; }
};

class SingleCall final : public Procedure {
 public:
  explicit SingleCall(const Collective& call) : call_(call) {}
  Signature signature() const override { return call_.signature; }
  void perform(Steps& steps) override { steps.run(call_); }

 private:
  Collective call_;
};

}  // namespace mesh
