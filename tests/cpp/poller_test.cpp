// Finding the connections that have frames, among many that have none.

#include "transport/poller.h"

#include <algorithm>
#include <random>

#include "harness.h"
#include "memory/mapping.h"

namespace mesh::test {
namespace {

// The test writes its inbound ring as a peer would.
class Loopback final : public Connection {
 public:
  Loopback(uint64_t id, Signals& signals) : signals_(signals), writer_(memory_.data(), kPage) {
    peer_id_ = id;
    in = RingReader(memory_.data(), kPage);
  }

  bool has_room() { return writer_.has_room(1, 0); }
  void write_silently() { writer_.push({.kind = FrameKind::data, .count = written++}, nullptr, 0); }
  void write() {
    write_silently();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    signals_.notify(in.shared(), bucket_);
  }
  void read() {
    CHECK(in.has_frame() && in.front().header.count == taken++);
    in.pop(in.front());
  }

  void wake() override {}
  void close(PeerState) override {}

  uint64_t written = 0, taken = 0;

 private:
  Signals& signals_;
  const Mapping memory_{sizeof(Ring) + kPage};
  RingWriter writer_;
};

struct Crowd {
  explicit Crowd(size_t size) {
    for (size_t id = 0; id < size; ++id) {
      connections.push_back(std::make_shared<Loopback>(id, *poller.signals()));
      poller.assign_bucket(*connections.back());
      poller.add(connections.back());
    }
    read_all();
  }

  // Takes one frame from each connection that is visited, and returns how many those were.
  size_t read_once() {
    size_t visited = 0;
    poller.visit([&](Connection& connection) {
      static_cast<Loopback&>(connection).read();
      ++visited;
    });
    return visited;
  }
  void read_all() {
    while (poller.may_have_frames()) read_once();
  }
  bool has_missed_nothing() const {
    return std::ranges::all_of(connections, [](const auto& c) { return c->taken == c->written; });
  }

  Poller poller{std::make_shared<Signals>()};
  std::vector<std::shared_ptr<Loopback>> connections;
};

// These are around the number of polled connections, and that of buckets.
constexpr size_t kSizes[] = {1, 8, 9, 20, 64, 65, 200};

}  // namespace

TEST(no_frame_is_missed_however_many_connections_have_some) {
  std::mt19937 random(1);
  for (const size_t size : kSizes) {
    Crowd crowd(size);
    for (int round = 0; round < 200; ++round) {
      const Trace trace(concat(size, " connections in round ", round));
      for (size_t frames = random() % (round % 4 ? 4 : 3 * size); frames > 0; --frames)
        crowd.connections[random() % size]->write();
      if (round % 3 == 0) {
        crowd.read_once();
      } else {
        crowd.read_all();
        CHECK(crowd.has_missed_nothing());
      }
    }
  }
}

TEST(busy_connections_do_not_starve_the_others) {
  for (const size_t size : kSizes) {
    Crowd crowd(size);
    for (const auto& connection : crowd.connections) connection->write(), connection->write();
    CHECK(crowd.read_once() == size && crowd.read_once() == size && crowd.read_once() == 0);
  }
}

TEST(idle_connections_are_not_looked_at) {
  Crowd crowd(200);
  // The poller would find this frame only by looking where nobody has told it to.
  crowd.connections[40]->write_silently();
  for (size_t id = 0; id < 20; ++id) {
    crowd.connections[id]->write();
    CHECK(crowd.read_once() == 1 && !crowd.poller.may_have_frames());
  }
  CHECK(crowd.connections[40]->taken == 0);
}

TEST(the_writer_of_a_recently_used_connection_touches_only_its_ring) {
  Crowd crowd(30);
  Loopback& favourite = *crowd.connections[0];
  for (size_t id = 1; id < 30; ++id) {
    favourite.write();
    CHECK((crowd.poller.signals()->news == 0) == (id != 1));
    crowd.read_all();
    crowd.connections[id]->write();
    crowd.read_all();
  }
}

TEST(a_frame_that_was_written_before_the_connection_was_added_is_found) {
  Crowd crowd(0);
  const auto connection = std::make_shared<Loopback>(0, *crowd.poller.signals());
  crowd.poller.assign_bucket(*connection);
  connection->write_silently();
  crowd.poller.add(connection);
  CHECK(crowd.poller.may_have_frames() && crowd.read_once() == 1);
}

TEST(frames_are_found_again_after_the_reader_has_thrown) {
  Crowd crowd(20);
  for (const auto& connection : crowd.connections) connection->write();
  CHECK(throws(Failure::other, [&] {
    crowd.poller.visit([](Connection&) { fail(Failure::other, "no memory"); });
  }));
  crowd.read_all();
  CHECK(crowd.has_missed_nothing());
}

TEST(a_removed_connection_is_not_visited) {
  Crowd crowd(20);
  for (const auto& connection : crowd.connections) connection->write(), connection->write();
  crowd.read_once();
  for (size_t id = 0; id < 20; id += 2) crowd.poller.remove(*crowd.connections[id]);
  crowd.read_all();
  for (size_t id = 0; id < 20; ++id) CHECK(crowd.connections[id]->taken == 1 + id % 2);
}

// A lost wake-up would sleep for longer than the test may take.
TEST(a_sleeping_reader_gets_every_frame_of_concurrent_writers) {
  constexpr size_t kWriters = 2, kEach = 40, kFrames = 10'000;
  Crowd crowd(kWriters * kEach);
  in_threads(kWriters + 1, [&](size_t thread) {
    if (thread < kWriters) {
      std::mt19937 random(thread);
      for (size_t frame = 0; frame < kFrames; ++frame) {
        Loopback& connection = *crowd.connections[thread * kEach + random() % kEach];
        eventually([&] { return connection.has_room(); });
        connection.write();
      }
      return;
    }
    Doorbell& doorbell = crowd.poller.signals()->doorbell;
    for (size_t taken = 0; taken < kWriters * kFrames; taken += crowd.read_once()) {
      const uint32_t armed = doorbell.arm();
      if (!crowd.poller.may_have_frames()) doorbell.sleep(armed, 1000s);
    }
  });
  CHECK(crowd.has_missed_nothing());
}

}  // namespace mesh::test
