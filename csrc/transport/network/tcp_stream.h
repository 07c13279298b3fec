#pragma once

#include "transport/network/byte_stream.h"
#include "transport/socket_connection.h"

namespace mesh {

// The bytes of a connection's own sockets. Each write or read is one system call.
class TcpStream final : public ByteStream {
 public:
  explicit TcpStream(const SocketConnection& connection) : connection_(connection) {}

  Transfer write(std::span<iovec> parts, bool more) override;
  bool writes_files() const override { return true; }
  Transfer write_file(FilePlace from, size_t bytes) override;
  Transfer read(std::span<iovec> parts) override;
  bool is_delivered() override;

 private:
  const SocketConnection& connection_;
};

// A host counts as unreachable when nothing has come from it for this many seconds.
inline constexpr int kSilentSeconds = 7;

// Turns off Nagle's algorithm, and turns on keepalives. An accepted socket needs this too, since it
// inherits only what its listener had at the moment of the call.
void tune_tcp_socket(int socket);
// Has the kernel keep a caller back until it has sent something, so that a peer is never mistaken
// for a silent stranger.
void tune_tcp_listener(int socket);

// Finds a cut network. Keepalives alone do not, since they pause while data waits for its
// acknowledgement.
class SilenceDetector {
 public:
  // Call about once a second. With `is_expected`, the peer's kernel has reason to be quiet.
  bool has_timed_out(int socket, bool is_expected);

 private:
  uint32_t segments_seen_ = 0;
  int silent_seconds_ = 0;
};

}  // namespace mesh
