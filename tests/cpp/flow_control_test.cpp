// The limit on the bytes that a rank buffers for messages which it has not asked for.

#include "scripted.h"

namespace mesh::test {
namespace {

// With their bookkeeping, three medium messages stay within this, and four do not.
constexpr size_t kLimit = 2000;

// Sends medium messages to rank 0 until one has to wait, and returns that one.
Operation& fill(ScriptedWorld& world, int sender, const Envelope& envelope = {}) {
  for (int i = 0; i < 4; ++i) {
    Operation& send = world[sender].send(0, numbers(kMedium, i), envelope);
    world.settle();
    CHECK(send.succeeded());
  }
  Operation& send = world[sender].send(0, numbers(kMedium, 4), envelope);
  world.settle();
  CHECK(send.is_pending());
  return send;
}

bool sends_eagerly(ScriptedWorld& world, int sender) {
  world.settle();
  Operation& send = world[sender].send(0, {0}, {.tag = 99});
  world.settle();
  const bool was_eager = send.succeeded();
  Operation& receive = world[0].receive(sender, 1, {.tag = 99});
  world.settle();
  CHECK(send.succeeded() && receive.succeeded());
  return was_eager;
}

void with_limit(int size, const std::function<void(ScriptedWorld&)>& body) {
  on_every_route(size, body, kLimit);
}

}  // namespace

TEST(a_sender_is_throttled_over_the_limit_and_released_under_it) {
  with_limit(2, [](ScriptedWorld& world) {
    // A second round shows that all of the first was refunded.
    for (int round = 0; round < 2; ++round) {
      Operation& held = fill(world, 1);
      CHECK(!sends_eagerly(world, 1));
      for (int i = 0; i < 5; ++i) {
        Operation& receive = world[0].receive(1, kMedium);
        world.settle();
        CHECK(receive.got(numbers(kMedium, i)));
      }
      CHECK(held.succeeded() && sends_eagerly(world, 1));
    }
  });
}

TEST(a_sender_stays_throttled_while_the_rank_is_over_the_limit) {
  with_limit(2, [](ScriptedWorld& world) {
    for (int i = 0; i < 5; ++i) world[1].send(0, numbers(kMedium, i));
    world.settle();
    CHECK(world[0].receive(1, kMedium).succeeded() && !sends_eagerly(world, 1));
    CHECK(world[0].receive(1, kMedium).succeeded() && sends_eagerly(world, 1));
  });
}

TEST(empty_messages_count_against_the_limit) {
  with_limit(2, [](ScriptedWorld& world) {
    Operation* last = nullptr;
    for (int i = 0; i < 20; ++i) last = &world[1].send(0, {}), world.settle();
    CHECK(last->is_pending());
    for (int i = 0; i < 20; ++i) world[0].receive(1, 0);
    world.settle();
    CHECK(last->succeeded());
  });
}

TEST(steps_of_collectives_are_neither_counted_nor_throttled) {
  with_limit(2, [](ScriptedWorld& world) {
    for (int i = 0; i < 10; ++i) world[1].send(0, numbers(kMedium, i), {.tag = kBlockTag});
    CHECK(sends_eagerly(world, 1));
    fill(world, 1);
    Operation& step = world[1].send(0, {0}, {.tag = kBlockTag});
    world.settle();
    CHECK(step.succeeded());
  });
}

TEST(one_message_of_each_sender_is_buffered_whatever_its_size) {
  with_limit(3, [](ScriptedWorld& world) {
    world[0].takes_in = true;
    Operation& first = world[1].send(0, numbers(kLarge, 1));
    Operation& second = world[1].send(0, numbers(kLarge, 2));
    Operation& third = world[1].send(0, numbers(kLarge, 3));
    Operation& other = world[2].send(0, numbers(kLarge, 4));
    world.settle();
    CHECK(first.succeeded() && second.is_pending() && other.succeeded());
    CHECK(world[0].receive(1, kLarge).got(numbers(kLarge, 1)));
    world.settle();
    CHECK(second.succeeded() && third.is_pending());
  });
}

TEST(large_messages_are_buffered_up_to_the_limit) {
  const auto body = [](ScriptedWorld& world) {
    world[0].takes_in = true;
    std::vector<Operation*> sends;
    for (int i = 0; i < 4; ++i) sends.push_back(&world[1].send(0, numbers(kLarge, i)));
    world.settle();
    CHECK(sends[2]->succeeded() && sends[3]->is_pending());
  };
  on_every_route(2, body, 3 * kLarge * sizeof(int32_t) + 1000);
}

TEST(two_ranks_can_each_send_before_receiving) {
  with_limit(2, [](ScriptedWorld& world) {
    world[0].takes_in = world[1].takes_in = true;
    Operation& there = world[0].send(1, numbers(kLarge, 0));
    Operation& back = world[1].send(0, numbers(kLarge, 1));
    world.settle();
    CHECK(there.succeeded() && back.succeeded());
  });
}

TEST(dropped_messages_are_refunded) {
  with_limit(2, [](ScriptedWorld& world) {
    const ScopePtr scope = make_scope(1, {0, 1});
    fill(world, 1, {.scope = scope});
    world[0].cancel(scope);
    CHECK(sends_eagerly(world, 1));
    fill(world, 1, {.context = 1});
    world[0].control(1).leave(nullptr);
    CHECK(sends_eagerly(world, 1));
  });
}

}  // namespace mesh::test
