#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/collective_call.h"

namespace mesh {

class TensorProcedure;

// The torch.distributed backend "mesh": a thin caller of one communicator.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  // This runs once, when torch destroys or aborts the group. An abort must wait for nobody.
  using OnShutdown = std::function<void(bool aborted)>;

  struct OwnOptions final : Options {
    using Options::Options;
  };

  // For a group whose members the user chooses, and changes, by passing handles around.
  struct Reconfiguration {
    std::function<std::string()> handle;
    std::function<std::shared_ptr<Communicator>(std::vector<std::string> handles, double seconds)>
        reconfigure;
  };

  // This makes the backend of another group, from global ranks, no name, and a timeout.
  using MakeGroup =
      std::function<c10::intrusive_ptr<Backend>(std::vector<int>, std::nullptr_t, double)>;

  Backend(std::shared_ptr<Communicator> communicator, OnShutdown on_shutdown, MakeGroup make_group);
  // This one has no members until reconfigure() is called.
  Backend(int rank, int size, Duration timeout, Reconfiguration reconfiguration,
          OnShutdown on_shutdown);

  const std::string getBackendName() const override { return "mesh"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override {
    return sequence_.load(std::memory_order_relaxed);
  }
  void shutdown() override { close(false); }
  void abort() override { close(true); }
  c10d::ErrorType getError() override;
  void eagerConnectSingleDevice(at::Device device) override;
  bool supportsSplitting() const override { return make_group_ != nullptr; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return reconfiguration_.has_value(); }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  // No other thread may use the group meanwhile.
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override;
#endif

  const std::shared_ptr<Communicator>& communicator() const { return communicator_; }

  // torch has by then merged the collectives between these two into one coalesced call.
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  WorkPtr send(Tensors& tensors, int dst, int tag) override;
  WorkPtr recv(Tensors& tensors, int src, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override;

 private:
  struct CallInfo {
    c10d::OpType type;
    const char* title;  // For the profiler.
    c10::ArrayRef<at::Tensor> inputs, outputs;
  };

  template <class CallOptions>
  Duration timeout_of(const CallOptions& options) const;
  WorkPtr make_work(const CallInfo& info);
  WorkPtr run(const CallInfo& info, Duration timeout, TensorProcedure& procedure);
  template <class CallOptions>
  WorkPtr submit(const CallInfo& info, const CallOptions& options,
                 std::unique_ptr<TensorProcedure> procedure);
  template <class CallOptions, class Describe>
  WorkPtr collective(const CallInfo& info, const CallOptions& options, Describe describe_call);
  // One collective for each input, run together.
  template <class CallOptions, class Describe>
  WorkPtr coalesced(const CallInfo& info, const CallOptions& options, Describe describe_call);
  WorkPtr message(c10d::OpType type, const char* title, Tensors& tensors, int member, int tag);
  int checked_member(int64_t member) const;
  void close(bool aborted);

  Communicator& members() const;
  void adopt(std::shared_ptr<Communicator> communicator);

  std::shared_ptr<Communicator> communicator_;
  std::optional<Reconfiguration> reconfiguration_;
  OnShutdown on_shutdown_;
  MakeGroup make_group_;
  // torch asks for the same split once for each kind of device.
  std::string latest_split_name_;
  c10::intrusive_ptr<c10d::Backend> latest_split_;
  c10::intrusive_ptr<Options> options_;
  std::optional<std::vector<WorkPtr>> coalescing_;
  std::atomic<uint64_t> sequence_{0};
};

}  // namespace mesh
