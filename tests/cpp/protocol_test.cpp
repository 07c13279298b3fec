// The eager and rendezvous protocols, with bounce buffers and direct copies.

#include <algorithm>

#include "scripted.h"

namespace mesh::test {
namespace {

FrameKind next_frame_from(int source, ScriptedRank& rank) {
  CHECK(rank.connection(source).in.has_frame());
  return rank.connection(source).in.front().header.kind;
}

// Starts a transfer of kLarge numbers from rank 0 to rank 1, and interrupts it after no step, after
// one, and so on, until it is over before the interruption.
void after_each_step(const std::function<void(ScriptedWorld&, Operation&, Operation&)>& interrupt) {
  for (int steps = 0, unfinished = 1; unfinished != 0; ++steps) {
    const Trace trace(concat(steps, " steps"));
    unfinished = 0;
    on_every_route(2, [&](ScriptedWorld& world) {
      Operation& receive = world[1].receive(0, kLarge);
      Operation& send = world[0].send(1, numbers(kLarge, 0));
      for (int step = 0; step < steps; ++step) world.step();
      unfinished += send.is_pending() || receive.is_pending();
      interrupt(world, send, receive);
    });
  }
}

}  // namespace

TEST(messages_of_every_size_arrive_intact) {
  on_every_route(2, [](ScriptedWorld& world) {
    for (size_t count = 0; count < 1100; count += count < 270 ? 1 : 37) {
      const Trace trace(concat(count, " numbers"));
      const int sender = count % 3 == 0;
      Operation& send = world[sender].send(1 - sender, numbers(count, count));
      if (count % 2) world.settle();
      Operation& receive = world[1 - sender].receive(sender, count);
      world.settle();
      CHECK(send.succeeded() && receive.got(numbers(count, count)));
    }
  });
}

TEST(an_eager_send_ends_without_its_receiver_and_a_large_one_does_not) {
  on_every_route(2, [](ScriptedWorld& world) {
    world[1].is_paused = true;
    Operation& small = world[0].send(1, numbers(kSmall, 0));
    Operation& medium = world[0].send(1, numbers(kMedium, 0));
    Operation& large = world[0].send(1, numbers(kLarge, 0));
    world.settle();
    CHECK(small.succeeded() && medium.succeeded() && large.is_pending());
  });
}

TEST(sends_that_find_the_ring_full_keep_their_order) {
  on_every_route(2, [](ScriptedWorld& world) {
    constexpr int kMessages = 3 * Ring::kSlots;
    // A small message would fit where a medium one before it does not.
    const auto message = [](int i) { return numbers(i % 4 ? kSmall : kMedium, i); };
    Operation* last = nullptr;
    for (int i = 0; i < kMessages; ++i) last = &world[0].send(1, message(i));
    CHECK(last->is_pending());
    world.settle();
    CHECK(last->succeeded());
    for (int i = 0; i < kMessages; ++i)
      CHECK(world[1].receive(0, message(i).size()).got(message(i)));
  });
}

TEST(a_send_that_times_out_in_the_queue_is_never_sent) {
  ScriptedWorld world(2, Route::shm);
  for (size_t i = 0; i < Ring::kSlots; ++i) world[0].send(1, {0}, {.tag = 1});
  Operation& late = world[0].send(1, {1});
  world[0].send(1, {2});
  CHECK(world[0].time_out(late) && late.failed(Failure::timeout));
  world.settle();
  CHECK(world[1].receive(0, 1).got({2}));
}

TEST(a_send_to_oneself_is_buffered_whatever_its_size) {
  ScriptedWorld world(1, Route::shm);
  Operation& send = world[0].send(0, numbers(kLarge, 0));
  CHECK(send.succeeded());
  std::ranges::fill(send.values, 0);
  CHECK(world[0].receive(0, kLarge).got(numbers(kLarge, 0)));
}

TEST(an_object_is_received_without_knowing_its_size) {
  on_every_route(2, [](ScriptedWorld& world) {
    for (const size_t count : {kSmall, kMedium, kLarge}) {
      Operation& send = world[0].send(1, numbers(count, 0), {.dtype = DType::object});
      Operation& receive = world[1].receive(0, 0, {.dtype = DType::object});
      world.settle();
      CHECK(receive.succeeded());
      CHECK(std::ranges::equal(receive.request.object.block(), contents_of(send.values)));
    }
  });
}

TEST(a_bounce_buffer_is_not_reused_before_it_has_been_read) {
  ScriptedWorld world(2, Route::shm);
  for (int round = 0; round < 5; ++round) {
    // The first sends use up the buffers, and the others take the ring.
    for (int i = 0; i < 4; ++i) CHECK(world[0].send(1, numbers(kMedium, round + i)).succeeded());
    CHECK(next_frame_from(0, world[1]) == FrameKind::bounced);
    world.settle();
    for (int i = 0; i < 4; ++i)
      CHECK(world[1].receive(0, kMedium).got(numbers(kMedium, round + i)));
  }
}

TEST(bounce_buffers_come_back_when_traffic_is_one_way) {
  ScriptedWorld world(2, Route::shm);
  for (int i = 0; i < 10; ++i) {
    world[0].send(1, numbers(kMedium, i));
    CHECK(next_frame_from(0, world[1]) == FrameKind::bounced);
    world.settle();
    CHECK(world[1].receive(0, kMedium).got(numbers(kMedium, i)));
  }
}

TEST(a_message_finds_its_bounce_buffers_whichever_way_the_last_ones_went) {
  ScriptedWorld world(2, Route::shm);
  const size_t one = BounceBuffers::bytes_for(world[0].connection(1).out.capacity()) / 4;
  // The bits of `pattern` give the directions of five messages in a row.
  for (int pattern = 0; pattern < 32; ++pattern) {
    for (int i = 0; i < 5; ++i) {
      const int from = pattern >> i & 1, to = 1 - from;
      const size_t count = std::array{one + 1, 2 * one, one, 2 * one - 17}[(pattern + i) % 4];
      const auto sent = numbers(count, pattern + i);
      CHECK(world[from].send(to, sent).succeeded());
      CHECK(next_frame_from(from, world[to]) == FrameKind::bounced);
      world.settle();
      CHECK(world[to].receive(from, count).got(sent));
    }
  }
}

TEST(a_direct_copy_needs_nothing_more_from_its_sender) {
  skip_without_direct_copies();
  ScriptedWorld world(2, Route::direct_copy);
  // There are more rounds than copy states, so those must be reused.
  for (size_t round = 0; round < Ring::kCopies + 5; ++round) {
    Operation& send = world[0].send(1, numbers(kLarge, round));
    Operation& receive = world[1].receive(0, kLarge);
    while (world[1].step()) {
    }
    CHECK(receive.got(numbers(kLarge, round)));
    world.settle();
    CHECK(send.succeeded());
  }
}

TEST(the_sender_helps_with_a_direct_copy_unless_the_receive_has_a_timeout) {
  skip_without_direct_copies();
  for (const bool has_timeout : {false, true}) {
    ScriptedWorld world(2, Route::direct_copy);
    world[0].send(1, numbers(kLarge, 0));
    Operation& receive = world[1].receive(0, kLarge, {.has_timeout = has_timeout});
    world[1].step();
    while (world[0].step()) {
    }
    CHECK((receive.values.back() == -1) == has_timeout);
    world.settle();
    CHECK(receive.got(numbers(kLarge, 0)));
  }
}

TEST(large_sends_beyond_the_copy_states_are_streamed) {
  ScriptedWorld world(2, Route::direct_copy);
  constexpr int kMessages = Ring::kCopies + 3;
  std::vector<Operation*> receives;
  for (int i = 0; i < kMessages; ++i) world[0].send(1, numbers(500, i));
  for (int i = 0; i < kMessages; ++i) receives.push_back(&world[1].receive(0, 500));
  world.settle();
  for (int i = 0; i < kMessages; ++i) CHECK(receives[i]->got(numbers(500, i)));
}

TEST(a_withdrawn_message_is_never_received) {
  for (const bool withdrawal_is_read : {false, true}) {
    on_every_route(2, [&](ScriptedWorld& world) {
      Operation& send = world[0].send(1, numbers(kLarge, 0));
      world.settle();
      CHECK(world[0].time_out(send) && send.failed(Failure::timeout));
      world[0].send(1, {7});
      // Over TCP the receiver cannot know of a withdrawal that is still on the wire.
      if (withdrawal_is_read || world.route == Route::tcp) world.settle();
      Operation& receive = world[1].receive(0, 1);
      world.settle();
      CHECK(receive.got({7}) && world[1].unexpected() == 0);
    });
  }
}

TEST(a_receive_whose_message_is_withdrawn_gets_its_place_back) {
  on_every_route(2, [](ScriptedWorld& world) {
    Operation& first = world[1].receive(0, kLarge);
    Operation& second = world[1].receive(0, kLarge);
    Operation& send = world[0].send(1, numbers(kLarge, 0));
    world[0].is_paused = true;
    while (!first.request.arrival) world.step();
    CHECK(world[0].time_out(send) && send.failed(Failure::timeout));
    world[0].is_paused = false;
    world[0].send(1, numbers(kLarge, 1));
    world.settle();
    CHECK(first.got(numbers(kLarge, 1)) && second.is_pending());
  });
}

TEST(a_send_that_times_out_at_any_step_is_delivered_exactly_if_it_succeeds) {
  after_each_step([](ScriptedWorld& world, Operation& send, Operation& receive) {
    CHECK(world[0].time_out(send) && !send.is_pending());
    std::ranges::fill(send.values, 0);  // The buffer is the user's again.
    world.settle();
    if (send.succeeded()) return CHECK(receive.got(numbers(kLarge, 0)));
    CHECK(send.failed(Failure::timeout) && receive.is_pending());
    world[0].send(1, numbers(kLarge, 1));
    world.settle();
    CHECK(receive.got(numbers(kLarge, 1)));
  });
}

TEST(a_receive_that_times_out_at_any_step_keeps_its_message) {
  after_each_step([](ScriptedWorld& world, Operation& send, Operation& receive) {
    while (!world[1].time_out(receive)) world.step();
    if (receive.succeeded()) return CHECK(receive.got(numbers(kLarge, 0)));
    CHECK(receive.failed(Failure::timeout));
    std::ranges::fill(receive.values, 0);
    world.step();
    Operation& again = world[1].receive(0, kLarge);
    world.settle();
    CHECK(send.succeeded() && again.got(numbers(kLarge, 0)));
    CHECK(receive.values == std::vector<int32_t>(kLarge, 0));
  });
}

TEST(a_message_that_is_being_buffered_moves_to_its_receive) {
  for (int steps = 0; steps < 12; ++steps) {
    on_every_route(2, [&](ScriptedWorld& world) {
      world[1].takes_in = true;
      Operation& send = world[0].send(1, numbers(kLarge, 0));
      for (int step = 0; step < steps; ++step) world.step();
      Operation& receive = world[1].receive(0, kLarge);
      world.settle();
      CHECK(send.succeeded() && receive.got(numbers(kLarge, 0)));
      CHECK(!world[1].runtime.protocol.inbox.taking_in());
    });
  }
}

TEST(a_message_that_is_put_back_comes_first_again) {
  on_every_route(2, [](ScriptedWorld& world) {
    world[0].send(1, {1});
    world[0].send(1, {2});
    world.settle();
    world[1].messenger.put_back(world[1].receive(0, 1).request);
    CHECK(world[1].receive(0, 1).got({1}) && world[1].receive(0, 1).got({2}));
  });
}

TEST(a_mismatch_fails_the_receive_and_keeps_the_message) {
  on_every_route(2, [](ScriptedWorld& world) {
    for (const size_t count : {kSmall, kMedium, kLarge}) {
      Operation& too_short = world[1].receive(0, count - 1);
      Operation& send = world[0].send(1, numbers(count, 0));
      world.settle();
      CHECK(too_short.failed(Failure::mismatch, 0));
      CHECK(too_short.values == std::vector<int32_t>(count - 1, -1));
      CHECK(world[1].receive(0, count + 1).failed(Failure::mismatch, 0));
      CHECK(world[1].receive(0, count, {.dtype = DType::float32}).failed(Failure::mismatch, 0));
      Operation& right = world[1].receive(0, count);
      world.settle();
      CHECK(send.succeeded() && right.got(numbers(count, 0)));
    }
  });
}

}  // namespace mesh::test
