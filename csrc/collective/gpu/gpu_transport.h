#pragma once

#include "collective/gpu/gpu_reducer.h"
#include "collective/gpu/void_results.h"
#include "device/cuda/staging_pool.h"
#include "device/nccl/launch_order.h"
#include "transport/peer_table.h"

namespace mesh {

class GpuWatchdog;

// One rank's GPU, and the choice of route for its messages. Until use(), CUDA is left alone.
class GpuTransport final : public GpuAccess {
 public:
  GpuTransport(PeerTable& peers, const Settings& settings, std::string kernel_file,
               GpuReduce reduce_in_torch)
      : peers_(peers),
        settings_(settings),
        kernel_file_(std::move(kernel_file)),
        reduce_in_torch_(std::move(reduce_in_torch)),
        order_(peers.world().rank, settings.agree_between_hosts) {}

  // The first call chooses this rank's GPU. A later one throws if it names another.
  Gpu& use(int ordinal);
  Gpu& gpu() const { return *gpu_; }
  const GpuReducer& reducer() const { return *reducer_; }
  LaunchOrder& launch_order() { return order_; }

  std::unique_ptr<GpuBuffer> allocate(size_t bytes) override;
  std::unique_ptr<GpuDownload> make_download() override;
  std::unique_ptr<GpuPipe> make_pipe(int peer, Outbox& outbox) override;

  void require_valid_inputs() override {
    if (const auto reason = unreported.get()) throw *reason;
  }

  void free_retired();
  void close();

  // Until Python code has been given the error, any tensor may have been made from void results.
  static inline VoidResults& unreported = *new VoidResults;
  // This mutex comes before those of the watchdogs.
  std::mutex watchdogs_mutex;
  std::vector<GpuWatchdog*> watchdogs;

 private:
  PeerTable& peers_;
  const Settings settings_;
  const std::string kernel_file_;
  const GpuReduce reduce_in_torch_;
  LaunchOrder order_;
  std::mutex mutex_;
  Gpu* gpu_ = nullptr;
  std::optional<GpuReducer> reducer_;
  std::optional<StagingPool> pool_;
};

}  // namespace mesh
