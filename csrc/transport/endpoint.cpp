#include "transport/endpoint.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "transport/network/network_connection.h"
#include "transport/shm/shm_connection.h"
#include "transport/ucx/ucx_stream.h"

namespace mesh {
namespace {

constexpr Duration kPulse = 1s;
constexpr Duration kGreetAgainAfter = 2ms;
constexpr Duration kPollAllEvery = 50us;

std::shared_ptr<Signals> make_signals(Arena& arena) {
  const std::shared_ptr<Arena::Allocation> page = arena.allocate(kPage);
  return {page, reinterpret_cast<Signals*>(page->block.data())};
}

}  // namespace

Endpoint::Endpoint(Options options, std::shared_ptr<Arena> heap)
    : options_(std::move(options)),
      heap_(std::move(heap)),
      arena_(std::make_shared<Arena>(options_.name.c_str())),
      poller_(make_signals(*arena_)) {}

// Peers that are slower may still be reading the arena.
Endpoint::~Endpoint() { arena_->keep_contents(); }

Endpoint::ConnectionPtr Endpoint::make_connection(Descriptor socket, bool is_local) {
  ConnectionPtr connection;
  if (is_local) {
    const ShmConnection::Options options{options_.local_ring_bytes, options_.bounce_buffers,
                                         options_.direct_copy};
    connection = std::make_shared<ShmConnection>(std::move(socket), options, poller_.signals(),
                                                 arena_, heap_);
  } else {
    const auto make_stream = [&](const SocketConnection& owner) -> std::unique_ptr<ByteStream> {
      if (options_.ucx) return std::make_unique<UcxStream>(options_.ucx, owner);
      return std::make_unique<TcpStream>(owner);
    };
    connection = std::make_shared<NetworkConnection>(std::move(socket), options_.remote_ring_bytes,
                                                     poller_.signals(), make_stream);
    start_pulse();
  }
  connection->epoll_ = epoll_;
  poller_.assign_bucket(*connection);
  return connection;
}

std::shared_ptr<Connection> Endpoint::connect(const Address& address, uint64_t peer) {
  const std::lock_guard lock(mutex_);
  if (const auto known = by_peer_.find(peer); known != by_peer_.end()) return known->second;
  const ConnectionPtr connection = make_connection(dial(address), address.is_local());
  connection->peer_id_ = peer;
  connection->forward_to_ = address.forward_to;
  if (const int socket = connection->write_socket(); socket >= 0) {
    Watched& watched = watch(socket, {address.is_local(), connection});
    try {
      if (address.is_local()) {
        greet(connection);
      } else {
        tune_tcp_socket(socket);
        watched.authentication.emplace(Authentication::Role::caller, address.key);
      }
    } catch (const Error&) {
      unwatch(socket);
      throw;
    }
  } else if (options_.patience == 0s) {
    connection->end(PeerState::vanished);
    report_if_ended(connection);
  } else {
    connection->abandon_greeting();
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

Instant Endpoint::next_timer() const {
  return std::min(next_pulse_, unanswered_.empty() ? kNever : unanswered_.front().first);
}

int Endpoint::milliseconds_to_sleep(Duration longest) const {
  if (longest == 0s) return 0;
  const std::lock_guard lock(mutex_);
  if (!events_.ended.empty() || !events_.notices.empty() || !events_.controls.empty() ||
      events_.has_accepted)
    return 0;
  if (!ungreeted_.empty()) longest = std::min(longest, kGreetAgainAfter);
  if (short_since_ != kNever) longest = std::min(longest, kTick);
  if (next_timer() != kNever) longest = std::min<Duration>(longest, next_timer() - Clock::now());
  return static_cast<int>(
      std::chrono::ceil<std::chrono::milliseconds>(std::clamp<Duration>(longest, 0s, 24h)).count());
}

bool Endpoint::await(int other) {
  UcxWorker* ucx = options_.ucx.get();
  pollfd descriptors[] = {{fd(), POLLIN, 0}, {other, POLLIN, 0}, {ucx ? ucx->fd() : -1, POLLIN, 0}};
  const Duration longest = !ucx || ucx->arm() ? kForever : 0s;
  ::poll(descriptors, std::size(descriptors), milliseconds_to_sleep(longest));
  return descriptors[1].revents != 0;
}

Endpoint::Events Endpoint::poll(Duration longest) {
  epoll_event buffer[64];
  std::span<epoll_event> ready = epoll_->wait(buffer, milliseconds_to_sleep(longest));
  const std::lock_guard lock(mutex_);
  const Instant timer_before = next_timer();
  events_.has_served = !ready.empty();
  const auto on_ready = [&](int socket, bool until_empty) {
    listeners_.contains(socket) ? accept_all() : serve(socket, until_empty);
  };
  // The second bound holds if ready sockets keep raising new events.
  for (size_t served = 0;; ready = epoll_->wait(buffer, 0)) {
    for (const epoll_event& event : ready) {
      if (epoll_->is_raised(event)) {
        for (const int socket : epoll_->take_raised()) on_ready(socket, true);
      } else {
        // With UCX, a short read says nothing about the socket.
        on_ready(event.data.fd, Epoll::may_have_ended(event) || options_.ucx);
      }
    }
    if (ready.size() < std::size(buffer) || (served += ready.size()) > sockets_.size()) break;
  }
  if (options_.ucx) serve_ucx();
  if (short_since_ != kNever) retry_handshakes();
  if (!ungreeted_.empty()) retry_greetings(Clock::now());
  if (next_timer() != kNever) run_timers(last_poll_ = Clock::now());
  events_.has_unannounced_work = next_timer() < timer_before || !ungreeted_.empty() ||
                                 short_since_ != kNever ||
                                 (options_.ucx && options_.ucx->has_ready_connections());
  return std::exchange(events_, {});
}

Endpoint::Events Endpoint::poll_for(uint64_t peer) {
  std::unique_lock lock(mutex_);
  const auto found = by_peer_.find(peer);
  if (found == by_peer_.end() || !found->second->is_remote() || !found->second->is_established() ||
      Clock::now() - last_poll_ > kPollAllEvery)
    return lock.unlock(), poll(0s);
  if (options_.ucx) {
    serve_ucx();
    events_.has_unannounced_work = options_.ucx->has_ready_connections();
  } else {
    const ConnectionPtr& connection = found->second;
    connection->on_sockets_ready(events_, false);
    report_if_ended(connection);
    events_.has_served = connection->in.has_frame();
  }
  return std::exchange(events_, {});
}

void Endpoint::serve_ucx() {
  for (const int socket : options_.ucx->progress()) serve(socket, false), events_.has_served = true;
}

void Endpoint::serve(int socket, bool until_empty) {
  auto found = sockets_.find(socket);
  if (found == sockets_.end()) return;
  if (Watched& watched = found->second; watched.incoming) {
    if (const auto status = shake_hands(socket, watched); status != HandshakeStatus::incomplete) {
      const bool is_complete = status == HandshakeStatus::complete;
      if (watched.connection) {
        on_answer(watched, status);
        serve_deferred_callers();
      } else {
        on_call(watched, is_complete);
      }
      if ((found = sockets_.find(socket)) == sockets_.end()) return;
    }
  }
  if (const ConnectionPtr& connection = found->second.connection) {
    connection->on_sockets_ready(events_, until_empty);
    report_if_ended(connection);
  }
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
  drop_strangers(now);
  bool goes_on = !callers_.empty();
  for (const auto& [socket, watched] : sockets_) {
    if (!watched.connection || socket != watched.connection->write_socket()) continue;
    goes_on |= watched.connection->on_pulse();
    if (watched.is_local) continue;
    watched.connection->on_sockets_ready(events_, true);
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

}  // namespace mesh
