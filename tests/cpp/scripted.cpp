#include "scripted.h"

#include <sys/socket.h>

#include <algorithm>

#include "transport/network/network_connection.h"
#include "transport/shm/shm_connection.h"

namespace mesh::test {
namespace {

World world_of(int rank, int size, Route route) {
  World world{1, rank, {}};
  for (int peer = 0; peer < size; ++peer)
    world.peers.push_back({route == Route::tcp ? peer : 0, process_of(peer), {}});
  return world;
}

std::array<Descriptor, 2> socket_pair(int type) {
  int ends[2];
  CHECK(socketpair(AF_UNIX, type | SOCK_NONBLOCK, 0, ends) == 0);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

IncomingHello read_hello(int socket) {
  IncomingHello incoming;
  CHECK(incoming.read(socket) == HandshakeStatus::complete);
  return incoming;
}

// Only an Endpoint names the peer of a connection, and these have none.
struct PeerIdAccess : Connection {
  static constexpr uint64_t Connection::* kMember = &PeerIdAccess::peer_id_;
};

}  // namespace

Settings scripted_settings(Route route) {
  Settings settings = tiny_settings(route == Route::direct_copy);
  if (route == Route::tcp) settings.tuning.frame_bytes /= 8, settings.tuning.eager_bytes /= 8;
  return settings;
}

ScopePtr make_scope(uint64_t id, const std::vector<int>& ranks) {
  CancelScope scope{id, {}, Clock::now()};
  for (const int rank : ranks) scope.processes.push_back(process_of(rank));
  return std::make_shared<const CancelScope>(std::move(scope));
}

ScriptedRank::ScriptedRank(int rank, int size, Route route, const Settings& settings)
    : settings_(settings),
      peers_(world_of(rank, size, route), {}, settings_),
      monitor_(rank, *status_, settings.warn_after, [](int, bool) { return nullptr; }),
      connections_(size),
      runtime(peers_, settings_, gpu_),
      progress(runtime, monitor_, settings_),
      messenger(progress) {
  progress.stop_thread();
}

GroupControl& ScriptedRank::control(uint64_t context) {
  const Group group{context, numbers(connections_.size(), 0), runtime.rank()};
  const Group& kept = groups_.emplace(context, group).first->second;
  return controls_.try_emplace(context, kept, progress, messenger).first->second;
}

Operation& ScriptedRank::post(Request::Direction direction, int peer, std::vector<int32_t> values,
                              const Envelope& envelope) {
  Operation& operation = operations_.emplace_back(direction, control(envelope.context).group(),
                                                  peer, envelope, std::move(values));
  Caller caller(envelope.has_timeout ? 1h : kForever, envelope.scope);
  messenger.post(Progress::Lock(progress), caller, operation.request);
  return operation;
}

Operation& ScriptedRank::send(int peer, std::vector<int32_t> values, const Envelope& envelope) {
  return post(Request::Direction::send, peer, std::move(values), envelope);
}

Operation& ScriptedRank::receive(int peer, size_t count, const Envelope& envelope) {
  return post(Request::Direction::receive, peer, std::vector<int32_t>(count, -1), envelope);
}

bool ScriptedRank::time_out(Operation& operation) {
  return runtime.protocol.cancel(operation.request, Error(Failure::timeout, "timed out"));
}

void ScriptedRank::cancel(const ScopePtr& scope) {
  std::vector<int> participants = numbers(connections_.size(), 0);
  std::erase_if(participants, [&](int rank) {
    return !scope->includes(process_of(rank)) || runtime.membership.state(rank) != PeerState::alive;
  });
  if (!runtime.cancellation.begin(scope->id, participants)) return;
  messenger.cancel_all([&](const Request& request) { return request.scope == scope->id; },
                       Failure::cancelled, "its scope was cancelled");
  for (const int rank : participants) {
    if (Peer* peer = runtime.try_connect(rank))
      runtime.cancellation.announce(scope->id, "has failed", *peer);
  }
  runtime.cancellation.note_left(scope->id, runtime.rank());
}

bool ScriptedRank::step() {
  bool moved = false;
  for (int peer = 0; peer < std::ssize(connections_); ++peer) {
    const auto& connection = connections_[peer];
    if (!connection || runtime.membership.state(peer) != PeerState::alive) continue;
    OutOfBand received;
    if (connection->is_remote()) connection->on_sockets_ready(received, true);
    if (connection->state() == PeerState::alive) continue;
    runtime.membership.on_gone(peer, connection->state());
    runtime.cancellation.on_gone(peer);
    moved = true;
  }
  return runtime.protocol.advance(takes_in) || moved;
}

void Wire::cut() {
  allowed_ = 0;
  shutdown(to_, SHUT_WR);
}

void Wire::inject(const void* data, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  held_.insert(held_.end(), first, first + bytes);
}

bool Wire::relay() {
  if (held_.empty() && allowed_ != 0) {
    std::byte buffer[4096];
    const ssize_t got = recv(from_, buffer, std::min(sizeof buffer, allowed_), 0);
    if (got > 0) held_.assign(buffer, buffer + got), allowed_ -= got;
  }
  const ssize_t sent = held_.empty() ? 0 : ::send(to_, held_.data(), held_.size(), MSG_NOSIGNAL);
  if (sent <= 0) return false;
  held_.erase(held_.begin(), held_.begin() + sent);
  delivered_ += sent;
  return true;
}

ScriptedWorld::ScriptedWorld(int size, Route route, const Settings& settings) : route(route) {
  for (int a = 0; a < size; ++a) {
    ranks_.emplace_back(a, size, route, settings);
    for (int b = 0; b < a; ++b) route == Route::tcp ? connect_by_tcp(a, b) : connect_by_shm(a, b);
  }
}

void ScriptedWorld::attach(int rank, int peer, std::shared_ptr<SocketConnection> connection) {
  (*connection).*PeerIdAccess::kMember = peer;
  ranks_[rank].peers_.endpoint().poller().assign_bucket(*connection);
  connection->greet({});
  ranks_[rank].connections_[peer] = std::move(connection);
}

void ScriptedWorld::establish(int rank, int peer, IncomingHello& hello) {
  ScriptedRank& owner = ranks_[rank];
  owner.connections_[peer]->establish(hello);
  owner.peers_.endpoint().poller().add(owner.connections_[peer]);
  owner.runtime.protocol.add(owner.connection(peer));
}

void ScriptedWorld::connect_by_tcp(int a, int b) {
  const auto relay_socket_of = [&](int rank, int peer) {
    auto [own, relayed] = socket_pair(SOCK_STREAM);
    ScriptedRank& owner = ranks_[rank];
    attach(rank, peer,
           std::make_shared<NetworkConnection>(
               std::move(own), ring_capacity(owner.settings_.tuning, 1),
               owner.peers_.endpoint().poller().signals(), [](const SocketConnection& connection) {
                 return std::make_unique<TcpStream>(connection);
               }));
    IncomingHello hello = read_hello(relayed.get());
    establish(rank, peer, hello);
    return relay_sockets_.emplace_back(std::move(relayed)).get();
  };
  const int of_a = relay_socket_of(a, b), of_b = relay_socket_of(b, a);
  wires_.try_emplace({a, b}, of_a, of_b);
  wires_.try_emplace({b, a}, of_b, of_a);
}

void ScriptedWorld::connect_by_shm(int a, int b) {
  auto sockets = socket_pair(SOCK_SEQPACKET);
  const std::array<std::pair<int, int>, 2> sides{{{a, b}, {b, a}}};
  for (const auto& [rank, peer] : sides) {
    const Settings& settings = ranks_[rank].settings_;
    Endpoint& endpoint = ranks_[rank].peers_.endpoint();
    const ShmConnection::Options options{ring_capacity(settings.tuning, 1), true,
                                         settings.direct_copy};
    attach(rank, peer,
           std::make_shared<ShmConnection>(std::move(sockets[rank == a]), options,
                                           endpoint.poller().signals(), endpoint.arena(),
                                           shared_heap()));
  }
  for (const auto& [rank, peer] : sides) {
    IncomingHello hello = read_hello(ranks_[rank].connections_[peer]->read_socket());
    establish(rank, peer, hello);
  }
}

bool ScriptedWorld::step() {
  bool moved = false;
  for (ScriptedRank& rank : ranks_) moved |= !rank.is_paused && rank.step();
  for (auto& [ends, wire] : wires_) moved |= wire.relay();
  return moved;
}

void ScriptedWorld::settle() {
  while (step()) {
  }
}

void ScriptedWorld::end(int rank, PeerState state) {
  ranks_[rank].is_paused = true;
  for (int peer = 0; peer < std::ssize(ranks_); ++peer) {
    if (peer == rank) continue;
    if (route != Route::tcp || state != PeerState::died) ranks_[rank].connection(peer).close(state);
    if (route != Route::tcp) continue;
    while (wire(rank, peer).relay()) {
    }
    wire(rank, peer).cut();
  }
  settle();
}

void on_every_route(int size, const std::function<void(ScriptedWorld&)>& body,
                    size_t buffer_limit) {
  for (const Route route : {Route::tcp, Route::shm, Route::direct_copy}) {
    const Trace trace(std::array{"TCP", "shared memory", "direct copies"}[size_t(route)]);
    Settings settings = scripted_settings(route);
    settings.buffer_limit = buffer_limit;
    ScriptedWorld world(size, route, settings);
    body(world);
  }
}

}  // namespace mesh::test
