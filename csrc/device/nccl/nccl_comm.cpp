#include "device/nccl/nccl_comm.h"

#include <utility>

#include "base/threads.h"

namespace mesh {
namespace {

std::atomic<int> ends_under_way{0};

void check_nccl(nccl::Result result) {
  if (result == nccl::kSuccess) return;
  const char* detail = nccl::library().ncclGetLastError(nullptr);
  Error error(Failure::other,
              concat("NCCL failed: ", nccl::library().ncclGetErrorString(result), ". ",
                     detail && *detail ? detail : "NCCL_DEBUG=WARN shows more"));
  error.may_be_a_death = true;
  throw error;
}

// Only NCCL_COMM_BLOCKING=0 makes a call return before it has finished.
nccl::Result await_call(nccl::Comm comm, nccl::Result result) {
  while (result == nccl::kInProgress) {
    if (const nccl::Result failure = nccl::library().ncclCommGetAsyncError(comm, &result))
      return failure;
  }
  return result;
}

// An end waits for the GPU, where another communicator may be stuck on the same dead rank. So each
// has a thread, and none waits for its turn behind another.
void end_in_background(bool is_awaited, std::function<void()> step) {
  ends_under_way += is_awaited;
  const auto run = [=] { step(), ends_under_way -= is_awaited; };
  try {
    start_thread("mesh-nccl-end", run).detach();
  } catch (const Error&) {
    run();
  }
}

}  // namespace

struct NcclComm::State {
  explicit State(Gpu& gpu) : gpu(gpu) {}

  nccl::Comm living() {
    const std::lock_guard lock(mutex);
    if (has_ended) fail(Failure::other, "the NCCL communicator has been closed or aborted");
    return comm;
  }

  Gpu& gpu;
  std::timed_mutex in_use;  // A thread holds this while it is inside NCCL.
  std::atomic<bool> is_flushed{false};

  std::mutex mutex;
  nccl::Comm comm = nullptr;
  bool is_busy = false, has_ended = false, is_captured = false;
  std::optional<Error> failure;
};

NcclComm::Launch::Launch(State& state)
    : in_use_(state.in_use), scope_(state.gpu), comm_(state.living()) {}

void NcclComm::Launch::finish(nccl::Result result) const { check_nccl(await_call(comm_, result)); }

void NcclComm::Launch::group(FunctionRef<void> calls) const {
  check_nccl(nccl::library().ncclGroupStart());
  try {
    calls();
  } catch (const Error&) {
    // The group belongs to the thread, and would swallow torch's calls.
    nccl::library().ncclGroupEnd();
    throw;
  }
  finish(nccl::library().ncclGroupEnd());
}

nccl::UniqueId NcclComm::make_id() {
  nccl::UniqueId id;
  check_nccl(nccl::library().ncclGetUniqueId(&id));
  return id;
}

// NCCL cannot safely be interrupted here. If a rank dies meanwhile, this thread is left behind.
NcclComm::NcclComm(Gpu& gpu, const nccl::UniqueId& id, int size, int me)
    : state_(std::make_shared<State>(gpu)) {
  const nccl::Library& library = nccl::library();
  in_background("mesh-nccl-init", [=, &library](State& state) {
    const Gpu::Scope scope(state.gpu);
    nccl::Comm comm = nullptr;
    const nccl::Result started = library.ncclCommInitRank(&comm, size, id, me);
    check_nccl(await_call(comm, started));
    std::unique_lock lock(state.mutex);
    state.comm = comm;
    if (state.has_ended) lock.unlock(), library.ncclCommAbort(comm);
  });
}

void NcclComm::in_background(const char* name, std::function<void(State&)> step) {
  const std::lock_guard lock(state_->mutex);
  start_thread(name, [state = state_, step = std::move(step)]() mutable {
    std::optional<Error> failure;
    try {
      std::exchange(step, nullptr)(*state);
    } catch (const Error& error) {
      failure = error;
    }
    const std::lock_guard lock(state->mutex);
    state->failure = failure;
    state->is_busy = false;
  }).detach();
  state_->is_busy = true;
}

void NcclComm::launch_in_background(std::function<void(const Launch&)> calls) {
  in_background("mesh-nccl-launch",
                [calls = std::move(calls)](State& state) { calls(Launch(state)); });
}

bool NcclComm::ready() {
  const std::lock_guard lock(state_->mutex);
  if (state_->has_ended) fail(Failure::other, "the NCCL communicator has been closed or aborted");
  if (state_->failure) throw *state_->failure;
  if (state_->is_busy) return false;
  nccl::Result result = nccl::kSuccess;
  check_nccl(nccl::library().ncclCommGetAsyncError(state_->comm, &result));
  if (result != nccl::kInProgress) check_nccl(result);
  return true;
}

void NcclComm::note_capture() {
  const std::lock_guard lock(state_->mutex);
  state_->is_captured = true;
}

void NcclComm::close() {
  std::unique_lock lock(state_->mutex);
  if (state_->has_ended) return;
  const bool is_sound = !state_->is_busy && !state_->failure;
  if (!is_sound) return lock.unlock(), abort(0s);
  state_->has_ended = true;
  if (state_->is_captured) return state_->is_flushed.store(true);
  lock.unlock();
  end_in_background(true, [state = state_] {
    const Gpu::Scope scope(state->gpu);
    const nccl::Library& library = nccl::library();
    const nccl::Result result = await_call(state->comm, library.ncclCommFinalize(state->comm));
    state->is_flushed.store(true);
    (result == nccl::kSuccess ? library.ncclCommDestroy : library.ncclCommAbort)(state->comm);
  });
}

bool NcclComm::is_flushed() const { return state_->is_flushed.load(); }

void NcclComm::abort(Duration delay) {
  std::unique_lock lock(state_->mutex);
  if (std::exchange(state_->has_ended, true)) return;
  state_->is_flushed.store(true);
  if (!state_->comm) return;  // If it is still being made, that thread aborts it.
  const bool will_return = !state_->is_captured;
  lock.unlock();
  end_in_background(will_return, [state = state_, delay] {
    std::this_thread::sleep_for(delay);
    const Gpu::Scope scope(state->gpu);
    const nccl::Library& library = nccl::library();
    // An abort frees the communicator, so a thread that waits inside NCCL is driven out first.
    std::unique_lock outside(state->in_use, 200ms);
    if (!outside && library.ncclCommRevoke) {
      library.ncclCommRevoke(state->comm, 0);
      (void)outside.try_lock_for(2s);
    }
    if (outside) outside.unlock();  // The next to come finds that it has ended.
    library.ncclCommAbort(state->comm);
  });
}

void NcclComm::await_ends(Duration longest) {
  const Instant deadline = Clock::now() + longest;
  while (ends_under_way != 0 && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
}

}  // namespace mesh
