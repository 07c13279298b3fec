#pragma once

#include "p2p/peer.h"

namespace mesh {

// Keeps the unexpected messages of a rank within its buffer limit.
//
// A receiver always empties its rings, so that nothing is stuck behind a payload. Over the limit it
// throttles the senders, which then use the rendezvous protocol even for small messages.
class FlowControl {
 public:
  explicit FlowControl(size_t limit) : limit_(limit) {}

  size_t buffered_bytes() const { return buffered_bytes_; }

  // One message of each sender is always let in, so that two ranks can each send before receiving.
  bool admits(const Arrival& arrival) const {
    return buffered_bytes_ + arrival.bytes <= limit_ || arrival.peer->buffered_messages == 0;
  }

  void charge(Arrival& arrival) {
    if (is_step(arrival.header.tag)) return;
    constexpr size_t kBookkeeping = 256;  // With this, empty messages count too.
    arrival.charged = arrival.bytes + kBookkeeping;
    buffered_bytes_ += arrival.charged;
    Peer* peer = arrival.peer;
    if (!peer) return;
    peer->buffered_messages += arrival.header.tag >= 0;  // An object and its GPU tensors are one.
    if (buffered_bytes_ <= limit_ || std::exchange(peer->throttled, true)) return;
    throttled_.push_back(peer);
    peer->connection->throttle(true);
  }

  void refund(Arrival& arrival) {
    if (arrival.charged == 0) return;
    buffered_bytes_ -= std::exchange(arrival.charged, 0);
    if (arrival.peer) arrival.peer->buffered_messages -= arrival.header.tag >= 0;
    if (buffered_bytes_ > limit_) return;
    for (; !throttled_.empty(); throttled_.pop_back()) {
      throttled_.back()->throttled = false;
      throttled_.back()->connection->throttle(false);
    }
  }

 private:
  const size_t limit_;
  size_t buffered_bytes_ = 0;
  std::vector<Peer*> throttled_;
};

}  // namespace mesh
