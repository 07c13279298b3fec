// Connections on demand, and how the end of a rank reaches those that never spoke to it.

#include <unistd.h>

#include "ranks.h"

namespace mesh::test {
namespace {

bool is_connected(PeerTable& table, int rank) {
  const auto connection = table.endpoint().find(rank);
  return connection && connection->is_ready();
}

// Runs `body` once the ring stands. The ranks that return from it leave together. The `stalled`
// ones stop running their endpoint then.
void run_ring(const std::vector<int>& hosts, int survivors,
              const std::function<void(PeerTable&, int)>& body, const std::set<int>& stalled = {}) {
  const Counter started, finished;
  run_world(hosts, [&](World world, std::vector<Descriptor> listeners) {
    PeerTable table(world, std::move(listeners), tiny_settings());
    const bool stalls = stalled.contains(world.rank);
    stalls ? void(table.connect(table.next_rank())) : table.start();
    eventually([&] {
      if (stalls) table.endpoint().poll(0s);
      return is_connected(table, table.next_rank()) && is_connected(table, table.previous_rank());
    });
    started.meet(world.size());
    body(table, world.rank);
    finished.meet(survivors);
    table.close(PeerState::shut_down);
  });
}

// The first has one host, and in the second the ring has both kinds of connection.
const std::vector<int> kLayouts[] = {{0, 0, 0, 0, 0, 0}, {0, 0, 1, 2, 2, 1}};

PeerState await_end(PeerTable& table, int rank) {
  eventually([&] { return table.state(rank) != PeerState::alive; });
  return table.state(rank);
}

// A neighbour that does not answer a call is `vanished` for a moment, before it counts as dead.
void await_death(PeerTable& table, int rank) {
  eventually([&] { return is_death(table.state(rank)); });
}

}  // namespace

TEST(the_end_of_a_rank_reaches_those_that_never_spoke_to_it) {
  for (const auto& hosts : kLayouts) {
    for (const PeerState state : {PeerState::died, PeerState::shut_down}) {
      run_ring(hosts, 5, [&](PeerTable& table, int rank) {
        if (rank == 0) {
          if (state != PeerState::died) table.close(state);
          _exit(0);
        }
        CHECK(await_end(table, 0) == state);
        CHECK(table.notice(0).peer == 0 && table.notice_count() == 1);
        if (rank == 3) CHECK(!table.endpoint().find(0) && !table.connect(0));
      });
    }
  }
}

// Without repair, the first two deaths would leave ranks 1 and 2 apart from ranks 4 and 5.
TEST(the_ring_is_repaired_after_each_death) {
  for (const auto& hosts : kLayouts) {
    const Counter repaired;
    run_ring(hosts, 3, [&](PeerTable& table, int rank) {
      if (rank == 0 || rank == 3) _exit(0);
      await_death(table, 0), await_death(table, 3);
      const int across = std::array{0, 5, 4, 0, 2, 1}[rank];
      eventually([&] { return is_connected(table, across); });
      repaired.meet(4);
      if (rank == 1) _exit(0);
      CHECK(await_end(table, 1) == PeerState::died);
    });
  }
}

// The notices of rank 0's death are lost with ranks 2 and 4, before rank 3 has had them.
TEST(a_new_neighbour_is_told_of_earlier_deaths) {
  for (const auto& hosts : kLayouts) {
    const Counter passed_on;
    const auto body = [&](PeerTable& table, int rank) {
      if (rank == 0) _exit(0);
      if (rank == 2 || rank == 4) passed_on.await(2), _exit(0);
      CHECK(await_end(table, 0) == PeerState::died);
      table.notice(0);  // This waits for the lock, under which the notice is passed on.
      passed_on.add();
    };
    run_ring(hosts, 3, body, {2, 4});
  }
}

TEST(the_last_rank_learns_that_all_the_others_have_died) {
  for (const auto& hosts : kLayouts) {
    run_ring(hosts, 1, [&](PeerTable& table, int rank) {
      if (rank != 0) _exit(0);
      for (int other = 1; other < 6; ++other) await_death(table, other);
    });
  }
}

TEST(a_rank_that_computes_still_answers_a_caller) {
  for (const auto& hosts : kLayouts) {
    run_ring(hosts, 6, [&](PeerTable& table, int rank) {
      if (rank != 0) return;
      CHECK(!table.endpoint().find(3));
      const auto connection = table.connect(3);
      eventually([&] { return connection->is_ready(); });
      CHECK(table.connect(3) == connection && bool(table.find_local(3)) == (hosts[3] == 0));
    });
  }
}

TEST(descriptors_do_not_grow_with_the_world) {
  std::vector<size_t> counts;
  for (const int size : {3, 12}) {
    const Counter opened;
    run_ring(std::vector<int>(size), size, [&](PeerTable& table, int rank) {
      CHECK(table.endpoint().connections().size() == 2);
      // The listing of connections has waited for the endpoint to finish its handshakes.
      if (rank == 0) opened.add(count_open_descriptors());
    });
    counts.push_back(opened.value());
  }
  CHECK(counts[0] == counts[1]);
}

}  // namespace mesh::test
