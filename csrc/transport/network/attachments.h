#pragma once

// Messages of one frame that bring along any number of large buffers, between hosts.
//
// Each attachment is a `ready_to_send` frame with its size, and then its `data` frames. The message
// itself comes last, so whoever sees it has all that belongs to it. Nothing asks before it sends: a
// receiver that does not read holds the sender back through TCP.

#include "transport/network/network_connection.h"

namespace mesh {

// The sending side. What the socket does not take at once is sent by a thread of the queue's own,
// so it keeps moving while the process computes. One other thread at a time may call the methods.
class SendQueue : public std::enable_shared_from_this<SendQueue> {
 public:
  explicit SendQueue(std::shared_ptr<NetworkConnection> connection)
      : connection_(std::move(connection)) {}

  // The attachments must stay valid until messages_sent() has reached messages_posted(), or until
  // abandon() has returned.
  void post(const FrameHeader& header, Block payload, std::span<const Block> attachments);
  // Call after polling the endpoint, which may have finished the handshake.
  void resume();
  void abandon();

  uint64_t messages_posted() const { return posted_; }
  uint64_t messages_sent() const { return sent_.load(std::memory_order_acquire); }
  // These are the payloads of the messages that are waiting.
  size_t payload_bytes() const { return payload_bytes_.load(std::memory_order_relaxed); }
  // Whether the socket has taken everything.
  bool is_empty() const;

 private:
  struct Item {
    FrameHeader header;
    std::vector<std::byte> payload{};
    Block data{};  // This is what is left of an attachment.
  };

  bool send_some();
  void send_all();

  const std::shared_ptr<NetworkConnection> connection_;
  uint64_t posted_ = 0, attachments_ = 0;
  std::atomic<uint64_t> sent_{0};
  std::atomic<size_t> payload_bytes_{0};
  std::atomic<bool> is_abandoned_{false};
  std::mutex writing_;        // It is held while an attachment is read.
  mutable std::mutex mutex_;  // It guards the next two, and is never held during a system call.
  std::deque<Item> items_;
  bool has_thread_ = false;
};

// The receiving side. It has the bytes read straight into the buffers, where it can.
class AttachmentReader {
 public:
  explicit AttachmentReader(Connection& connection) : connection_(connection) {}
  AttachmentReader(const AttachmentReader&) = delete;
  ~AttachmentReader() { finish(); }

  // Takes in the attachments that have come, and returns whether their message is now at the front
  // of the ring. `allocate` gives each its buffer, or null to have it dropped.
  template <class Allocate>
  bool advance(Allocate allocate) {
    for (; connection_.in.has_frame(); connection_.announce_room()) {
      const Frame frame = connection_.in.front();
      const FrameKind kind = frame.header.kind;
      if (filled_ < size_) {
        fill(frame);
      } else if (kind == FrameKind::message) {
        return true;
      } else if (kind == FrameKind::ready_to_send) {
        begin(frame.header, allocate(frame.header.context));
      } else {
        throw ProtocolError("a frame belongs to no attachment");
      }
      connection_.in.pop(frame);
    }
    return false;
  }
  // Whether an attachment is on its way.
  bool is_reading() const { return filled_ < size_; }

 private:
  void begin(const FrameHeader& header, std::byte* target);
  void fill(const Frame& frame);
  void finish();

  Connection& connection_;
  uint64_t id_ = 0;
  std::byte* target_ = nullptr;
  size_t size_ = 0, filled_ = 0;
  bool is_placing_ = false;
};

}  // namespace mesh
