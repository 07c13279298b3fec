#pragma once

// Several ranks in one thread. Nothing moves unless the test says so, and every run is the same.
//
// Each rank has the engine's own Runtime, Messenger and connections, but none of its threads. Over
// TCP the test relays the bytes, so it can delay, split and end a stream anywhere.

#include "collective/group_control.h"
#include "ranks.h"

namespace mesh::test {

enum class Route { tcp, shm, direct_copy };

// These are counts of int32. With scripted_settings(), the first fits into a slot of the ring, the
// second takes several eager frames or a bounce buffer, and the third is larger than the ring.
inline constexpr size_t kSmall = 4, kMedium = 100, kLarge = 3000;

// Frames have 128 bytes on every route.
Settings scripted_settings(Route route);

// Returns a scope of these ranks that opens now.
ScopePtr make_scope(uint64_t id, const std::vector<int>& ranks);

struct Envelope {
  int tag = 0;
  uint64_t context = 0;
  ScopePtr scope{};
  DType dtype = DType::int32;
  bool has_timeout = false;
};

// A send or a receive, with its buffer.
struct Operation {
  Operation(Request::Direction direction, const Group& group, int peer, const Envelope& envelope,
            std::vector<int32_t> given)
      : values(std::move(given)),
        request(direction, group, peer, envelope.tag, envelope.dtype, contents_of(values)) {}

  bool is_pending() const { return !request.done(); }
  bool succeeded() const { return request.done() && !request.error(); }
  bool got(const std::vector<int32_t>& expected) const { return succeeded() && values == expected; }
  bool failed(Failure failure, int rank = -1) const {
    return request.done() && throws(failure, rank, [&] { request.rethrow(); });
  }

  std::vector<int32_t> values;
  Request request;
};

class NoGpu final : public GpuAccess {
  std::unique_ptr<GpuBuffer> allocate(size_t) override { std::abort(); }
  std::unique_ptr<GpuDownload> make_download() override { std::abort(); }
  std::unique_ptr<GpuPipe> make_pipe(int, Outbox&) override { std::abort(); }
};

class ScriptedRank {
 public:
  ScriptedRank(int rank, int size, Route route, const Settings& settings);

  Operation& send(int peer, std::vector<int32_t> values, const Envelope& envelope = {});
  Operation& receive(int peer, size_t count, const Envelope& envelope = {});
  // Ends the operation as its timeout would. Returns false if it is in a direct copy.
  bool time_out(Operation& operation);
  // Does for messages what Engine::cancel() does.
  void cancel(const ScopePtr& scope);
  // Reads the sockets, and advances the protocols once. Returns whether anything moved.
  bool step();

  // Every context stands for a group of all ranks.
  GroupControl& control(uint64_t context = 0);
  Connection& connection(int peer) { return *connections_[peer]; }
  size_t unexpected() const { return runtime.protocol.inbox.unexpected().all().size(); }

  bool is_paused = false;  // It computes, so ScriptedWorld::settle() does not step it.
  bool takes_in = false;   // It has waited long enough to buffer large messages.

 private:
  friend class ScriptedWorld;

  Operation& post(Request::Direction direction, int peer, std::vector<int32_t> values,
                  const Envelope& envelope);

  const Settings settings_;
  PeerTable peers_;
  const std::unique_ptr<RankStatus> status_ = std::make_unique<RankStatus>();
  Monitor monitor_;
  NoGpu gpu_;
  std::vector<std::shared_ptr<SocketConnection>> connections_;
  std::map<uint64_t, Group> groups_;
  std::map<uint64_t, GroupControl> controls_;
  std::deque<Operation> operations_;

 public:
  Runtime runtime;
  Progress progress;
  Messenger messenger;
};

// One direction of a TCP connection.
class Wire {
 public:
  static constexpr size_t kAll = ~size_t{0};

  Wire(int from, int to) : from_(from), to_(to) {}

  // Lets so many further bytes through, and delays the rest.
  void allow(size_t bytes) { allowed_ = bytes; }
  // Ends the stream after what has been let through, as the sender's death would.
  void cut();
  // Adds bytes that the sender never sent.
  void inject(const void* data, size_t bytes);
  size_t delivered() const { return delivered_; }

 private:
  friend class ScriptedWorld;

  bool relay();

  const int from_, to_;
  size_t allowed_ = kAll;
  size_t delivered_ = 0;
  std::vector<std::byte> held_;  // These are next for the receiver's socket.
};

// All pairs of its ranks are connected by the same route.
class ScriptedWorld {
 public:
  ScriptedWorld(int size, Route route) : ScriptedWorld(size, route, scripted_settings(route)) {}
  ScriptedWorld(int size, Route route, const Settings& settings);

  ScriptedRank& operator[](int rank) { return ranks_[rank]; }
  Wire& wire(int from, int to) { return wires_.at({from, to}); }

  // Steps each rank once, and then each wire. Returns whether anything moved.
  bool step();
  void settle();
  // Ends a rank after what it has written so far, and lets the others find out.
  void end(int rank, PeerState state);

  const Route route;

 private:
  void connect_by_tcp(int a, int b);
  void connect_by_shm(int a, int b);
  void attach(int rank, int peer, std::shared_ptr<SocketConnection> connection);
  void establish(int rank, int peer, IncomingHello& hello);

  std::deque<ScriptedRank> ranks_;
  std::vector<Descriptor> relay_sockets_;
  std::map<std::pair<int, int>, Wire> wires_;
};

// Runs `body` with a new world for each route.
void on_every_route(int size, const std::function<void(ScriptedWorld&)>& body,
                    size_t buffer_limit = 1 << 20);

}  // namespace mesh::test
