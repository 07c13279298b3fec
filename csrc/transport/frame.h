#pragma once

// What travels from one process to another. docs/architecture.md shows the exchanges.

#include <cstdint>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/error.h"

namespace mesh {

enum class FrameKind : uint8_t {
  // The eager protocol.
  message,  // A message and its first bytes. `more` frames follow at once with the rest.
  more,     // Further bytes of the latest `message`.
  bounced,  // Either of those, with its bytes in a bounce buffer.

  // The rendezvous protocol. In all frames after the first, `count` is the rendezvous's id.
  ready_to_send,  // A message whose bytes stay with the sender for now.
  clear_to_send,  // Asks the sender to stream the bytes; with tag 1, from GPU to GPU.
  data,           // Streamed bytes.
  placed,         // Stands for `data` that is in its target already, up to the byte `context`.
  help,           // Asks the sender to copy chunks straight into the receiver's buffer. A tag
                  // of 1 says that this buffer suits a direct copy.
  finished,       // The receiver no longer needs the sender's buffer.
  withdraw,       // The sender takes the message back.

  // Payloads that move between two GPUs.
  piece,   // `tag` further bytes of a rendezvous are coming through the pipe.
  pipe,    // This goes from one end of the pipe to the other.
  broken,  // The pipe has failed, for the reason in the payload.

  // Cancel scopes, whose id is in `count`, and membership.
  scope,           // The messages that follow were sent in this scope.
  name_count,      // In this scope, the sender used the name `context` for the `tag`-th time.
  scope_left,      // The sender has cancelled this scope, for the reason in the payload.
  departure,       // The sender has left a group, or a collective of it.
  failure_notice,  // A call of the sender's has failed because the rank `tag` is gone.
  late_ranks,      // The sender's collective number `count` waits for the ranks in the payload.

  // These are only between hosts, where there is no shared memory to tell them through.
  throttle,
  peer_gone,
  control,
  goodbye,
};

struct FrameHeader {
  FrameKind kind;
  DType dtype = DType::uint8;
  uint16_t generation = 0;  // For a step of a collective, the low bits of Group::generation.
  int32_t tag = 0;
  uint64_t context = 0;  // The group.
  uint64_t count = 0;    // For a message, its elements.
};

struct Frame {
  FrameHeader header;
  const std::byte* payload;
  size_t bytes;

  // Reads a payload that must be exactly one value of this type.
  template <class Plain>
  Plain payload_as() const {
    if (bytes != sizeof(Plain)) throw ProtocolError("a frame has the wrong length");
    Plain value;
    std::memcpy(static_cast<void*>(&value), payload, sizeof value);
    return value;
  }
};

// A buffer as another process of the host finds it.
struct Location {
  static constexpr uint64_t kPrivate = ~uint64_t{0};

  uint64_t address = 0;
  uint64_t heap_offset = kPrivate;  // Where it lies in the owner's shared heap.

  bool shared() const { return heap_offset != kPrivate; }
};

}  // namespace mesh
