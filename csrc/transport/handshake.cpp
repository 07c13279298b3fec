#include "transport/handshake.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace mesh {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Packet {
  Packet(void* data, size_t bytes) : part{data, bytes} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(kHelloFiles * sizeof(int))]{};
};

Descriptor dial_unix(const std::string& name) {
  sockaddr_un target{};
  target.sun_family = AF_UNIX;
  if (name.size() >= sizeof target.sun_path)
    fail(Failure::bad_value, "a socket's name is too long");
  name.copy(target.sun_path + 1, name.size());
  Descriptor connection(socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0));
  if (!connection) fail_system("open a connection");
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  if (connect(connection.get(), reinterpret_cast<sockaddr*>(&target), length) == 0)
    return is_own_user(connection.get()) ? std::move(connection) : Descriptor();
  if (errno == EAGAIN)
    fail(Failure::other, "could not connect: too many processes wait for this peer to answer");
  if (errno != ECONNREFUSED) fail_system("open a connection");
  return {};
}

Descriptor dial_tcp(const std::string& ip, uint16_t port) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found) != 0)
    fail(Failure::bad_value, "'", ip, "' is no numeric address");
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> target(found, freeaddrinfo);
  Descriptor connection(socket(target->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (!connection) fail_system("open a connection");
  if (connect(connection.get(), target->ai_addr, target->ai_addrlen) == 0 || errno == EINPROGRESS)
    return connection;
  if (errno == ECONNREFUSED) return {};
  fail_system(concat("connect to ", ip, " port ", port,
                     " (if that host has another address, set MESH_ADDRESS there)"));
}

}  // namespace

Key to_key(std::string_view bytes) {
  Key key{};
  if (bytes.size() != key.size()) fail(Failure::bad_value, "a key has ", key.size(), " bytes");
  std::memcpy(key.data(), bytes.data(), key.size());
  return key;
}

HandshakeStatus status_of_error(int code) {
  if (code == EAGAIN) return HandshakeStatus::incomplete;
  const bool is_unreachable = code == EHOSTUNREACH || code == ENETUNREACH || code == ETIMEDOUT;
  return is_unreachable ? HandshakeStatus::unreachable : HandshakeStatus::closed;
}

HandshakeStatus IncomingHello::read(int socket) {
  // A reset is reported once, ahead of what the peer had sent before it.
  for (int resets = 0; received < sizeof hello;) {
    Packet packet(reinterpret_cast<char*>(&hello) + received, sizeof hello - received);
    packet.header.msg_control = packet.control;
    packet.header.msg_controllen = sizeof packet.control;
    const ssize_t got = recvmsg(socket, &packet.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got < 0 && (errno == EINTR || (errno == ECONNRESET && resets++ == 0))) continue;
    if (got <= 0) return status_of_error(got < 0 ? errno : EPIPE);
    received += got;
    const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
    if (!rights || rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS) continue;
    for (size_t offset = 0; CMSG_LEN(offset) < rights->cmsg_len; offset += sizeof(int)) {
      int file;
      std::memcpy(&file, CMSG_DATA(rights) + offset, sizeof file);
      files.emplace_back(file);
    }
  }
  return HandshakeStatus::complete;
}

int send_hello(int socket, const Hello& hello, const std::vector<int>& files) {
  Packet packet(const_cast<Hello*>(&hello), sizeof hello);
  if (const size_t bytes = std::min(files.size(), kHelloFiles) * sizeof(int)) {
    packet.header.msg_control = packet.control;
    packet.header.msg_controllen = CMSG_SPACE(bytes);
    cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(bytes);
    std::memcpy(CMSG_DATA(rights), files.data(), bytes);
  }
  const ssize_t sent = sendmsg(socket, &packet.header, MSG_DONTWAIT | MSG_NOSIGNAL);
  return sent == sizeof hello ? 0 : sent < 0 ? errno : EPIPE;
}

Descriptor dial(const Address& address) {
  return address.is_local() ? dial_unix(address.socket_name) : dial_tcp(address.ip, address.port);
}

bool is_own_user(int unix_socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(unix_socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace mesh
