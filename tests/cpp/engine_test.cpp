// Real processes, each with several threads in the engine at once.

#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>

#include "ranks.h"

namespace mesh::test {
namespace {

using Direction = Request::Direction;
constexpr size_t kCounts[] = {0, 1, 8, 9, 100, 128, 129, 1000, 5000};

void pass_rings(Communicator& world, int tag) {
  const int me = world.group().me, size = world.group().size();
  const int next = (me + 1) % size, previous = (me + size - 1) % size;
  for (int round = 0; round < 90; ++round) {
    const size_t count = kCounts[round % std::size(kCounts)];
    auto sent = numbers(count, me + round), received = numbers(count, -1);
    if (round % 2) {
      send(world, sent, next, tag);
      received = receive(world, count, kAnySource, tag);
    } else {
      Caller caller;
      const auto send = std::make_shared<Request>(Direction::send, world.group(), next, tag,
                                                  DType::int32, contents_of(sent));
      const auto receive = std::make_shared<Request>(Direction::receive, world.group(), previous,
                                                     tag, DType::int32, contents_of(received));
      world.start(caller, receive);
      world.start(caller, send);
      while (round % 16 == 0 && !receive->done())
        std::this_thread::yield();  // Left to the progress thread.
      receive->wait(caller);
      send->wait(caller);
    }
    CHECK(received == numbers(count, previous + round));
  }
}

}  // namespace

TEST(threads_pass_messages_round_a_ring) {
  for_each_route(
      3, [](Communicator& world) { in_threads(3, [&](int tag) { pass_rings(world, tag); }); });
}

TEST(messages_survive_timeouts_on_both_sides) {
  for_each_route(2, [](Communicator& world) {
    const int me = world.group().me;
    std::mt19937 random(me);
    for (int message = 0; message < 200; ++message) {
      const size_t count = 20 * kCounts[message % std::size(kCounts)];
      auto values = numbers(count, me == 0 ? message : -1);
      // Each side retries until it succeeds, so every message must arrive exactly once.
      for (int patience = 50; throws(Failure::timeout,
                                     [&] {
                                       const Duration timeout = 1us * (random() % patience);
                                       if (me == 0) return send(world, values, 1, 0, timeout);
                                       values = receive(world, count, 0, 0, timeout);
                                     });
           patience += patience / 2) {
      }
      CHECK(values == numbers(count, message));
    }
  });
}

TEST(threads_reduce_in_groups_that_come_and_go) {
  run_ranks({0, 0, 0}, tiny_settings(), [](Communicator& world) {
    // One each, for good: TSan could not see that a peer's reuse of memory orders two of our
    // threads.
    std::vector<std::unique_ptr<Arena::Allocation>> buffers(3);
    for (auto& buffer : buffers) buffer = shared_heap()->allocate(4 * std::ranges::max(kCounts));
    in_threads(3, [&](int thread) {
      for (uint64_t round = 0; round < 6; ++round) {
        const auto group = world.engine().open(1 + 3 * round + thread, {0, 1, 2}, kForever);
        for (const size_t count : kCounts) {
          std::vector<int32_t> values(count, world.group().me + 1);
          const auto& shared = buffers[thread];
          const Block data = round % 2 ? shared->block.first(4 * count) : contents_of(values);
          if (round % 2) copy_bytes(data.data(), values.data(), data.size());
          sum_in_place(*group, data, count % 2, round % 3 ? kForever : 60s);
          if (round % 2) copy_bytes(values.data(), data.data(), data.size());
          CHECK(values == std::vector<int32_t>(count, 6));
        }
        Caller caller;
        world.engine().close(*group, caller);
      }
    });
  });
}

TEST(every_member_gets_its_block_and_sees_a_mismatch) {
  run_ranks({0, 0, 0}, tiny_settings(), [](Communicator& world) {
    const int me = world.group().me;
    for (const size_t count : kCounts) {
      std::vector<std::vector<int32_t>> sent(3), received(3);
      std::vector<Block> inputs, outputs;
      for (int other = 0; other < 3; ++other) {
        inputs.push_back(contents_of(sent[other] = numbers(count * other, 10 * me + other)));
        outputs.push_back(contents_of(received[other] = numbers(count * me, -1)));
      }
      Caller caller;
      SingleCall call(make_collective({Kind::all_to_all, DType::int32}, inputs, outputs, me));
      world.run(caller, call);
      for (int other = 0; other < 3; ++other)
        CHECK(received[other] == numbers(count * me, 10 * other + me));
      auto uneven = numbers(count + me, 0);
      CHECK(throws(Failure::mismatch, [&] { sum_in_place(world, contents_of(uneven), me == 1); }));
    }
  });
}

TEST(waits_end_when_a_rank_vanishes) {
  for_each_route(2, [](Communicator& world) {
    auto values = numbers(5000, 0);
    if (world.group().me == 1) _exit(0);
    in_threads(3, [&](int thread) {
      auto own = values;
      CHECK(throws(Failure::peer_died, [&] {
        if (thread == 0) send(world, own, 1);
        if (thread == 1) receive(world, own.size(), 1);
        if (thread == 2) sum_in_place(world, contents_of(own), true);
      }));
    });
  });
}

}  // namespace mesh::test
