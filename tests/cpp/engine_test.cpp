// Real processes, each with several threads in the engine at once.

#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "harness.h"

namespace mesh::test {
namespace {

using Direction = Request::Direction;
constexpr size_t kCounts[] = {0, 1, 8, 9, 100, 128, 129, 1000, 5000};

std::vector<int32_t> numbers(size_t count, int first) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
}

void for_each_route(int size, const std::function<void(Communicator&)>& body) {
  std::vector<int> hosts(size);
  run_ranks(hosts, tiny_settings(true), body);
  run_ranks(hosts, tiny_settings(false), body);
  hosts[0] = 1;
  run_ranks(hosts, tiny_settings(), body);
}

void transfer(Communicator& world, Direction direction, std::vector<int32_t>& values, int peer,
              int tag, Duration timeout = kForever) {
  Caller caller(timeout);
  Request request(direction, world.group(), peer, tag, DType::int32, contents_of(values));
  world.run(caller, request);
}

void pass_rings(Communicator& world, int tag) {
  const int me = world.group().me, size = world.group().size();
  const int next = (me + 1) % size, previous = (me + size - 1) % size;
  for (int round = 0; round < 90; ++round) {
    const size_t count = kCounts[round % std::size(kCounts)];
    auto sent = numbers(count, me + round), received = numbers(count, -1);
    if (round % 2) {
      transfer(world, Direction::send, sent, next, tag);
      transfer(world, Direction::receive, received, kAnySource, tag);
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

void sum_in_place(Communicator& group, Block data, bool asynchronous, Duration timeout = kForever) {
  Caller caller(timeout);
  auto call = std::make_unique<SingleCall>(make_collective(
      {Kind::all_reduce, DType::int32, Reduction::sum}, {&data, 1}, {&data, 1}, group.group().me));
  asynchronous ? group.start(caller, std::move(call))->wait(caller) : group.run(caller, *call);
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
      for (int patience = 50;
           throws(Failure::timeout,
                  [&] {
                    transfer(world, me == 0 ? Direction::send : Direction::receive, values, 1 - me,
                             0, 1us * (random() % patience));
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
        thread == 2 ? sum_in_place(world, contents_of(own), true)
                    : transfer(world, Direction(thread), own, 1, 0);
      }));
    });
  });
}

}  // namespace mesh::test
