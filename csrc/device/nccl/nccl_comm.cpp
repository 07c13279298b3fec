#include "device/nccl/nccl_comm.h"

#include <utility>

#include "base/threads.h"

namespace mesh {
namespace {

std::atomic<int> aborts_under_way{0};

}  // namespace

void NcclComm::check(nccl::Result result) {
  if (result == nccl::kSuccess || result == nccl::kInProgress) return;
  const char* detail = nccl::library().ncclGetLastError(nullptr);
  Error error(Failure::other,
              concat("NCCL failed: ", nccl::library().ncclGetErrorString(result), ". ",
                     detail && *detail ? detail : "NCCL_DEBUG=WARN shows more"));
  error.may_be_a_death = true;
  throw error;
}

void NcclComm::require_alive() const {
  if (!comm_) fail(Failure::other, "the NCCL communicator was aborted");
}

nccl::UniqueId NcclComm::make_id() {
  nccl::UniqueId id;
  check(nccl::library().ncclGetUniqueId(&id));
  return id;
}

NcclComm::NcclComm(Gpu& gpu, const nccl::UniqueId& id, int size, int me) : gpu_(gpu) {
  const Gpu::Scope scope(gpu);
  nccl::Config config;
  check(nccl::library().ncclCommInitRankConfig(&comm_, size, id, me, &config));
}

bool NcclComm::ready() {
  const std::lock_guard lock(mutex_);
  require_alive();
  nccl::Result state = nccl::kSuccess;
  check(nccl::library().ncclCommGetAsyncError(comm_, &state));
  check(state);
  return state == nccl::kSuccess;
}

void NcclComm::issue(FunctionRef<void> operations) {
  const std::lock_guard lock(mutex_);
  require_alive();
  const Gpu::Scope scope(gpu_);
  check(nccl::library().ncclGroupStart());
  try {
    operations();
  } catch (const Error&) {
    nccl::library()
        .ncclGroupEnd();  // The group belongs to the thread, and would swallow torch's calls.
    throw;
  }
  check(nccl::library().ncclGroupEnd());
}

void NcclComm::finalize() {
  const std::lock_guard lock(mutex_);
  require_alive();
  const Gpu::Scope scope(gpu_);
  check(nccl::library().ncclCommFinalize(comm_));
}

void NcclComm::abort() {
  std::unique_lock lock(mutex_);
  const nccl::Comm comm = std::exchange(comm_, nullptr);
  lock.unlock();
  if (!comm) return;
  // An abort waits for the GPU, where another communicator may be stuck on the same dead rank. So
  // each has a thread, and none waits for its turn behind another.
  const auto run = [&gpu = gpu_, comm] {
    {
      const Gpu::Scope scope(gpu);
      nccl::library().ncclCommAbort(comm);
    }
    --aborts_under_way;
  };
  ++aborts_under_way;
  try {
    start_thread("mesh-nccl-abort", run).detach();
  } catch (const Error&) {
    run();
  }
}

void NcclComm::await_aborts(Duration longest) {
  const Instant deadline = Clock::now() + longest;
  while (aborts_under_way != 0 && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
}

}  // namespace mesh
