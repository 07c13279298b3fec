#pragma once

// What travels from one rank to another. docs/architecture.md shows the exchanges.

#include <atomic>
#include <cstdint>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/error.h"

namespace mesh {

enum class FrameKind : uint8_t {
  message,        // A message and its first bytes; `more` frames follow at once with the rest.
  more,           // Further bytes of the latest `message`.
  bounced,        // Either of those, with its bytes in a buffer.
  ready_to_send,  // A message whose bytes stay with the sender for now.
  clear_to_send,  // To the sender: stream the bytes of an offer; with tag 1, from GPU to GPU.
  data,           // Streamed bytes of an offer.
  help,           // To the sender: copy chunks of an offer straight into my buffer.
  finished,       // To the sender: I no longer need the offer's buffer or ticket.
  withdraw,       // The sender takes an offer back.
  leave,          // The sender takes no further part in a group.
  blame,          // A call of the sender's has failed because the rank `tag` is gone.
  piece,          // `tag` further bytes of an offer are coming through the pipe between our GPUs.
  pipe,           // From one end of that pipe to the other.
  broken,         // That pipe has failed, for the reason in the payload.
  // Only on a link, where shared memory cannot tell these.
  throttle,
  goodbye,
};

struct FrameHeader {
  FrameKind kind;
  DType dtype = DType::uint8;
  // The actor call during which a message was sent. In a step of a collective, Group::renewals.
  uint16_t call = 0;
  int32_t tag = 0;
  uint64_t context = 0;  // The group.
  uint64_t count = 0;    // Elements in a message or offer; in replies and data, the offer's id.
};

// A buffer as another process of the host finds it.
struct Location {
  static constexpr uint64_t kPrivate = ~uint64_t{0};

  uint64_t address = 0;
  uint64_t heap_offset = kPrivate;  // Where it lies in the owner's shared heap.

  bool shared() const { return heap_offset != kPrivate; }
};

struct Offer {
  static constexpr uint64_t kNoTicket = ~uint64_t{0};

  static constexpr uint64_t kOnGpu = kNoTicket - 1;  // Then `source` has the address of the pipe.

  bool has_ticket() const { return ticket < kOnGpu; }

  uint64_t id;
  uint64_t ticket;  // With one, the receiver copies from `source` by itself.
  Location source;
};

// Why a member left a group.
struct Departure {
  enum Cause : int32_t { destroyed, timed_out, interrupted, lost_peer, closed, failed, set_back };

  Cause cause;
  int32_t culprit;  // The global rank that died, for lost_peer.
};

inline Departure departure_for(const Error& error) {
  return {error.failure == Failure::peer_died ? Departure::lost_peer
          : error.failure == Failure::timeout ? Departure::timed_out
          : error.is_setback                  ? Departure::set_back
                                              : Departure::failed,
          error.rank};
}

// The shared state of one direct copy. The receiver claims chunks from the front and the sender
// from the back. The sender reuses a ticket only after the receiver's `done`.
struct alignas(kCacheLine) Ticket {
  enum State : uint32_t { open, taken, withdrawn };

  std::atomic<State> state;       // Whoever leaves `open` first decides whether the message counts.
  std::atomic<uint64_t> claimed;  // Chunks claimed from either end.
  std::atomic<uint64_t> pushed;   // Chunks that the sender has finished.
};

}  // namespace mesh
