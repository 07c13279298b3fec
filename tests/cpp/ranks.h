#pragma once

// Worlds of real processes, which meet through listeners that were made before the fork.

#include "collective/communicator.h"
#include "harness.h"

namespace mesh::test {

// A Unix socket and a TCP socket on loopback, both listening. They are plain descriptors until
// take(), because a forked child loses every Descriptor.
class Listeners {
 public:
  Listeners();
  Listeners(const Listeners&) = delete;
  ~Listeners() { take(); }

  std::vector<Descriptor> take();
  // With `local`, a dialler uses shared memory, and else TCP.
  Address address(bool local = true) const;

 private:
  std::vector<int> sockets_;
  Address address_;
};

// The key by which cancel scopes name the process of a rank.
constexpr uint64_t process_of(int rank) { return 100 + rank; }

// Runs `body` in one forked process per entry of `hosts`. Ranks of different hosts use TCP.
void run_world(const std::vector<int>& hosts,
               const std::function<void(World, std::vector<Descriptor>)>& body);
// The same, with an engine and the group of all ranks. All have started up when `body` begins.
void run_ranks(const std::vector<int>& hosts, const Settings& settings,
               const std::function<void(Communicator&)>& body);
// Runs `body` with direct copies, without them, and with rank 0 on a host of its own.
void for_each_route(int size, const std::function<void(Communicator&)>& body);

void send(Communicator& group, std::vector<int32_t> values, int peer, int tag = 0,
          Duration timeout = kForever);
std::vector<int32_t> receive(Communicator& group, size_t count, int peer, int tag = 0,
                             Duration timeout = kForever);
// Returns an all-reduce that sums int32 in place. `data` itself must outlive the call.
std::unique_ptr<SingleCall> sum_of(const Communicator& group, const Block& data);
void sum_in_place(Communicator& group, Block data, bool asynchronous, Duration timeout = kForever);

}  // namespace mesh::test
