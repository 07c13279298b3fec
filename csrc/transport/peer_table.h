#pragma once

#include <thread>

#include "base/settings.h"
#include "transport/endpoint.h"

namespace mesh {

struct PeerInfo {
  int host;          // This is equal for ranks that can share memory.
  uint64_t process;  // This names the process in cancel scopes, whatever its rank.
  Address address;
};

// A numbered list of peers. The generation is new each time that a world is formed.
struct World {
  uint64_t generation;
  int rank;
  std::vector<PeerInfo> peers;

  int size() const { return static_cast<int>(peers.size()); }
  bool is_local(int other) const { return peers[other].host == peers[rank].host; }
};

// A rank's connections to the other ranks of its world, each made when it is first needed.
//
// A thread runs the endpoint, so that a rank which computes still answers a caller and notices a
// death. To learn of ranks that it never spoke to, each rank stays connected to the nearest living
// rank on either side, and passes them a notice for each rank that it knows to be gone.
//
// All methods are for any thread.
class PeerTable {
 public:
  PeerTable(World world, std::vector<Descriptor> listeners, const Settings& settings);
  PeerTable(const PeerTable&) = delete;
  ~PeerTable() { stop(); }

  // Dials the next rank, and starts to answer. Peers can map the arena from then on.
  void start();

  const World& world() const { return world_; }
  Endpoint& endpoint() { return endpoint_; }

  // Dials if need be, and never waits. Returns null if the rank was gone before it was connected.
  // Throws if this process has no descriptors left.
  std::shared_ptr<Connection> connect(int rank);
  // Returns null unless the rank is on this host and its connection is established.
  std::shared_ptr<ShmConnection> find_local(int rank) const;

  // This rank could not dial that one, which may be waiting for it. It is refused from now on.
  void refuse(int rank) {
    handle({.ended = {}, .notices = {{uint64_t(rank), PeerState::refused}}});
  }

  PeerState state(int rank) const { return states_[rank].load(std::memory_order_acquire); }
  // The ranks that are gone, in the order in which that became known. A rank that had `vanished`
  // is listed again when its real end is learnt.
  size_t notice_count() const { return notice_count_.load(std::memory_order_acquire); }
  Notice notice(size_t index) const;

  // The two ranks that are connected from the start.
  int previous_rank() const { return (world_.rank + world_.size() - 1) % world_.size(); }
  int next_rank() const { return (world_.rank + 1) % world_.size(); }

  // Stops accepting, and tells every connected rank how this one has left.
  void close(PeerState own_state);

 private:
  // The nearest living rank in one direction around the ring.
  struct Neighbour {
    int step;
    int rank;
    size_t notices_sent = 0;
  };

  void stop();
  void handle(const Endpoint::Events& events);
  bool is_news(Notice notice) const;
  void record(Notice notice);
  bool are_neighbours_flushed() const;
  bool are_neighbours_open() const;
  void inform(Neighbour& neighbour);
  std::shared_ptr<Connection> connect_locked(int rank);

  const World world_;
  Endpoint endpoint_;
  const Descriptor wake_up_;
  std::vector<std::atomic<PeerState>> states_;
  std::atomic<size_t> notice_count_{0};
  std::atomic<bool> stopping_{false};

  mutable std::mutex mutex_;
  bool is_leaving_ = false, is_closed_ = false;
  std::vector<Notice> notices_;
  std::array<Neighbour, 2> neighbours_;
  std::thread thread_;
};

// With many local peers the rings shrink, so that together they stay within a budget.
size_t ring_capacity(const Tuning& tuning, size_t peers);

}  // namespace mesh
