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
// enqueued, and nothing but a member's death can leave it stuck.
class IpcRoute final : public GpuRoute {
 public:
  IpcRoute(Gpu& gpu, const GpuReducer& reducer, GpuCall& gpu_call);
  ~IpcRoute() override {
    retire([] { return true; });
  }

  const char* name() const override { return "CUDA IPC"; }
  void run(GpuCall& gpu_call) override;
  bool is_flushed() override;
  void retire(std::function<bool()> is_idle) override;
  void check() override;
  void cut_short() override;
  bool runs_ahead_of_members() const override { return false; }

 private:
  Block buffer(const Staging& staging) const;

  Gpu& gpu_;
  const GpuReducer& reducer_;
  const Group& group_;
  const size_t capacity_;
  std::vector<std::shared_ptr<ShmConnection>> peers_;  // Both by member, and null for this one.
  std::vector<std::shared_ptr<PeerStaging>> others_;
  std::shared_ptr<OwnStaging> own_;
  std::atomic<uint32_t> round_{0};
};

}  // namespace mesh
