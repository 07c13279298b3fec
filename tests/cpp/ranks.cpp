#include "ranks.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

namespace mesh::test {
namespace {

// Binds, listens, and writes back the address that the kernel has chosen. Returns its length.
template <class SocketAddress>
socklen_t listen_at(int socket, SocketAddress& place, socklen_t given) {
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  CHECK(bind(socket, address, given) == 0 && listen(socket, SOMAXCONN) == 0 &&
        getsockname(socket, address, &size) == 0);
  return size;
}

}  // namespace

Listeners::Listeners()
    : sockets_{socket(AF_UNIX, SOCK_SEQPACKET, 0), socket(AF_INET, SOCK_STREAM, 0)} {
  sockaddr_un local{AF_UNIX, {}};
  const socklen_t size = listen_at(sockets_[0], local, sizeof local.sun_family);
  address_.socket_name.assign(local.sun_path + 1, size - offsetof(sockaddr_un, sun_path) - 1);
  sockaddr_in remote{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  listen_at(sockets_[1], remote, sizeof remote);
  address_.ip = "127.0.0.1";
  address_.port = ntohs(remote.sin_port);
  // Each listener has a key of its own, so that showing the wrong one's is noticed.
  address_.key = {1, uint8_t(address_.port), uint8_t(address_.port >> 8)};
}

std::vector<Descriptor> Listeners::take() {
  std::vector<Descriptor> taken;
  for (const int socket : std::exchange(sockets_, {})) taken.emplace_back(socket);
  return taken;
}

Address Listeners::address(bool local) const {
  Address address = address_;
  if (!local) address.socket_name.clear();
  return address;
}

void run_world(const std::vector<int>& hosts,
               const std::function<void(World, std::vector<Descriptor>)>& body) {
  const int size = static_cast<int>(hosts.size());
  std::vector<Listeners> listeners(size);
  std::vector<PeerInfo> peers;
  for (int rank = 0; rank < size; ++rank)
    peers.push_back({hosts[rank], process_of(rank), listeners[rank].address()});
  // A listener that another process still holds would hide its rank's exit.
  const Counter closed;
  std::vector<pid_t> children;
  for (int rank = 0; rank < size; ++rank) {
    children.push_back(start_process([&] {
      const Trace trace(concat("rank ", rank));
      std::vector<Descriptor> own = listeners[rank].take();
      listeners.clear();
      closed.meet(size + 1);
      body({7, rank, peers}, std::move(own));
    }));
  }
  listeners.clear();
  closed.add();
  for (const pid_t child : children) CHECK(succeeded(child));
}

void run_ranks(const std::vector<int>& hosts, const Settings& settings,
               const std::function<void(Communicator&)>& body) {
  const Counter started;
  run_world(hosts, [&](World world, std::vector<Descriptor> listeners) {
    const auto engine = std::make_shared<Engine>(std::move(world), std::move(listeners), settings,
                                                 Engine::GpuOptions{});
    Caller caller;
    CHECK(engine->await_neighbours(caller).empty());
    started.meet(engine->world_size());
    body(*engine->open(0, numbers(hosts.size(), 0), kForever));
    engine->shutdown(caller, PeerState::shut_down);
  });
}

void for_each_route(int size, const std::function<void(Communicator&)>& body) {
  for (const int route : {0, 1, 2}) {
    const Trace trace(std::array{"direct copies", "no direct copies", "two hosts"}[route]);
    std::vector<int> hosts(size);
    hosts[0] = route == 2;
    run_ranks(hosts, tiny_settings(route != 1), body);
  }
}

void send(Communicator& group, std::vector<int32_t> values, int peer, int tag, Duration timeout) {
  Caller caller(timeout);
  Request request(Request::Direction::send, group.group(), peer, tag, DType::int32,
                  contents_of(values));
  group.run(caller, request);
}

std::vector<int32_t> receive(Communicator& group, size_t count, int peer, int tag,
                             Duration timeout) {
  std::vector<int32_t> values(count, -1);
  Caller caller(timeout);
  Request request(Request::Direction::receive, group.group(), peer, tag, DType::int32,
                  contents_of(values));
  group.run(caller, request);
  return values;
}

std::unique_ptr<SingleCall> sum_of(const Communicator& group, const Block& data) {
  return std::make_unique<SingleCall>(make_collective(
      {Kind::all_reduce, DType::int32, Reduction::sum}, {&data, 1}, {&data, 1}, group.group().me));
}

void sum_in_place(Communicator& group, Block data, bool asynchronous, Duration timeout) {
  Caller caller(timeout);
  auto call = sum_of(group, data);
  asynchronous ? group.start(caller, std::move(call))->wait(caller) : group.run(caller, *call);
}

}  // namespace mesh::test
