#include "transport/network/tcp_stream.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <cerrno>
#include <optional>

namespace mesh {
namespace {

constexpr uint8_t kSynSent = 2;  // This is TCP_SYN_SENT, whose header clashes with linux/tcp.h.
// send() is quicker than sendmsg() by more than it costs to copy this much.
constexpr size_t kMostJoinedBytes = 8 << 10;

msghdr message_of(std::span<iovec> parts) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return message;
}

// Copies the parts into `room`, and returns their size, unless they do not fit.
std::optional<size_t> join(std::span<iovec> parts, Block room) {
  size_t bytes = 0;
  for (const iovec& part : parts) {
    if (part.iov_len > room.size() - bytes) return std::nullopt;
    copy_bytes(room.data() + bytes, part.iov_base, part.iov_len);
    bytes += part.iov_len;
  }
  return bytes;
}

ByteStream::Transfer failed_transfer() {
  if (errno == EAGAIN) return {};
  return {0, errno == ETIMEDOUT ? PeerState::unreachable : PeerState::died};
}

}  // namespace

ByteStream::Transfer TcpStream::write(std::span<iovec> parts, bool more) {
  const int socket = connection_.write_socket();
  const int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (more ? MSG_MORE : 0);
  const msghdr message = message_of(parts);
  std::byte joined[kMostJoinedBytes];
  const auto bytes = join(parts, joined);
  const ssize_t sent =
      bytes ? send(socket, joined, *bytes, flags) : sendmsg(socket, &message, flags);
  return sent < 0 ? failed_transfer() : Transfer{static_cast<size_t>(sent)};
}

ByteStream::Transfer TcpStream::write_file(FilePlace from, size_t bytes) {
  auto offset = static_cast<off_t>(from.offset);
  const ssize_t sent = sendfile(connection_.write_socket(), from.file, &offset, bytes);
  return sent < 0 ? failed_transfer() : Transfer{static_cast<size_t>(sent)};
}

ByteStream::Transfer TcpStream::read(std::span<iovec> parts) {
  msghdr message = message_of(parts);
  const int socket = connection_.read_socket();
  const ssize_t got = parts.size() == 1
                          ? recv(socket, parts[0].iov_base, parts[0].iov_len, MSG_DONTWAIT)
                          : recvmsg(socket, &message, MSG_DONTWAIT);
  if (got == 0) return {0, PeerState::died};
  return got < 0 ? failed_transfer() : Transfer{static_cast<size_t>(got)};
}

// Closing a socket that has unread data resets it, and discards what is not acknowledged yet.
bool TcpStream::is_delivered() {
  int unacknowledged = 0;
  ioctl(connection_.write_socket(), SIOCOUTQ, &unacknowledged);
  return unacknowledged == 0;
}

void tune_tcp_socket(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // The kernels exchange the heartbeats, so that a rank which is merely stopped still answers.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_KEEPCNT, kSilentSeconds);
}

void tune_tcp_listener(int socket) {
  // A caller that is kept back gets no keepalives, so this is well below kSilentSeconds.
  const int seconds = 3;
  setsockopt(socket, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);
}

bool SilenceDetector::has_timed_out(int socket, bool is_expected) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return false;
  const bool heard = info.tcpi_state != kSynSent &&
                     (info.tcpi_segs_in == 0 || info.tcpi_segs_in != segments_seen_);
  segments_seen_ = info.tcpi_segs_in;
  silent_seconds_ = heard || is_expected ? 0 : silent_seconds_ + 1;
  return silent_seconds_ >= kSilentSeconds;
}

}  // namespace mesh
