#pragma once

#include "collective/gpu/gpu_reducer.h"
#include "collective/gpu/route.h"
#include "device/cuda/staging.h"

namespace mesh {

// Collectives of ranks that share a GPU, which NCCL refuses. They take the rounds of
// shm/workspace.h, on streams: each member fills one of its two buffers and sets its counter, and
// its stream waits for the others' counters and reads their buffers.
//
// The hosts meet between the setting and the waiting. So a stream waits only for work that has been
// enqueued, and nothing but a member's death can leave it stuck. The first buffer of a call is
// filled before the members have compared their calls, so that one rendezvous serves both ends.
class IpcRoute final : public GpuRoute {
 public:
  IpcRoute(Gpu& gpu, const GpuReducer& reducer, GpuCall& gpu_call);
  ~IpcRoute() override {
    retire([] { return true; });
  }

  const char* name() const override { return "CUDA IPC"; }
  void prepare(GpuCall& gpu_call) override;
  void run(GpuCall& gpu_call) override;
  bool flush() override;
  void retire(std::function<bool()> is_idle) override;
  void check() override;
  void mark_void() override;
  void cut_short(Duration notice) override;
  bool runs_ahead_of_members() const override { return false; }

 private:
  struct Other;

  size_t stride_of(const Collective& call) const;
  Block buffer(Block staging, uint32_t round) const;
  void fill(GpuCall& gpu_call, const Collective& call, size_t offset);
  void read(GpuCall& gpu_call, const Collective& call, size_t offset);

  Gpu& gpu_;
  const GpuReducer& reducer_;
  const Group& group_;
  const size_t capacity_;
  Readers peers_;  // Both are by member, and null for this one.
  std::vector<std::shared_ptr<Other>> others_;
  std::shared_ptr<OwnStaging> own_;
  std::shared_ptr<StreamCounters> counters_;
  uint32_t round_ = 0;
  uint32_t fills_ = 0;  // Unlike the rounds, this also counts those of calls that were refused.
};

}  // namespace mesh
