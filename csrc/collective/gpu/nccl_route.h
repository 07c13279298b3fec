#pragma once

#include "collective/gpu/gpu_reducer.h"
#include "collective/gpu/route.h"
#include "device/cuda/device_memory.h"
#include "device/nccl/launch_order.h"
#include "device/nccl/nccl_comm.h"

namespace mesh {

// Collectives of ranks that each have a GPU of their own.
class NcclRoute final : public GpuRoute {
 public:
  NcclRoute(Gpu& gpu, const GpuReducer& reducer, LaunchOrder& order, GpuCall& gpu_call);
  ~NcclRoute() override { comm_->close(); }

  const char* name() const override { return "NCCL"; }
  void prepare(GpuCall& gpu_call) override;
  void run(GpuCall& gpu_call) override;
  bool flush() override;
  void retire(std::function<bool()> is_idle) override;
  void check() override;
  void cut_short(Duration notice) override { comm_->abort(notice); }
  bool runs_ahead_of_members() const override { return true; }

 private:
  using Launch = NcclComm::Launch;
  struct Native {
    int type, op;
    size_t element_bytes;
  };

  std::optional<Native> find_native(const Collective& call) const;
  bool needs_own_kernel(const Collective& call) const { return call.kernel && !find_native(call); }
  void await_turn(GpuCall& gpu_call);
  Block find_scratch(GpuCall& gpu_call);
  void move(const Launch& launch, const Collective& call, bool in_one_buffer);
  void reduce_natively(const Launch& launch, const Collective& call, bool in_one_buffer);
  void reduce_with_own_kernel(const Collective& call, Block scratch);
  void reduce_scatter_blocks(const Collective& call, std::span<const Block> inputs, Block output,
                             Block scratch);

  Gpu& gpu_;
  const GpuReducer& reducer_;
  LaunchOrder& order_;
  const Group& group_;
  std::optional<NcclComm> comm_;
  // CUDA graphs have their own, since mesh cannot order their replays with other calls.
  std::shared_ptr<DeviceMemory> scratch_, scratch_of_graphs_;
  bool proposes_early_ = true;
  std::atomic<Instant> flush_until_{kNever};
};

}  // namespace mesh
