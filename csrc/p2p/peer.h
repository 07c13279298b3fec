#pragma once

#include "p2p/arrival.h"
#include "p2p/outbox.h"

namespace mesh {

// What the protocols keep for one rank. It exists from the first use of that rank on.
struct Peer {
  Peer(int rank, std::shared_ptr<Connection> given, const Outbox::Context& context)
      : rank(rank), connection(std::move(given)), outbox(rank, *connection, context) {}

  const int rank;
  const std::shared_ptr<Connection> connection;
  Outbox outbox;

  // The rest is about what comes from that rank.
  std::unordered_map<uint64_t, ArrivalPtr> incomplete;  // These are by their rendezvous's id.
  std::deque<ArrivalPtr> announced;                     // The oldest is first.
  std::deque<std::pair<uint64_t, size_t>> pieces;  // These are in the GPU pipe: an id, and bytes.
  uint64_t scope = 0;                              // Its next message was sent in this scope.
  size_t buffered_messages = 0;
  bool throttled = false;
};

}  // namespace mesh
