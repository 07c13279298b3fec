#pragma once

#include "base/clock.h"
#include "base/function_ref.h"
#include "device/cuda/device.h"
#include "device/nccl/library.h"

namespace mesh {

// One NCCL communicator. All methods are for any thread, and none waits for another rank.
//
// It is a blocking one, as torch's are by default, because a non-blocking one starts a thread for
// every launch. Making it and ending it do wait for other ranks, so they get a thread here.
class NcclComm {
  struct State;

 public:
  // Makes NCCL calls while it lives. They may wait for the other ranks if NCCL has yet to connect
  // them for this algorithm, and an abort ends that wait.
  class Launch {
   public:
    explicit Launch(NcclComm& comm) : Launch(*comm.state_) {}

    template <class Function, class... Arguments>
    void call(Function nccl::Library::* function, GpuStream stream, Arguments... arguments) const {
      finish((nccl::library().*function)(arguments..., comm_, stream));
    }
    void send(Block data, int member, GpuStream stream) const {
      if (!data.empty())
        call(&nccl::Library::ncclSend, stream, data.data(), data.size(), nccl::kUint8, member);
    }
    void receive(Block data, int member, GpuStream stream) const {
      if (!data.empty())
        call(&nccl::Library::ncclRecv, stream, data.data(), data.size(), nccl::kUint8, member);
    }
    // Launches all of `calls` as one kernel.
    void group(FunctionRef<void> calls) const;

   private:
    friend class NcclComm;
    explicit Launch(State& state);
    void finish(nccl::Result result) const;

    const std::lock_guard<std::timed_mutex> in_use_;
    const Gpu::Scope scope_;
    const nccl::Comm comm_;
  };

  static nccl::UniqueId make_id();

  NcclComm(Gpu& gpu, const nccl::UniqueId& id, int size, int me);
  NcclComm(const NcclComm&) = delete;
  ~NcclComm() { abort(0s); }

  // Whether it has been made, and no launch is under way in the background. Throws if it has
  // failed or has ended.
  bool ready();
  void launch_in_background(std::function<void(const Launch&)> calls);
  // NCCL can end a communicator only when no CUDA graph uses it, and mesh cannot know when that is.
  // So close() then leaves it to the end of the process.
  void note_capture();

  // NCCL's orderly end, for a communicator whose kernels have all finished.
  void close();
  // After close(): whether the other ranks need nothing more from this process.
  bool is_flushed() const;
  // Ends its kernels after `delay`. That may let the other ranks' kernels end too, with garbage.
  void abort(Duration delay);
  // Waits for all that are being closed or aborted, before the process may exit.
  static void await_ends(Duration longest);

 private:
  void in_background(const char* name, std::function<void(State&)> step);

  const std::shared_ptr<State> state_;
};

}  // namespace mesh
