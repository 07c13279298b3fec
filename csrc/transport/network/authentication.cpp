#include "transport/network/authentication.h"

#include <sys/random.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"

namespace mesh {

Authentication::Authentication(Role role, const Key& key) : role_(role), key_(key) {
  Nonce& own = nonces_[role == Role::listener];
  if (getrandom(own.data(), own.size(), 0) != std::ssize(own)) fail_system("draw a nonce");
}

Digest Authentication::mac_of_step() const {
  std::array<uint8_t, 1 + 2 * sizeof(Nonce)> text{static_cast<uint8_t>(step_)};
  std::ranges::copy(nonces_[0], &text[1]);
  if (step_ > 0) std::ranges::copy(nonces_[1], &text[1 + sizeof(Nonce)]);
  return hmac_sha256(key_, text);
}

HandshakeStatus Authentication::advance(int socket) {
  for (; step_ < 3; ++step_) {
    Nonce& nonce = nonces_[step_ % 2];
    if ((step_ % 2 == 0) == (role_ == Role::caller)) {
      // So few bytes fit whole into the socket, once it is connected.
      const Message message{nonce, mac_of_step()};
      const ssize_t sent = send(socket, &message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent != sizeof message) return status_of_error(sent < 0 ? errno : EPIPE);
      continue;
    }
    for (auto* first = reinterpret_cast<char*>(&incoming_); received_ < sizeof incoming_;) {
      const ssize_t got =
          recv(socket, first + received_, sizeof incoming_ - received_, MSG_DONTWAIT);
      if (got <= 0) return status_of_error(got < 0 ? errno : EPIPE);
      received_ += got;
    }
    received_ = 0;
    if (step_ < 2) nonce = incoming_.nonce;
    if (incoming_.nonce != nonce || !equal_in_constant_time(incoming_.mac, mac_of_step()))
      return HandshakeStatus::closed;
  }
  return HandshakeStatus::complete;
}

}  // namespace mesh
