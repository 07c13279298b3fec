#include "transport/ucx/ucx_worker.h"

#include <algorithm>
#include <cstdlib>

#include "base/clock.h"
#include "base/error.h"
#include "transport/ucx/ucx_channel.h"

namespace mesh {

UcxWorker::UcxWorker() {
  try {
    const ucp::ContextParams features{ucp::kFieldFeatures, ucp::kFeatureTag | ucp::kFeatureWakeUp};
    check(ucp_.ucp_init_version(1, ucp::kOldestMinorVersion, &features, nullptr, &context_),
          "start");
    const ucp::WorkerParams threads{ucp::kFieldThreadMode, ucp::kThreadsSerialized};
    check(ucp_.ucp_worker_create(context_, &threads, &worker_), "create a worker");
    check(ucp_.ucp_worker_get_efd(worker_, &event_fd_), "provide a descriptor to sleep on");
    ucp_address* address;
    size_t bytes;
    check(ucp_.ucp_worker_get_address(worker_, &address, &bytes), "give its address");
    address_.assign(reinterpret_cast<const char*>(address), bytes);
    ucp_.ucp_worker_release_address(worker_, address);
  } catch (...) {
    release();
    throw;
  }
}

UcxWorker::~UcxWorker() {
  if (fork_depth() != fork_depth_) return;
  // Closing by force needs no answer from a peer, so the limit is only a guard.
  for (const Instant limit = Clock::now() + 200ms; !retired_.empty() && Clock::now() < limit;)
    progress();
  discard_unread_messages();
  release();
}

// UCX would print a warning for each.
void UcxWorker::discard_unread_messages() {
  const ucp::RequestParams defaults{};
  for (ucp::ReceiveInfo info; ucp_.ucp_tag_probe_nb(worker_, 0, 0, false, &info);) {
    void* request = ucp_.ucp_tag_recv_nbx(worker_, nullptr, 0, 0, 0, &defaults);
    if (request && !ucp::is_error(request)) ucp_.ucp_request_free(request);
  }
}

void UcxWorker::release() {
  if (worker_) ucp_.ucp_worker_destroy(worker_);
  if (context_) ucp_.ucp_cleanup(context_);
}

void UcxWorker::check(ucp::Status status, const char* action) const {
  if (status == ucp::kOk) return;
  fail(Failure::other, "UCX could not ", action, " (", ucp_.ucs_status_string(status),
       "). Check UCX_TLS and UCX_NET_DEVICES against `ucx_info -d`, or set MESH_TRANSPORT=tcp");
}

std::vector<int> UcxWorker::progress() {
  constexpr int kMostRounds = 64;
  const std::lock_guard lock(mutex_);
  for (int round = 0; round < kMostRounds; ++round) {
    if (ucp_.ucp_worker_progress(worker_) == 0 || !ready_.empty()) break;
  }
  if (!retired_.empty()) free_retired();
  std::vector<int> sockets;
  for (UcxChannel* channel : ready_) sockets.push_back(channel->take_readiness());
  ready_.clear();
  return sockets;
}

bool UcxWorker::has_ready_connections() {
  const std::lock_guard lock(mutex_);
  return !ready_.empty();
}

bool UcxWorker::arm() {
  const std::lock_guard lock(mutex_);
  return ucp_.ucp_worker_progress(worker_) == 0 && ready_.empty() &&
         ucp_.ucp_worker_arm(worker_) == ucp::kOk;
}

void UcxWorker::retire(std::unique_ptr<UcxChannel> channel) {
  if (fork_depth() != fork_depth_) return;  // The devices and the lock are the parent's.
  const std::lock_guard lock(mutex_);
  channel->close();
  std::erase(ready_, channel.get());
  retired_.push_back(std::move(channel));
}

void UcxWorker::free_retired() {
  std::erase_if(retired_, [](const auto& channel) { return channel->is_idle(); });
}

std::string UcxWorker::describe() {
  char* text = nullptr;
  size_t bytes = 0;
  FILE* file = open_memstream(&text, &bytes);
  if (!file) fail_system("describe UCX");
  ucp_.ucp_context_print_info(context_, file);
  std::fclose(file);
  const std::unique_ptr<char, void (*)(void*)> owned(text, std::free);
  return {text, bytes};
}

}  // namespace mesh
