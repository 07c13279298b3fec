#pragma once

#include <condition_variable>
#include <thread>
#include <unordered_set>

#include "rdma/origin.h"
#include "rdma/window.h"
#include "transport/endpoint.h"

namespace mesh {

// One-sided access to other processes' windows, and theirs to this process's.
//
// A thread of its own moves the bytes on both sides, so neither program has to call mesh meanwhile.
// It never takes the GIL. All methods are for any thread, and none waits for a peer except wait().
class RdmaService {
 public:
  using Link = std::shared_ptr<OriginSession>;

  // With `ucx`, the connections to other hosts use it. Both ends must agree on that.
  RdmaService(const Key& key, std::shared_ptr<UcxWorker> ucx);
  RdmaService(const RdmaService&) = delete;
  ~RdmaService() { stop(); }

  // Ends all connections and transfers, and withdraws all windows.
  void stop();
  // A forked child must not use the service, or destroy it.
  bool inherited() const { return fork_depth_ != fork_depth(); }

  void listen(Descriptor listener);
  void expose(uint64_t id, std::shared_ptr<Window> window);
  // When this returns, the window's memory is no longer touched. Unfinished transfers fail.
  void withdraw(uint64_t id);

  Link connect(const Address& address);
  void disconnect(const Link& link);
  bool has_ended(const Link& link);
  void post(const Link& link, std::shared_ptr<RdmaTransfer> transfer);
  // When this returns, the transfer is done.
  void cancel(const Link& link, RdmaTransfer& transfer, const Error& why);
  // Returns whether the transfer is done.
  bool wait(const RdmaTransfer& transfer, Duration longest);

  // Returns the tokens of finished transfers, and the ids of windows that origins have dropped.
  std::vector<uint64_t> take_finished();
  // This is readable when there are some.
  int finished_fd() const { return has_finished_.get(); }

 private:
  std::unique_lock<std::mutex> lock_for_user();
  void run();
  bool take_turn();
  bool advance(RdmaSession& session);
  void end(RdmaSession& session, PeerState state);
  void report(uint64_t token);

  const uint32_t fork_depth_ = fork_depth();
  const Descriptor wake_up_, has_finished_;
  std::atomic<int> waiting_users_{0};
  std::atomic<bool> is_stopped_{false};
  std::once_flag stop_once_;

  std::mutex mutex_;
  std::optional<Endpoint> endpoint_;  // Only stop() resets it, after the thread has ended.
  Windows windows_;
  std::unordered_map<Connection*, std::shared_ptr<RdmaSession>> sessions_;
  std::unordered_set<std::shared_ptr<RdmaSession>> busy_;
  Instant last_local_move_{}, next_trim_{};  // Only the service's thread uses these.

  std::mutex finished_mutex_;
  std::condition_variable finished_changed_;
  std::vector<uint64_t> finished_;

  std::thread thread_;
};

}  // namespace mesh
