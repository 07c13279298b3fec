#pragma once

#include "base/clock.h"
#include "base/function_ref.h"
#include "device/cuda/device.h"
#include "device/nccl/library.h"

namespace mesh {

// One non-blocking NCCL communicator. After the constructor, issue() and finalize(), ready() must
// turn true before the next step. Only then has the work been put on its stream.
class NcclComm {
 public:
  static nccl::UniqueId make_id();

  NcclComm(Gpu& gpu, const nccl::UniqueId& id, int size, int me);
  NcclComm(const NcclComm&) = delete;
  ~NcclComm() { abort(); }

  // Throws if the communicator has failed or was aborted. For any thread.
  bool ready();
  // Makes the calls in `operations` as one group.
  void issue(FunctionRef<void> operations);
  // Flushes what was issued.
  void finalize();
  // Ends all its work, and frees it. Waits for nobody. For any thread.
  void abort();
  // Before the process may exit.
  static void await_aborts(Duration longest);

  // Only inside issue().
  template <class Function, class... Arguments>
  void add(Function nccl::Library::* function, GpuStream stream, Arguments... arguments) {
    check((nccl::library().*function)(arguments..., comm_, stream));
  }
  void add_send(Block data, int member, GpuStream stream) {
    if (!data.empty())
      add(&nccl::Library::ncclSend, stream, data.data(), data.size(), nccl::kUint8, member);
  }
  void add_receive(Block data, int member, GpuStream stream) {
    if (!data.empty())
      add(&nccl::Library::ncclRecv, stream, data.data(), data.size(), nccl::kUint8, member);
  }

 private:
  static void check(nccl::Result result);
  void require_alive() const;

  Gpu& gpu_;
  std::mutex mutex_;
  nccl::Comm comm_ = nullptr;
};

}  // namespace mesh
