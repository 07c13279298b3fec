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

  const char* name() const override { return "NCCL"; }
  void run(GpuCall& gpu_call) override;
  bool is_flushed() override;
  void retire(std::function<bool()> is_idle) override;
  void check() override { comm_->ready(); }
  void cut_short() override { comm_->abort(); }
  bool runs_ahead_of_members() const override { return true; }

 private:
  struct Native {
    int type, op;
    size_t element_bytes;
  };

  std::optional<Native> find_native(const Collective& call) const;
  void launch(GpuCall& gpu_call, FunctionRef<void> operations);
  void move(GpuCall& gpu_call);
  void reduce_natively(GpuCall& gpu_call, Native native);
  void reduce_with_own_kernel(GpuCall& gpu_call);
  void reduce_scatter_blocks(GpuCall& gpu_call, std::span<const Block> inputs, Block output);

  Gpu& gpu_;
  const GpuReducer& reducer_;
  LaunchOrder& order_;
  const Group& group_;
  std::optional<NcclComm> comm_;
  std::shared_ptr<DeviceMemory> scratch_;
  bool equal_parts_ = false;  // In the current call, on all members.
  Instant flush_until_ = kNever;
};

}  // namespace mesh
