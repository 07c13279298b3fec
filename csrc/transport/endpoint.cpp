#include "transport/endpoint.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "transport/shm/shm_connection.h"
#include "transport/tcp/tcp_connection.h"

namespace mesh {
namespace {

constexpr Duration kPulse = 1s;
// A peer says hello at once, so a caller that stays silent this long is a stranger.
constexpr Duration kSilentCallerTimeout = 60s;
constexpr Duration kGreetAgainAfter = 2ms;
constexpr Duration kGreetingTimeout = 30s;
constexpr size_t kMostSilentCallers = 256;

std::shared_ptr<Signals> make_signals(Arena& arena) {
  const std::shared_ptr<Arena::Allocation> page = arena.allocate(kPage);
  return {page, reinterpret_cast<Signals*>(page->block.data())};
}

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

Endpoint::Endpoint(Options options, std::shared_ptr<Arena> heap)
    : options_(std::move(options)),
      heap_(std::move(heap)),
      arena_(std::make_shared<Arena>(options_.name.c_str())),
      poller_(make_signals(*arena_)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) fail_system("watch connections");
}

// Peers that are slower may still be reading the arena.
Endpoint::~Endpoint() { arena_->keep_contents(); }

void Endpoint::listen(Descriptor listener) {
  int domain = 0;
  socklen_t size = sizeof domain;
  const int socket = listener.get();
  if (getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &size) != 0 ||
      fcntl(socket, F_SETFL, O_NONBLOCK) != 0)
    fail_system("listen for connections");
  if (domain != AF_UNIX) TcpConnection::tune(socket);
  keep_spare_descriptor();
  const std::lock_guard lock(mutex_);
  watch(socket, true);
  listeners_.emplace(socket, Listener{std::move(listener), domain == AF_UNIX});
}

void Endpoint::wake_on(int descriptor) { watch(descriptor, true); }

void Endpoint::watch(int socket, bool is_local) {
  // A Unix socket reports room each time its peer reads, which would wake us for nothing.
  epoll_event event{EPOLLIN | EPOLLRDHUP | EPOLLET | (is_local ? 0u : uint32_t{EPOLLOUT}), {}};
  event.data.fd = socket;
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0)
    fail_system("watch a connection");
}

void Endpoint::unwatch(int socket) {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
  std::erase(callers_, socket);
  const auto found = sockets_.find(socket);
  if (found == sockets_.end()) return;
  const bool held_spare_descriptor = found->second.holds_spare_descriptor;
  sockets_.erase(found);
  if (held_spare_descriptor) keep_spare_descriptor();
}

Endpoint::ConnectionPtr Endpoint::make_connection(Descriptor socket, bool is_local) {
  ConnectionPtr connection;
  if (is_local) {
    const ShmConnection::Options options{options_.local_ring_bytes, options_.bounce_buffers,
                                         options_.direct_copy};
    connection = std::make_shared<ShmConnection>(std::move(socket), options, poller_.signals(),
                                                 arena_, heap_);
  } else {
    connection = std::make_shared<TcpConnection>(std::move(socket), options_.remote_ring_bytes,
                                                 poller_.signals());
    start_pulse();
  }
  poller_.assign_bucket(*connection);
  return connection;
}

Hello Endpoint::own_hello(const Key::Half& proof) const {
  return {.generation = options_.generation, .sender = options_.id, .proof = proof};
}

void Endpoint::greet(const ConnectionPtr& connection, const Key::Half& proof) {
  connection->greet(own_hello(proof));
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

std::shared_ptr<Connection> Endpoint::connect(const Address& address, uint64_t peer) {
  const std::lock_guard lock(mutex_);
  if (const auto known = by_peer_.find(peer); known != by_peer_.end()) return known->second;
  const ConnectionPtr connection = make_connection(dial(address), address.is_local());
  connection->peer_id_ = peer;
  if (const int socket = connection->write_socket(); socket >= 0) {
    watch(socket, address.is_local());
    sockets_.insert_or_assign(socket,
                              Watched{address.is_local(), connection, {}, address.key.answer});
    try {
      greet(connection, address.key.call);
    } catch (const Error&) {
      unwatch(socket);
      throw;
    }
  } else if (options_.patience == 0s) {
    connection->end(PeerState::vanished);
    report_if_ended(connection);
  } else {
    connection->greet({});  // This lets go of what a hello would have carried.
    connection->unanswered_.store(true);
    unanswered_.emplace_back(Clock::now() + options_.patience, connection);
  }
  if (options_.one_connection_per_peer) by_peer_.emplace(peer, connection);
  return connection;
}

void Endpoint::disconnect(Connection& connection) {
  const auto kept = std::static_pointer_cast<SocketConnection>(connection.shared_from_this());
  const std::lock_guard lock(mutex_);
  for (const int socket : {kept->write_socket(), kept->read_socket()}) {
    if (sockets_.contains(socket)) unwatch(socket);
  }
  kept->is_end_reported_ = true;
  std::erase(events_.ended, kept);
  poller_.remove(connection);
}

Endpoint::Events Endpoint::poll(Duration longest) {
  std::unique_lock lock(mutex_);
  const Instant next_timer =
      std::min(next_pulse_, unanswered_.empty() ? kNever : unanswered_.front().first);
  if (!events_.ended.empty() || !events_.notices.empty()) longest = 0s;
  if (!ungreeted_.empty()) longest = std::min(longest, kGreetAgainAfter);
  if (short_since_ != kNever) longest = std::min(longest, kTick);
  lock.unlock();
  if (next_timer != kNever) longest = std::min<Duration>(longest, next_timer - Clock::now());
  const auto milliseconds =
      std::chrono::ceil<std::chrono::milliseconds>(std::clamp<Duration>(longest, 0s, 24h));
  int timeout = static_cast<int>(milliseconds.count());
  epoll_event ready[64];
  for (int count = std::size(ready); count == std::size(ready); timeout = 0) {
    if (lock) lock.unlock();
    count = epoll_wait(epoll_.get(), ready, std::size(ready), timeout);
    lock.lock();
    for (int i = 0; i < count; ++i) {
      listeners_.contains(ready[i].data.fd) ? accept_all() : serve(ready[i].data.fd);
    }
  }
  if (short_since_ != kNever) retry_handshakes();
  if (!ungreeted_.empty()) retry_greetings(Clock::now());
  if (next_pulse_ != kNever || !unanswered_.empty()) run_timers(Clock::now());
  return std::exchange(events_, {});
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
  for (const auto& [listening, listener] : listeners_) {
    while (is_readable(listening) && !waits_for_descriptors()) {
      Descriptor accepted(accept_one(listening));
      if (!accepted && (errno == EAGAIN || errno == EINVAL)) break;
      if (!accepted) {
        if (refuse_next(listener)) continue;
        break;
      }
      const int socket = accepted.get();
      if (listener.is_local && !is_own_user(socket)) continue;
      try {
        watch(socket, listener.is_local);
      } catch (const Error&) {
        send_refusal(socket, PeerState::refused);
        continue;
      }
      sockets_.insert_or_assign(
          socket, Watched{listener.is_local, nullptr, std::move(accepted), options_.key.call});
      callers_.push_back(socket);
      serve(socket);
      if (!callers_.empty()) start_pulse();
    }
  }
}

// Returns whether it found a caller.
bool Endpoint::refuse_next(const Listener& listener) {
  if (const int spare = spare_descriptor.exchange(-1); spare >= 0) close(spare);
  Descriptor accepted(accept_one(listener.socket.get()));
  const bool found = bool(accepted);
  // Another thread or caller has taken the spare descriptor's place, so the next pulse tries again.
  if (!found && errno != EAGAIN) start_pulse();
  if (!found) return keep_spare_descriptor(), false;
  // The refusal waits for the hello, since this side must learn which peer it has turned away.
  const int socket = accepted.get();
  Watched caller{listener.is_local, nullptr, std::move(accepted), options_.key.call};
  caller.holds_spare_descriptor = true;
  sockets_.insert_or_assign(socket, std::move(caller));
  callers_.push_back(socket);
  try {
    watch(socket, listener.is_local);
  } catch (const Error&) {
    send_refusal(socket, PeerState::refused);
    return unwatch(socket), true;
  }
  serve(socket);
  if (!callers_.empty()) start_pulse();
  return true;
}

void Endpoint::send_refusal(int socket, PeerState why) const {
  Hello refusal = own_hello({});
  refusal.refusal = why;
  send_hello(socket, refusal);
}

// A peer's hello and frames come before any sign of its end, but perhaps on a socket that we have
// not looked at yet.
void Endpoint::read_pending_hellos() {
  accept_all();
  for (const int socket : std::vector(callers_)) serve(socket);
}

void Endpoint::serve(int socket) {
  auto found = sockets_.find(socket);
  if (found == sockets_.end()) return;
  if (Watched& watched = found->second; watched.incoming && is_readable(socket)) {
    const bool needs_files =
        watched.is_local && !(watched.connection && watched.connection->is_established());
    if (needs_files && waits_for_descriptors()) return;
    const auto result = watched.incoming->read(socket);
    if (result != IncomingHello::Result::incomplete) {
      const bool is_complete = result == IncomingHello::Result::complete;
      watched.connection ? on_answer(watched, result) : on_call(watched, is_complete);
      if ((found = sockets_.find(socket)) == sockets_.end()) return;
    }
  }
  if (const ConnectionPtr connection = found->second.connection) {
    connection->on_sockets_ready(events_.notices);
    report_if_ended(connection);
  }
}

bool Endpoint::is_valid(const Watched& watched) const {
  const Hello& hello = watched.incoming->hello;
  return hello.magic == Hello::kMagic && hello.generation == options_.generation &&
         hello.refusal == PeerState::alive &&
         (watched.is_local || equal_in_constant_time(hello.proof, watched.expected_proof));
}

void Endpoint::on_call(Watched& watched, bool has_hello) {
  const int socket = watched.accepted.get();
  if (!has_hello || !is_valid(watched)) return unwatch(socket);
  if (watched.holds_spare_descriptor) {
    events_.notices.push_back({watched.incoming->hello.sender, PeerState::refused});
    send_refusal(socket, PeerState::refused);
    return unwatch(socket);
  }
  IncomingHello incoming = *std::exchange(watched.incoming, std::nullopt);
  const uint64_t peer = incoming.hello.sender;
  std::erase(callers_, socket);
  const auto turn_away = [&](PeerState known) {
    send_refusal(socket, known == PeerState::refused ? known : PeerState::excluded);
    unwatch(socket);
  };
  if (const auto found = turned_away_.find(peer); found != turned_away_.end())
    return turn_away(found->second);

  if (const auto known = by_peer_.find(peer); known != by_peer_.end()) {
    // Both sides have dialled, so the peer has our hello already.
    const ConnectionPtr connection = known->second;
    if (connection->is_established() || connection->state() != PeerState::alive ||
        connection->is_remote() == watched.is_local)
      return turn_away(connection->state());
    connection->second_socket_ = std::move(watched.accepted);
    watched.connection = connection;
    return establish(connection, incoming);
  }

  try {
    // The socket moves in afterwards, since it must stay open for a refusal.
    ConnectionPtr connection = make_connection({}, watched.is_local);
    connection->first_socket_ = std::move(watched.accepted);
    watched.connection = connection;
    connection->peer_id_ = peer;
    greet(connection, options_.key.answer);
  } catch (const Error&) {
    send_refusal(socket, PeerState::refused);
    events_.notices.push_back({peer, PeerState::refused});
    return unwatch(socket);
  }
  if (options_.one_connection_per_peer) by_peer_.emplace(peer, watched.connection);
  establish(watched.connection, incoming);
}

void Endpoint::on_answer(Watched& watched, IncomingHello::Result result) {
  const ConnectionPtr connection = watched.connection;
  const bool has_hello = result == IncomingHello::Result::complete;
  const bool is_answer = has_hello && is_valid(watched);
  IncomingHello incoming = *std::exchange(watched.incoming, std::nullopt);
  if (const PeerState why = incoming.hello.refusal;
      has_hello && (why == PeerState::refused || why == PeerState::excluded))
    return connection->end(why);
  if (result == IncomingHello::Result::unreachable) return connection->end(PeerState::unreachable);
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

void Endpoint::report_if_ended(const ConnectionPtr& connection) {
  if (connection->state() != PeerState::alive && !std::exchange(connection->is_end_reported_, true))
    events_.ended.push_back(connection);
}

void Endpoint::start_pulse() {
  if (next_pulse_ == kNever) next_pulse_ = Clock::now() + kPulse;
}

void Endpoint::run_timers(Instant now) {
  if (!unanswered_.empty() && unanswered_.front().first <= now) read_pending_hellos();
  for (; !unanswered_.empty() && unanswered_.front().first <= now; unanswered_.pop_front()) {
    const ConnectionPtr& connection = unanswered_.front().second;
    if (!connection->is_established()) connection->end(PeerState::vanished);
    report_if_ended(connection);
  }
  if (now < next_pulse_) return;
  next_pulse_ = kNever;
  read_pending_hellos();
  while (!callers_.empty() &&
         now - sockets_.at(callers_.front()).since >
             (callers_.size() > kMostSilentCallers ? kPulse : kSilentCallerTimeout))
    unwatch(callers_.front());
  bool goes_on = !callers_.empty();
  for (const auto& [socket, watched] : sockets_) {
    if (!watched.connection || socket != watched.connection->write_socket()) continue;
    goes_on |= watched.connection->on_pulse();
    if (watched.is_local) continue;
    watched.connection->on_sockets_ready(events_.notices);
    report_if_ended(watched.connection);
  }
  if (goes_on) start_pulse();
}

std::shared_ptr<Connection> Endpoint::find(uint64_t peer) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_peer_.find(peer);
  return found == by_peer_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Connection>> Endpoint::connections() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Connection>> all;
  for (const auto& [peer, connection] : by_peer_) all.push_back(connection);
  return all;
}

bool Endpoint::end_unless_established(Notice notice) {
  const std::lock_guard lock(mutex_);
  read_pending_hellos();
  const auto found = by_peer_.find(notice.peer);
  if (found == by_peer_.end()) return turned_away_.emplace(notice.peer, notice.state), true;
  const ConnectionPtr connection = found->second;
  serve(connection->write_socket());
  if (connection->is_established()) return false;
  if (notice.state == PeerState::refused) connection->close(notice.state);
  connection->end(notice.state);
  connection->is_end_reported_ = true;
  return true;
}

void Endpoint::send_notice(Connection& connection, Notice notice) {
  const std::lock_guard lock(mutex_);
  if (!static_cast<SocketConnection&>(connection).send_notice(notice)) start_pulse();
}

void Endpoint::stop_listening() {
  const std::lock_guard lock(mutex_);
  // A Unix socket then refuses new callers, and still hands over those that have connected.
  for (const auto& [socket, listener] : listeners_) {
    if (listener.is_local) shutdown(socket, SHUT_RD);
  }
  read_pending_hellos();
  for (const auto& [socket, listener] : listeners_) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
  }
  listeners_.clear();
}

}  // namespace mesh
