#pragma once

#include <cstdint>

namespace mesh {

enum class PeerState : uint32_t {
  alive,
  shut_down,
  vanished,     // It was gone before it could be connected, so how it ended is not known.
  crashed,      // It shut down on its way out from an uncaught exception.
  died,         // Its process ended without shutting down.
  unreachable,  // Its host stopped answering.
  garbled,      // It sent what makes no sense.
  excluded,     // It takes this process to be gone, and no longer answers it.
  refused,      // One of the two processes had no descriptors or memory left for a connection.
};

constexpr bool is_death(PeerState state) { return state >= PeerState::crashed; }
// The other states say only what one connection has seen, which means nothing to a third process.
constexpr bool concerns_others(PeerState state) {
  return state == PeerState::shut_down || (is_death(state) && state <= PeerState::unreachable);
}

// Says that a process is gone. It is passed on by those that saw it.
struct Notice {
  uint64_t peer;
  PeerState state;
};

}  // namespace mesh
