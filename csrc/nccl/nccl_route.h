#pragma once

#include "cuda/device_memory.h"
#include "cuda/folder.h"
#include "cuda/route.h"
#include "nccl/launch_order.h"
#include "nccl/nccl_comm.h"

namespace mesh {

// Collectives of ranks that each have a GPU of their own.
class NcclRoute final : public GpuRoute {
 public:
  NcclRoute(Gpu& gpu, const Folder& folder, LaunchOrder& order, Meeting& meeting);

  const char* name() const override { return "NCCL"; }
  void run(Meeting& meeting) override;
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
  void launch(Meeting& meeting, FunctionRef<void> operations);
  void move(Meeting& meeting);
  void reduce_natively(Meeting& meeting, Native native);
  void reduce_by_folding(Meeting& meeting);
  void fold_scatter(Meeting& meeting, std::span<const Block> inputs, Block output);

  Gpu& gpu_;
  const Folder& folder_;
  LaunchOrder& order_;
  const Group& group_;
  std::optional<NcclComm> comm_;
  std::shared_ptr<DeviceMemory> scratch_;
  bool equal_parts_ = false;  // In the current call, on all members.
  Instant flush_until_ = kNever;
};

}  // namespace mesh
