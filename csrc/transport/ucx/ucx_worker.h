#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "transport/ucx/ucp_library.h"

namespace mesh {

class UcxChannel;

// A UCP context and worker, which all the UCX streams of one Endpoint share. UCX's own variables,
// such as UCX_TLS and UCX_NET_DEVICES, choose the devices. All methods are for any thread.
class UcxWorker {
 public:
  // Throws if UCX is missing, or finds no device.
  UcxWorker();
  UcxWorker(const UcxWorker&) = delete;
  ~UcxWorker();

  // Moves the transfers along, and returns the sockets of the connections that can now go on.
  std::vector<int> progress();
  bool has_ready_connections();
  // Returns true if fd() will become readable when progress() has work, and false if it has some.
  bool arm();
  int fd() const { return event_fd_; }

  // This is UCX's own list of the transports and devices that it may use.
  std::string describe();

 private:
  friend class UcxChannel;
  friend class UcxStream;

  void check(ucp::Status status, const char* action) const;
  void discard_unread_messages();
  void release();
  // Closes the channel, and keeps it until UCX no longer uses its buffers.
  void retire(std::unique_ptr<UcxChannel> channel);
  void free_retired();

  const ucp::Library& ucp_ = ucp::library();
  const uint32_t fork_depth_ = fork_depth();
  ucp_context* context_ = nullptr;
  ucp_worker* worker_ = nullptr;
  std::string address_;
  int event_fd_ = -1;

  // This guards the worker and all its channels. No other lock is taken under it.
  std::mutex mutex_;
  std::vector<UcxChannel*> ready_;
  std::vector<std::unique_ptr<UcxChannel>> retired_;
};

}  // namespace mesh
