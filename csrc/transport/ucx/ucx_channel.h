#pragma once

#include <sys/uio.h>

#include <array>
#include <span>

#include "base/bytes.h"
#include "transport/ucx/ucx_worker.h"

namespace mesh {

// A stream of bytes in each direction between two UCX workers, cut into tagged messages.
//
// Both sides copy through buffers of their own, because UCX cannot take a buffer back from a
// transfer that has begun, and a call of mesh must be able to end at any time. UCX would queue any
// number of unexpected messages, so a sender also needs credit, which the receiver returns as it
// reads. It is used under the worker's lock.
class UcxChannel {
 public:
  explicit UcxChannel(UcxWorker& worker);
  UcxChannel(const UcxChannel&) = delete;

  // The peer needs this tag and the worker's address. The tag is random.
  ucp::Tag own_tag() const { return own_tag_; }
  // UcxWorker::progress() returns `socket` whenever this channel can go on.
  void introduce(std::string address, ucp::Tag peers_tag, int socket);
  bool has_failed() const { return has_failed_; }

  // These return how many bytes they have moved, and advance `parts` by that.
  size_t write(std::span<iovec> parts);
  size_t read(std::span<iovec> parts);
  // Whether the peer has read all that was written. If it is not known, this asks the peer.
  bool is_delivered();

  void mark_ready();
  int take_readiness() { return is_ready_ = false, socket_; }
  void close();
  // Whether UCX has let go of a channel that was closed.
  bool is_idle() const { return operations_ == 0; }

 private:
  // This is added to the receiver's tag. Only `data` has bytes, and without any it asks for a
  // `receipt`.
  enum Kind : ucp::Tag { data, credit, receipt };

  struct Buffer {
    UcxChannel* channel = nullptr;
    Bytes memory;
    // These are for a receive.
    void* request = nullptr;
    bool is_posted = false, has_message = false;
    Block unread;
    size_t cost = 0;
  };

  void connect();
  void send(Kind kind, Buffer* buffer = nullptr, size_t bytes = 0);
  void post_receive(Kind kind, Buffer& buffer);
  bool take_message(Kind kind, Buffer& buffer);
  void end_operation(ucp::Status status);

  UcxWorker& worker_;
  const ucp::Library& ucp_;
  const ucp::Tag own_tag_;
  std::string peers_address_;
  ucp::Tag peers_tag_ = 0;
  ucp_ep* endpoint_ = nullptr;
  int socket_ = -1;
  size_t operations_ = 0;  // UCX has yet to call back for this many.
  bool is_ready_ = false, has_failed_ = false, is_closed_ = false;

  std::array<Buffer, 8> send_buffers_;
  std::vector<Buffer*> free_buffers_;
  Buffer no_bytes_;
  size_t credit_;
  bool is_blocked_ = false;
  bool has_written_ = false;  // Since the last request for a receipt.
  size_t receipts_due_ = 0;

  std::array<Buffer, 4> receive_buffers_;
  size_t next_buffer_ = 0;
  Buffer incoming_credit_, incoming_receipt_;
  size_t credit_owed_ = 0;
};

}  // namespace mesh
