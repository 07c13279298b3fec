#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "transport/peer_state.h"

namespace mesh {

// A listener's secret, which both ends of a TCP socket must prove that they know. On one host the
// kernel vouches for the user instead.
using Key = std::array<uint8_t, 32>;
Key to_key(std::string_view bytes);

// Where a process listens: at an abstract Unix socket if it is on this host, and else on TCP.
struct Address {
  std::string socket_name{};
  std::string ip{};  // In numeric form.
  uint16_t port = 0;
  Key key{};
  std::string forward_to{};  // If the port is a Gateway's, this names the Unix socket behind it.

  bool is_local() const { return !socket_name.empty(); }
};

// How a process introduces itself to another. It sends all else on the same socket.
struct Hello {
  static constexpr uint64_t kMagic = 0x31'6e'6f'63'68'73'65'6d;  // "meshcon1"

  uint64_t magic = kMagic;
  uint64_t generation = 0;
  uint64_t sender = 0;
  PeerState refusal = PeerState::alive;  // Any other value ends the connection in that state.
  uint32_t unused = 0;
  std::array<char, 64> forward_to{};  // See Address. The gateway passes this hello on.
  // The rest is only for shared memory.
  uint64_t ring_capacity = 0;
  uint64_t probe_address = 0, probe_value = 0;
  uint32_t bucket = 0;
  int32_t pid = 0;
};

enum class HandshakeStatus { incomplete, complete, closed, unreachable };

// What it means for a handshake that its socket has failed with this errno.
HandshakeStatus status_of_error(int code);

// A peer's hello, as far as it has come.
struct IncomingHello {
  // Reads nothing beyond the hello, and never waits.
  HandshakeStatus read(int socket);

  Hello hello;
  std::vector<Descriptor> files;  // Fewer than were sent, if this process has no room for them.
  size_t received = 0;
};

inline constexpr size_t kHelloFiles = 3;

// Returns 0 or an errno. So few bytes always fit into a socket that is connected and unused.
int send_hello(int socket, const Hello& hello, const std::vector<int>& files = {});

// Starts to connect, without waiting. Returns no descriptor if nobody of ours listens there, and
// throws if this process lacks the means.
Descriptor dial(const Address& address);

bool is_own_user(int unix_socket);

}  // namespace mesh
