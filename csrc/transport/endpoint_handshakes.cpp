// How an Endpoint accepts callers, and takes a socket from its first byte to a connection.

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <utility>

#include "transport/endpoint.h"
#include "transport/network/tcp_stream.h"

namespace mesh {
namespace {

constexpr Duration kGreetingTimeout = 30s;
// A peer speaks at once, so a caller that stays silent this long is a stranger.
constexpr Duration kSilentCallerTimeout = 60s;
// Beyond this many TCP callers that have shown no sign of the key, the oldest is dropped at once.
constexpr size_t kMostStrangers = 32;
// Beyond this many unfinished handshakes of any kind, those that have stalled are dropped.
constexpr size_t kMostHandshakes = 256;
constexpr Duration kStalledAfter = 10s;
// After this many TCP callers, the established connections get their turn.
constexpr int kAcceptsPerTurn = 64;

bool is_readable(int socket) {
  pollfd request{socket, POLLIN, 0};
  return ::poll(&request, 1, 0) > 0 && (request.revents & (POLLIN | POLLHUP | POLLERR)) != 0;
}

int accept_one(int listener) {
  for (;;) {
    const int socket = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket >= 0 || (errno != EINTR && errno != ECONNABORTED)) return socket;
  }
}

// A process with no descriptors left closes this one to accept a caller, so that it can say so.
std::atomic<int> spare_descriptor{-1};

void keep_spare_descriptor() {
  if (spare_descriptor.load() >= 0) return;
  const int replaced = spare_descriptor.exchange(open("/dev/null", O_RDONLY | O_CLOEXEC));
  if (replaced >= 0) close(replaced);
}

}  // namespace

void Endpoint::listen(Descriptor listener) {
  int domain = 0;
  socklen_t size = sizeof domain;
  const int socket = listener.get();
  if (getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &size) != 0 ||
      fcntl(socket, F_SETFL, O_NONBLOCK) != 0)
    fail_system("listen for connections");
  if (domain != AF_UNIX) tune_tcp_listener(socket);
  keep_spare_descriptor();
  const std::lock_guard lock(mutex_);
  epoll_->add(socket, false);
  listeners_.emplace(socket, Listener{std::move(listener), domain == AF_UNIX});
}

Endpoint::Watched& Endpoint::watch(int socket, Watched watched) {
  // A Unix socket reports room each time its peer reads, which would wake us for nothing.
  epoll_->add(socket, !watched.is_local);
  return sockets_.insert_or_assign(socket, std::move(watched)).first->second;
}

void Endpoint::unwatch(int socket) {
  epoll_->remove(socket);
  std::erase(callers_, socket);
  const auto found = sockets_.find(socket);
  if (found == sockets_.end()) return;
  const bool held_spare_descriptor = found->second.holds_spare_descriptor;
  sockets_.erase(found);
  if (held_spare_descriptor) keep_spare_descriptor();
}

Hello Endpoint::own_hello() const {
  return {.generation = options_.generation, .sender = options_.id};
}

void Endpoint::greet(const ConnectionPtr& connection) {
  Hello hello = own_hello();
  connection->forward_to_.copy(hello.forward_to.data(), hello.forward_to.size());
  connection->greet(hello);
  if (connection->retry_greeting()) return;
  ungreeted_.emplace_back(Clock::now() + kGreetingTimeout, connection);
  is_greeting_.store(true, std::memory_order_relaxed);
}

void Endpoint::retry_greetings(Instant now) {
  std::erase_if(ungreeted_, [&](const auto& entry) {
    const auto& [deadline, connection] = entry;
    try {
      if (connection->retry_greeting()) return poller_.signals()->doorbell.ring(), true;
      if (now < deadline) return false;
    } catch (const Error&) {
      // It ends as it does at the deadline.
    }
    send_refusal(connection->write_socket(), PeerState::refused);
    connection->end(PeerState::refused);
    report_if_ended(connection);
    return true;
  });
  is_greeting_.store(!ungreeted_.empty(), std::memory_order_relaxed);
}

// A caller's first messages lie in the ring that its hello brings, and a refusal would lose them.
bool Endpoint::waits_for_descriptors() {
  if (options_.shortage_limit == 0s) return false;
  std::array<Descriptor, kHelloFiles + 2> trial;  // The other two are a socket and our own ring.
  for (Descriptor& descriptor : trial) descriptor = Descriptor(fcntl(fd(), F_DUPFD_CLOEXEC, 0));
  if (trial.back()) return false;
  short_since_ = std::min(short_since_, Clock::now());
  return Clock::now() - short_since_ < options_.shortage_limit;
}

void Endpoint::retry_handshakes() {
  if (waits_for_descriptors()) return;
  std::vector<int> waiting;
  for (const auto& [socket, watched] : sockets_) {
    if (watched.incoming) waiting.push_back(socket);
  }
  for (const int socket : waiting) serve(socket);
  accept_all();
  if (!waits_for_descriptors()) short_since_ = kNever;
}

void Endpoint::accept_all() {
  for (const auto& [socket, listener] : listeners_) accept_from(listener);
}

void Endpoint::accept_from(const Listener& listener) {
  const int listening = listener.socket.get();
  for (int turn = 0; is_readable(listening) && !waits_for_descriptors(); ++turn) {
    if (!listener.is_local && turn == kAcceptsPerTurn) return epoll_->raise(listening);
    Descriptor accepted(accept_one(listening));
    if (!accepted && (errno == EAGAIN || errno == EINVAL || !refuse_next(listener))) return;
    if (accepted && (!listener.is_local || is_own_user(accepted.get())))
      admit(std::move(accepted), listener.is_local, false);
  }
}

// Returns false if it had to close the socket for lack of memory.
bool Endpoint::admit(Descriptor accepted, bool is_local, bool holds_spare_descriptor) {
  const int socket = accepted.get();
  try {
    Watched caller{.is_local = is_local, .holds_spare_descriptor = holds_spare_descriptor};
    if (!is_local) {
      tune_tcp_socket(socket);
      caller.authentication.emplace(Authentication::Role::listener, options_.key);
    }
    watch(socket, std::move(caller)).accepted = std::move(accepted);
  } catch (const Error&) {
    if (is_local) send_refusal(socket, PeerState::refused);
    return false;
  }
  callers_.push_back(socket);
  serve(socket);
  if (callers_.empty() || callers_.back() != socket) return true;
  start_pulse();
  if (!is_local && !sockets_.at(socket).has_shown_key()) drop_strangers(Clock::now());
  return true;
}

void Endpoint::drop_strangers(Instant now) {
  size_t strangers = 0, others = 0;
  const std::vector<int> callers = callers_;
  for (const int socket : callers | std::views::reverse) {
    const Watched& caller = sockets_.at(socket);
    const Duration age = now - caller.since;
    // A peer that has shown the key may be stopped half-way for any time, and must not be lost.
    const bool is_silent = caller.is_local || !caller.has_shown_key();
    const bool is_surplus = !caller.is_local && is_silent
                                ? ++strangers > kMostStrangers
                                : ++others > kMostHandshakes && age > kStalledAfter;
    if (is_surplus || (is_silent && age > kSilentCallerTimeout)) unwatch(socket);
  }
}

// Returns whether it found a caller.
bool Endpoint::refuse_next(const Listener& listener) {
  if (const int spare = spare_descriptor.exchange(-1); spare >= 0) close(spare);
  Descriptor accepted(accept_one(listener.socket.get()));
  const bool found = bool(accepted);
  // Another thread or caller has taken the spare descriptor's place, so the next pulse tries again.
  if (!found && errno != EAGAIN) start_pulse();
  // The refusal waits for the hello, since this side must learn which peer it has turned away.
  if (!found || !admit(std::move(accepted), listener.is_local, true)) keep_spare_descriptor();
  return found;
}

void Endpoint::send_refusal(int socket, PeerState why) const {
  Hello refusal = own_hello();
  refusal.refusal = why;
  send_hello(socket, refusal);
}

// A peer's hello and frames come before any sign of its end, but perhaps on a socket that we have
// not looked at yet.
void Endpoint::read_pending_hellos() {
  accept_all();
  for (const int socket : std::vector(callers_)) serve(socket);
}

HandshakeStatus Endpoint::shake_hands(int socket, Watched& watched) {
  if (watched.authentication) {
    const HandshakeStatus status = watched.authentication->advance(socket);
    if (status != HandshakeStatus::complete) return status;
    watched.authentication.reset();
    if (watched.connection) greet(watched.connection);
  }
  if (watched.is_deferred) return HandshakeStatus::complete;
  const bool needs_files =
      watched.is_local && !(watched.connection && watched.connection->is_established());
  if (!is_readable(socket) || (needs_files && waits_for_descriptors()))
    return HandshakeStatus::incomplete;
  return watched.incoming->read(socket);
}

bool Endpoint::is_valid(const Hello& hello) const {
  return hello.magic == Hello::kMagic && hello.generation == options_.generation &&
         hello.refusal == PeerState::alive;
}

// Whether the peer will answer our TCP call and drop its own. Until our hello has left, the peer
// does not know of our call, and we can drop that instead.
bool Endpoint::own_call_prevails(uint64_t peer) const {
  const auto known = by_peer_.find(peer);
  if (peer <= options_.id || known == by_peer_.end() || known->second->state() != PeerState::alive)
    return false;
  const auto own = sockets_.find(known->second->write_socket());
  return own != sockets_.end() && !own->second.authentication && own->second.incoming;
}

void Endpoint::serve_deferred_callers() {
  for (const int socket : std::vector(callers_)) {
    const auto found = sockets_.find(socket);
    if (found != sockets_.end() && found->second.is_deferred) serve(socket);
  }
}

void Endpoint::on_call(Watched& watched, bool has_hello) {
  const int socket = watched.accepted.get();
  if (!has_hello || !is_valid(watched.incoming->hello)) return unwatch(socket);
  if (watched.holds_spare_descriptor) {
    events_.notices.push_back({watched.incoming->hello.sender, PeerState::refused});
    send_refusal(socket, PeerState::refused);
    return unwatch(socket);
  }
  if (options_.forwards) return forward(socket, watched.incoming->hello), unwatch(socket);
  if (watched.is_local && watched.incoming->hello.forward_to[0] != 0) {
    IncomingHello incoming = std::move(*watched.incoming);
    unwatch(socket);
    return adopt_forwarded(std::move(incoming));
  }
  const uint64_t peer = watched.incoming->hello.sender;
  // Closing this call would look like our end to the peer, if ours has not reached it yet.
  if ((watched.is_deferred = !watched.is_local && own_call_prevails(peer))) return;
  IncomingHello incoming = *std::exchange(watched.incoming, std::nullopt);
  std::erase(callers_, socket);
  const auto turn_away = [&](PeerState known) {
    send_refusal(socket, known == PeerState::refused ? known : PeerState::excluded);
    unwatch(socket);
  };
  if (const auto found = turned_away_.find(peer); found != turned_away_.end())
    return turn_away(found->second);

  if (const auto known = by_peer_.find(peer); known != by_peer_.end()) {
    // Both sides have dialled.
    const ConnectionPtr connection = known->second;
    if (connection->is_established() || connection->state() != PeerState::alive ||
        connection->is_remote() == watched.is_local)
      return turn_away(connection->state());
    watched.connection = connection;
    if (watched.is_local) {
      connection->second_socket_ = std::move(watched.accepted);
    } else {
      if (connection->first_socket_) unwatch(connection->write_socket());
      connection->first_socket_ = std::move(watched.accepted);
      greet(connection);
    }
    return establish(connection, incoming);
  }

  try {
    // The socket moves in afterwards, since it must stay open for a refusal.
    ConnectionPtr connection = make_connection({}, watched.is_local);
    connection->first_socket_ = std::move(watched.accepted);
    watched.connection = connection;
    connection->peer_id_ = peer;
    greet(connection);
  } catch (const Error&) {
    send_refusal(socket, PeerState::refused);
    events_.notices.push_back({peer, PeerState::refused});
    return unwatch(socket);
  }
  if (options_.one_connection_per_peer) by_peer_.emplace(peer, watched.connection);
  events_.has_accepted = true;
  establish(watched.connection, incoming);
}

// If nobody listens at that name, the caller sees its socket close, as it would on this host.
void Endpoint::forward(int socket, const Hello& hello) try {
  const auto& name = hello.forward_to;
  if (name[0] == 0) return;
  const Descriptor target = dial({std::string(name.begin(), std::ranges::find(name, 0))});
  const int code = target ? send_hello(target.get(), hello, {socket}) : 0;
  if (code != 0 && code != EPIPE && code != ECONNRESET) send_refusal(socket, PeerState::refused);
} catch (const Error&) {
  send_refusal(socket, PeerState::refused);
}

// The gateway runs as this user, and has checked the key.
void Endpoint::adopt_forwarded(IncomingHello incoming) {
  const Notice refusal{incoming.hello.sender, PeerState::refused};
  if (incoming.files.empty()) return events_.notices.push_back(refusal);
  Descriptor accepted = std::move(incoming.files[0]);
  const int socket = accepted.get();
  try {
    watch(socket, {.is_local = false, .incoming = std::move(incoming)}).accepted =
        std::move(accepted);
  } catch (const Error&) {
    send_refusal(socket, PeerState::refused);
    return events_.notices.push_back(refusal);
  }
  on_call(sockets_.at(socket), true);
  serve(socket);
}

void Endpoint::on_answer(Watched& watched, HandshakeStatus status) {
  const ConnectionPtr connection = watched.connection;
  const bool has_hello = status == HandshakeStatus::complete;
  const bool is_answer = has_hello && is_valid(watched.incoming->hello);
  if (std::exchange(watched.authentication, std::nullopt)) connection->abandon_greeting();
  IncomingHello incoming = *std::exchange(watched.incoming, std::nullopt);
  if (const PeerState why = incoming.hello.refusal;
      has_hello && (why == PeerState::refused || why == PeerState::excluded))
    return connection->end(why);
  if (status == HandshakeStatus::unreachable) return connection->end(PeerState::unreachable);
  if (connection->is_established() || connection->state() != PeerState::alive) return;
  if (is_answer) return establish(connection, incoming);
  connection->unanswered_.store(true);
  unanswered_.emplace_back(Clock::now() + options_.patience, connection);
}

void Endpoint::establish(const ConnectionPtr& connection, IncomingHello& incoming) try {
  connection->establish(incoming);
  poller_.add(connection);
} catch (const Error&) {
  connection->close(PeerState::refused);
  connection->end(PeerState::refused);
}

void Endpoint::stop_listening() {
  const std::lock_guard lock(mutex_);
  // A Unix socket then refuses new callers, and still hands over those that have connected.
  for (const auto& [socket, listener] : listeners_) {
    if (listener.is_local) shutdown(socket, SHUT_RD);
  }
  read_pending_hellos();
  for (const auto& [socket, listener] : listeners_) epoll_->remove(socket);
  listeners_.clear();
}

}  // namespace mesh
