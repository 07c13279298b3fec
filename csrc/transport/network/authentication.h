#pragma once

#include "base/hmac.h"
#include "transport/handshake.h"

namespace mesh {

// The two ends of a new TCP socket prove to each other that they know the listener's key, by
// challenge and response. They exchange three messages of one fixed size, before anything else:
//
//   caller    a fresh nonce, and HMAC(key, 0 | caller's nonce)
//   listener  a fresh nonce, and HMAC(key, 1 | caller's nonce | listener's nonce)
//   caller                       HMAC(key, 2 | caller's nonce | listener's nonce)
//
// The first message can be replayed, so it proves nothing. It lets the listener drop a stranger
// without a word, which denies the stranger a MAC to test guesses of the key against.
class Authentication {
 public:
  enum class Role { caller, listener };

  Authentication(Role role, const Key& key);

  // Sends and reads what it can, and never waits. It reads nothing beyond the three messages, and
  // a wrong one has the same result as a closed socket.
  HandshakeStatus advance(int socket);
  // Whether the first message has passed.
  bool has_begun() const { return step_ > 0; }

 private:
  using Nonce = std::array<uint8_t, 16>;

  struct Message {
    Nonce nonce;
    Digest mac;
  };

  Digest mac_of_step() const;

  Role role_;
  Key key_;
  int step_ = 0;
  std::array<Nonce, 2> nonces_{};  // The caller's is first.
  Message incoming_{};
  size_t received_ = 0;
};

}  // namespace mesh
