#pragma once

// The connections that actors' calls and replies travel on.
//
// These classes are in C++ because Python can raise KeyboardInterrupt between any two bytecodes,
// and a step such as "send to all ranks and record the call" must happen wholly or not at all.
//
// The GIL guards all members. Calling Python, or dropping one of its objects, can let other threads
// run, so the members must be consistent at those points.

#include <ATen/core/TensorBase.h>
#include <pybind11/pybind11.h>

#include <string_view>

#include "transport/endpoint.h"
#include "transport/network/attachments.h"

namespace mesh {

// A call or a reply. It takes one frame. mesh/actor/_rpc/messages.py defines `kind` and `form`.
struct RpcMessage {
  static constexpr size_t kMostBytes = 16 << 10;

  enum class Role : uint8_t {
    ordinary,
    // This call has a connection of its own, so that it overtakes the calls that have queued up.
    constructor,
    // This is the first frame from a client. All calls that follow have higher numbers.
    opening,
  };

  Role role = Role::ordinary;
  uint8_t kind = 0;
  uint8_t form = 0;
  uint64_t number = 0;  // A client numbers its calls, and a reply has the number of its call.
  std::string_view envelope{};
  std::string_view body{};
};

// The shared buffers that hold a large body. A receiver on this host reads them where they are.
struct RpcBuffers {
  pybind11::handle owner = Py_None;  // It is kept alive until the receiver is done with them.
  size_t bytes = 0;
  std::vector<Block> attachments{};  // These parts of them are sent to a receiver on another host.
};

// A connection, with the buffers that its unread messages point to.
class RpcConnection {
 public:
  explicit RpcConnection(std::shared_ptr<Connection> transport);
  ~RpcConnection();

  Connection& transport() const { return *transport_; }
  bool is_remote() const { return transport_->is_remote(); }
  bool is_alive() const { return transport_->state() == PeerState::alive; }
  // Unlike is_alive(), this asks the kernel.
  bool has_peer() const;
  bool has_message() {
    return transport_->is_established() &&
           (is_remote() ? read_attachments() : transport_->in.has_frame());
  }
  // Only after has_message(). Its bytes are valid until it is popped.
  RpcMessage front() const;
  pybind11::memoryview in_peer_heap(uint64_t offset, size_t bytes) const;
  // The front message's attachments, as tensors of bytes.
  pybind11::list attachments() const;
  bool is_reading_attachment() const { return reader_.is_reading(); }

  // Whether more small messages wait here than the connection has room for.
  bool has_backlog() const;
  bool has_unsent() const { return is_remote() ? !queue_->is_empty() : transport_->has_backlog(); }
  size_t unread_messages() const { return unread_.size(); }
  size_t unread_bytes() const { return unread_bytes_; }
  // This is the number of the last message that was popped.
  uint64_t last_number = 0;

 private:
  friend class RpcEndpoint;

  struct Unread {
    uint64_t message;  // Its place among those that were posted.
    size_t bytes;
    pybind11::object buffers;
  };

  bool read_attachments();
  // How many messages no longer need their buffers.
  uint64_t count_released() const;

  const std::shared_ptr<Connection> transport_;
  const std::shared_ptr<SendQueue> queue_;   // This is null on one host.
  std::vector<at::TensorBase> attachments_;  // One is undefined if there was no memory for it.
  AttachmentReader reader_;
  std::deque<Unread> unread_;
  size_t unread_bytes_ = 0;
  bool is_listed_as_unflushed_ = false;
};

using RpcConnectionPtr = std::shared_ptr<RpcConnection>;

// What an actor's server and a process's client have in common.
class RpcEndpoint {
 protected:
  explicit RpcEndpoint(uint64_t id);
  virtual ~RpcEndpoint() = default;

  // Takes note of what a poll of the sockets has found. It must run no Python.
  virtual void on_events(Endpoint::Events& events) = 0;
  // Throws in a forked child, which would otherwise take or send its parent's messages.
  void require_own_process() const;
  // Never waits, and runs no Python.
  void post(const RpcConnectionPtr& connection, const RpcMessage& message,
            const RpcBuffers& buffers = {});
  void pop(RpcConnection& connection);
  // Sends the backlogs as far as they fit, and drops the buffers that have been read. Returns
  // whether it sent anything.
  bool flush();
  bool is_flushed() const { return unflushed_.empty(); }
  // Spins without the GIL until a frame may have come, and returns false at the deadline.
  bool spin_for_frames(Instant deadline, bool may_nap);

  Endpoint endpoint_;
  bool has_remote_peers_ = false;

 private:
  std::vector<RpcConnectionPtr> unflushed_;  // These have a backlog, or unread buffers.
  std::vector<std::vector<at::TensorBase>> dropped_attachments_;
  std::string joined_;  // This is reused, to spare each call an allocation.
  int last_sender_core_ = -1;
  bool was_last_remote_ = false;  // The next frame probably comes from where the last one went.
};

}  // namespace mesh
