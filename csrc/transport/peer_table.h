#pragma once

#include <functional>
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
// Between hosts, handing each message over from that thread would double its latency. So a thread
// that waits serves the sockets itself, and the table's thread stands by for as long as that lasts.
//
// All methods are for any thread.
class PeerTable {
 public:
  // A waiting thread sets this before it sleeps. The table's thread then does not stand by.
  class Sleeper {
   public:
    explicit Sleeper(PeerTable& table) : table_(table) {}
    Sleeper(const Sleeper&) = delete;
    ~Sleeper() { set(false); }

    void set(bool is_asleep) {
      if (is_asleep == is_asleep_) return;
      is_asleep_ = is_asleep;
      table_.sleepers_.fetch_add(is_asleep ? 1 : -1);
      if (is_asleep && table_.stands_by_.load()) table_.wake_thread();
    }

   private:
    PeerTable& table_;
    bool is_asleep_ = false;
  };

  using ControlHandler = std::function<void(int rank, const std::string& bytes)>;

  PeerTable(World world, std::vector<Descriptor> listeners, const Settings& settings);
  PeerTable(const PeerTable&) = delete;
  ~PeerTable() { stop(); }

  // Dials the next rank, and starts to answer. Peers can map the arena from then on.
  void start();

  const World& world() const { return world_; }
  Endpoint& endpoint() { return endpoint_; }

  // Whether the world has ranks on other hosts.
  bool has_network() const { return has_network_; }
  // Serves the sockets that are ready, and returns whether there were any. With `takes_over`, the
  // table's thread stands by for a few milliseconds. The engine's lock must not be held. A caller
  // that needs nothing but a frame from one rank of another host names it as `source`.
  bool poll(bool takes_over, std::optional<int> source = std::nullopt);

  // Sends at most ControlMessage::kMostBytes to a rank of another host, and never waits. It dials
  // if need be. The message may overtake frames, and is dropped if the rank cannot be reached.
  void send_control(int rank, std::string bytes);
  // Call before start(). The handler runs on whichever thread serves the sockets, also while the
  // rank computes. It may call send_control(), and must neither wait nor take the engine's lock.
  void on_control(ControlHandler handler) { on_control_ = std::move(handler); }

  // The handler runs when a rank has been dialled or accepted, on any thread and under the table's
  // lock. An empty one ends that.
  void on_new_connection(std::function<void()> handler);

  // Dials if need be, and never waits. Returns null if the rank was gone before it was connected.
  // Throws if this process has no descriptors left.
  std::shared_ptr<Connection> connect(int rank);
  // Returns null unless the rank is on this host and its connection is established.
  std::shared_ptr<ShmConnection> find_local(int rank) const;

  // This rank could not dial that one, which may be waiting for it. It is refused from now on.
  void refuse(int rank);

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

  void run();
  void wake_thread() const;
  void stop();
  void serve(const Endpoint::Events& events);
  void handle(const Endpoint::Events& events);
  bool is_news(Notice notice) const;
  void record(Notice notice);
  bool is_flushed() const;
  bool are_neighbours_open() const;
  void inform(Neighbour& neighbour);
  std::shared_ptr<Connection> connect_locked(int rank);

  const World world_;
  const bool has_network_;
  Endpoint endpoint_;
  const Descriptor wake_up_;
  std::vector<std::atomic<PeerState>> states_;
  std::atomic<size_t> notice_count_{0};
  std::atomic<bool> stopping_{false};
  ControlHandler on_control_;

  // This keeps the endpoint's events in order. It is taken before any other lock of the transport.
  std::mutex serving_;
  std::atomic<bool> is_taken_over_{false};
  std::atomic<bool> stands_by_{false};
  std::atomic<int> sleepers_{0};

  mutable std::mutex mutex_;
  bool is_leaving_ = false, is_closed_ = false;
  std::vector<Notice> notices_;
  std::function<void()> on_new_connection_;
  std::array<Neighbour, 2> neighbours_;
  std::thread thread_;
};

// With many local peers the rings shrink, so that together they stay within a budget.
size_t ring_capacity(const Tuning& tuning, size_t peers);

}  // namespace mesh
