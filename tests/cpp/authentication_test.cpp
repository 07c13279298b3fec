// Who may connect over TCP, and what a stranger can cost.

#include <poll.h>
#include <sys/socket.h>

#include "parties.h"

namespace mesh::test {
namespace {

constexpr size_t kMessageBytes = 48;

std::string to_hex(const Digest& digest) {
  std::string text;
  for (const uint8_t byte : digest)
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return text;
}

std::string mac_of(const std::string& key, const std::string& text) {
  return to_hex(hmac_sha256(std::vector<uint8_t>(key.begin(), key.end()),
                            std::vector<uint8_t>(text.begin(), text.end())));
}

// Returns a socket that is connected to the party's TCP port, and has sent these bytes.
Descriptor connect_raw(const Party& party, const std::string& bytes) {
  Descriptor socket = dial(party.listeners.address(false));
  pollfd request{socket.get(), POLLOUT, 0};
  CHECK(::poll(&request, 1, 10'000) == 1);
  CHECK(::send(socket.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  return socket;
}

// Returns all that the party says on this socket before it closes it.
std::string read_to_the_end(Party& party, const Descriptor& socket) {
  std::string all;
  poll_until({&party}, [&] {
    char buffer[256];
    const ssize_t got = recv(socket.get(), buffer, sizeof buffer, 0);
    if (got > 0) all.append(buffer, got);
    return got == 0 || (got < 0 && errno != EAGAIN);
  });
  return all;
}

// Runs both sides through a relay that flips one bit of one byte, and records what passes.
struct Exchange {
  Exchange(const Key& callers_key, const Key& listeners_key, size_t flipped = ~size_t{0}) {
    Authentication sides[] = {{Authentication::Role::caller, callers_key},
                              {Authentication::Role::listener, listeners_key}};
    int pairs[2][2];
    std::vector<Descriptor> owned;
    for (auto& pair : pairs) {
      CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
      owned.emplace_back(pair[0]), owned.emplace_back(pair[1]);
    }
    for (int turn = 0; turn < 400; ++turn) {
      const int side = turn % 2;
      if (status[side] == HandshakeStatus::incomplete)
        status[side] = sides[side].advance(pairs[side][0]);
      char byte;
      if (recv(pairs[side][1], &byte, 1, 0) != 1) continue;
      if (transcript.size() == flipped) byte ^= 1 << flipped % 8;
      transcript += byte;
      CHECK(::send(pairs[1 - side][1], &byte, 1, 0) == 1);
    }
  }

  HandshakeStatus status[2] = {};  // The caller's is first.
  std::string transcript;
};

}  // namespace

TEST(hmac_gives_the_results_of_rfc_4231) {
  CHECK(mac_of(std::string(20, 0x0b), "Hi There") ==
        "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
  CHECK(mac_of("Jefe", "what do ya want for nothing?") ==
        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  CHECK(mac_of(std::string(131, char(0xaa)),
               "Test Using Larger Than Block-Size Key - Hash Key First") ==
        "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

// Each digest supplies the next key and text. The last was computed with Python's hmac module.
TEST(hmac_pads_keys_and_texts_of_every_length) {
  Digest digest{};
  for (size_t length = 0; length < 200; ++length) {
    std::vector<uint8_t> repeated;
    for (int i = 0; i < 7; ++i) repeated.insert(repeated.end(), digest.begin(), digest.end());
    digest =
        hmac_sha256(std::span(repeated).first(length), std::span(repeated).first(199 - length));
  }
  CHECK(to_hex(digest) == "2694685d214dd99a661876046682f72ea14ab67261a7715023c377734b4d7b7f");
}

TEST(an_exchange_is_new_each_time_and_does_not_show_the_key) {
  Key key;
  key.fill('k');
  const Exchange first(key, key), second(key, key);
  CHECK(first.status[0] == HandshakeStatus::complete && first.status[1] == first.status[0]);
  CHECK(first.transcript.size() == 3 * kMessageBytes &&
        first.transcript.find("kkkkkk") == std::string::npos);
  for (size_t offset = 0; offset < first.transcript.size(); offset += 16)
    CHECK(second.transcript.find(first.transcript.substr(offset, 16)) == std::string::npos);
}

TEST(any_changed_bit_of_the_exchange_ends_it) {
  for (size_t flipped = 0; flipped < 3 * kMessageBytes; ++flipped) {
    const Trace trace(concat("byte ", flipped));
    const Exchange exchange({1}, {1}, flipped);
    const int reader = flipped / kMessageBytes == 1 ? 0 : 1;
    CHECK(exchange.status[reader] == HandshakeStatus::closed);
    CHECK(exchange.status[1] != HandshakeStatus::complete);
  }
}

TEST(a_caller_with_another_key_is_not_answered) {
  Party caller(1), callee(2);
  Address address = callee.listeners.address(false);
  address.key.back() ^= 1;
  const auto connection = caller.endpoint.connect(address, 2);
  poll_until({&caller, &callee}, [&] { return connection->state() != PeerState::alive; });
  CHECK(!connection->is_established() && callee.endpoint.connections().empty());
  CHECK(read_to_the_end(callee, connect_raw(callee, std::string(1000, 'x'))).empty());
}

TEST(a_recorded_exchange_cannot_be_replayed) {
  Party callee(2);
  const Key key = callee.listeners.address().key;
  const std::string recorded = Exchange(key, key).transcript;
  const Hello hello{.sender = 1};
  const Descriptor socket =
      connect_raw(callee, recorded.substr(0, kMessageBytes) + recorded.substr(2 * kMessageBytes) +
                              std::string(reinterpret_cast<const char*>(&hello), sizeof hello));
  CHECK(read_to_the_end(callee, socket).size() <= kMessageBytes);
  CHECK(callee.endpoint.connections().empty());
}

TEST(a_listener_without_the_key_gets_no_frame) {
  Party caller(1);
  Listeners listeners;
  const auto sockets = listeners.take();
  const auto connection = caller.endpoint.connect(listeners.address(false), 2);
  post(*connection, 5);
  const Descriptor impostor(accept(sockets[1].get(), nullptr, nullptr));
  char first[kMessageBytes], rest[1];
  poll_until({&caller},
             [&] { return recv(impostor.get(), first, sizeof first, MSG_DONTWAIT) > 0; });
  CHECK(::send(impostor.get(), first, sizeof first, 0) == sizeof first);
  poll_until({&caller}, [&] { return connection->state() != PeerState::alive; });
  CHECK(!connection->is_established() && recv(impostor.get(), rest, 1, MSG_DONTWAIT) <= 0);
}

TEST(strangers_that_stall_cost_few_descriptors_and_push_out_no_peer) {
  Party caller(1), callee(2);
  const auto connection = caller.dial(callee, false);
  post(*connection, 5);
  // The peer's handshake has begun, and stays unfinished while the strangers come.
  const size_t before = count_open_descriptors();
  poll_until({&caller, &callee}, [&] { return count_open_descriptors() > before; });
  std::vector<Descriptor> strangers;
  for (int i = 0; i < 400; ++i) {
    strangers.push_back(connect_raw(callee, std::string(i % kMessageBytes, 'x')));
    callee.poll();
    CHECK(count_open_descriptors() - before - strangers.size() <= 1 + 32);
  }
  CHECK(take({&callee, &caller}) == 5);
}

}  // namespace mesh::test
