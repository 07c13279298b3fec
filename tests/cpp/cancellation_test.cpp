// What cancelling a scope does to messages, and how the scope winds down.

#include "scripted.h"

namespace mesh::test {
namespace {

Envelope in_scope(uint64_t id, int tag = 0) {
  return {.tag = tag, .scope = make_scope(id, {0, 1, 2})};
}

const Envelope kFirst = in_scope(1), kLater = in_scope(2);

std::set<int> winding_down(ScriptedRank& rank) { return rank.runtime.cancellation.winding_down(0); }

}  // namespace

TEST(cancelling_ends_the_operations_of_that_scope_on_both_sides) {
  on_every_route(3, [](ScriptedWorld& world) {
    Operation& own_receive = world[0].receive(1, 1, in_scope(1, 1));
    Operation& own_send = world[0].send(1, numbers(kLarge, 0), in_scope(1, 2));
    Operation& receive = world[1].receive(0, 1, in_scope(1, 3));
    Operation& from_any = world[1].receive(kAnySource, 1, in_scope(1, 4));
    Operation& from_third = world[1].receive(2, 1, in_scope(1, 5));
    Operation& in_other_scope = world[1].receive(0, 1, in_scope(2, 6));
    Operation& in_no_scope = world[1].receive(0, 1, {.tag = 7});
    world.settle();
    world[0].cancel(kFirst.scope);
    CHECK(own_receive.failed(Failure::cancelled) && own_send.failed(Failure::cancelled));
    world.settle();
    CHECK(receive.failed(Failure::cancelled, 0) && from_any.failed(Failure::cancelled, 0));
    CHECK(from_third.is_pending() && in_other_scope.is_pending() && in_no_scope.is_pending());
    CHECK(world[1].unexpected() == 0);
  });
}

TEST(a_cancelled_scope_refuses_new_operations) {
  on_every_route(3, [](ScriptedWorld& world) {
    world[1].send(0, {1});
    world[0].cancel(kFirst.scope);
    world.settle();
    CHECK(world[0].send(1, {0}, kFirst).failed(Failure::cancelled));
    CHECK(world[0].receive(1, 1, kFirst).failed(Failure::cancelled));
    CHECK(world[1].receive(0, 1, kFirst).failed(Failure::cancelled, 0));
    CHECK(world[1].send(0, numbers(kLarge, 0), kFirst).failed(Failure::cancelled, 0));
    CHECK(world[0].receive(1, 1).got({1}));
  });
}

TEST(messages_of_a_cancelled_scope_are_dropped_now_and_later) {
  for (const bool arrive_first : {true, false}) {
    on_every_route(3, [&](ScriptedWorld& world) {
      world[1].send(0, {1});
      world[1].send(0, numbers(kSmall, 0), kFirst);
      world[1].send(0, numbers(kMedium, 0), kFirst);
      Operation& large = world[1].send(0, numbers(kLarge, 0), kFirst);
      world[1].send(0, {2});
      world[1].send(0, {3}, kLater);
      if (arrive_first) world.settle();
      world[0].cancel(kFirst.scope);
      world.settle();
      CHECK(!large.is_pending() && !large.succeeded() && world[0].unexpected() == 3);
      for (const int value : {1, 2, 3}) CHECK(world[0].receive(1, 1, kLater).got({value}));
    });
  }
}

TEST(the_sender_of_a_dropped_message_is_released_even_if_it_is_not_told_of_the_scope) {
  on_every_route(2, [](ScriptedWorld& world) {
    Operation& send = world[1].send(0, numbers(kLarge, 0), kFirst);
    world.settle();
    world[0].cancel(make_scope(1, {0}));
    world.settle();
    CHECK(send.failed(Failure::other));
  });
}

TEST(steps_of_collectives_belong_to_no_scope) {
  on_every_route(3, [](ScriptedWorld& world) {
    world[0].cancel(kFirst.scope);
    world[1].send(0, {1}, kFirst);
    world[1].send(0, {2}, {.tag = kBlockTag});
    world.settle();
    CHECK(world[0].receive(1, 1, {.tag = kBlockTag}).got({2}));
  });
}

TEST(what_a_rank_sent_before_it_left_can_still_be_received) {
  on_every_route(3, [](ScriptedWorld& world) {
    world[0].send(1, {1}, kFirst);
    world[0].cancel(kFirst.scope);
    world.settle();
    CHECK(world[1].receive(0, 1, kFirst).got({1}));
  });
}

TEST(a_later_scopes_message_is_not_taken_by_a_receive_of_the_cancelled_one) {
  for (const int source : {0, kAnySource}) {
    for (const bool is_posted : {true, false}) {
      on_every_route(3, [&](ScriptedWorld& world) {
        Operation* stale = is_posted ? &world[1].receive(source, 1, kFirst) : nullptr;
        world[0].cancel(kFirst.scope);
        world[0].send(1, {2}, kLater);
        world.settle();
        if (!is_posted) stale = &world[1].receive(source, 1, kFirst);
        CHECK(stale->failed(Failure::cancelled, 0));
        world[1].cancel(kFirst.scope);
        CHECK(world[1].receive(source, 1, kLater).got({2}));
      });
    }
  }
}

TEST(the_news_of_a_cancellation_stays_ahead_of_later_messages_when_the_ring_is_full) {
  ScriptedWorld world(3, Route::shm);
  Operation& stale = world[1].receive(0, 1, kFirst);
  for (size_t i = 0; i < Ring::kSlots; ++i) world[0].send(1, {0}, {.tag = 1});
  world[0].cancel(kFirst.scope);
  world[1].step();  // This makes room, while the news is still in the sender's backlog.
  world[0].send(1, {2}, kLater);
  world.settle();
  CHECK(stale.failed(Failure::cancelled, 0) && world[1].receive(0, 1, kLater).got({2}));
}

// The receive has matched rank 2's message, before or after it hears that rank 0 has left.
TEST(a_receive_whose_message_is_withdrawn_does_not_go_on_to_a_later_scopes) {
  constexpr size_t kCount = 10 * kLarge;
  for (const bool is_posted : {true, false}) {
    on_every_route(3, [&](ScriptedWorld& world) {
      Operation* stale = is_posted ? &world[1].receive(kAnySource, kCount, kFirst) : nullptr;
      world[2].send(1, numbers(kCount, 1), kFirst);
      world[2].is_paused = true;
      world.step(), world.step();
      world[0].cancel(kFirst.scope);
      world[0].send(1, numbers(kCount, 2), kLater);
      world.step(), world.step();
      if (!is_posted) stale = &world[1].receive(kAnySource, kCount, kFirst);
      CHECK(stale->request.arrival && world[1].unexpected() == 1);
      world[2].cancel(kFirst.scope);
      world.settle();
      CHECK(stale->failed(Failure::cancelled, 0));
      Operation& receive = world[1].receive(kAnySource, kCount, kLater);
      world.settle();
      CHECK(receive.got(numbers(kCount, 2)));
    });
  }
}

// A send and a receive that fail together put back what the receive had got.
TEST(a_message_is_not_put_back_once_its_scope_has_been_cancelled) {
  ScriptedWorld world(3, Route::shm);
  Operation& receive = world[0].receive(1, 1, kFirst);
  world[1].send(0, {1}, kFirst);
  world.settle();
  world[0].cancel(kFirst.scope);
  world[0].messenger.put_back(receive.request);
  CHECK(world[0].receive(1, 1, kLater).is_pending());
}

TEST(a_scope_may_be_cancelled_at_any_byte_of_its_messages) {
  Settings settings = scripted_settings(Route::tcp);
  settings.tuning.frame_bytes = 4;
  settings.tuning.eager_bytes = 40;
  const Envelope first{.scope = make_scope(1, {0, 1})};
  for (size_t position = 0;; ++position) {
    const Trace trace(concat("byte ", position));
    ScriptedWorld world(2, Route::tcp, settings);
    world.wire(0, 1).allow(position);
    for (const size_t count : {10, 12}) {
      world[1].receive(0, count, first);
      world[0].send(1, numbers(count, 0), first);
    }
    world.settle();
    if (world.wire(0, 1).delivered() < position) break;
    world[1].cancel(first.scope);
    Operation& receive = world[1].receive(0, 10, kLater);
    world.wire(0, 1).allow(Wire::kAll);
    world.settle();
    world[0].cancel(first.scope);
    world[0].send(1, numbers(10, 2), kLater);
    world.settle();
    CHECK(receive.got(numbers(10, 2)) && world[1].unexpected() == 0);
    CHECK(winding_down(world[0]).empty() && winding_down(world[1]).empty());
  }
}

TEST(a_scope_winds_down_until_all_have_left_it_or_died) {
  on_every_route(4, [](ScriptedWorld& world) {
    const ScopePtr scope = make_scope(1, {0, 1, 2, 3});
    const Cancellation& cancellation = world[0].runtime.cancellation;
    CHECK(!cancellation.is_in_use());
    world[1].cancel(scope);
    world.settle();
    CHECK(cancellation.is_cancelled(1) && !cancellation.has_left(1));
    CHECK(winding_down(world[0]).empty());
    world[0].cancel(scope);
    CHECK(cancellation.has_left(1) && winding_down(world[0]) == std::set{2, 3});
    CHECK(cancellation.winding_down(1).empty());
    world[2].cancel(scope);
    world.settle();
    world[0].cancel(scope);  // A second time changes nothing.
    CHECK(winding_down(world[0]) == std::set{3});
    world.end(3, PeerState::died);
    CHECK(winding_down(world[0]).empty());
  });
}

TEST(a_rank_that_left_early_catches_up_with_the_counts_of_names) {
  constexpr uint64_t kName = 42;
  on_every_route(3, [](ScriptedWorld& world) {
    const auto count = [&](int rank, bool advance) {
      return world[rank].runtime.cancellation.count_name(kName, advance, 1);
    };
    world[0].cancel(kFirst.scope);
    CHECK(count(1, true) == 0 && count(1, true) == 1 && count(1, false) == 2);
    world[1].cancel(kFirst.scope);
    world.settle();
    CHECK(count(0, false) == 2);
    // Rank 2 is still inside, where it must give the name the same counts as rank 1 did.
    CHECK(count(2, true) == 0);
    world[2].cancel(kFirst.scope);
    world.settle();
    for (const int rank : {0, 1, 2}) CHECK(count(rank, false) == 2);
  });
}

TEST(old_scopes_are_forgotten_and_recent_ones_are_not) {
  constexpr uint64_t kScopes = 17'000;
  ScriptedWorld world(1, Route::shm);
  Cancellation& cancellation = world[0].runtime.cancellation;
  for (uint64_t id = 1; id <= kScopes; ++id)
    cancellation.begin(id, {}), cancellation.note_left(id, 0);
  CHECK(!cancellation.is_cancelled(1) && cancellation.is_cancelled(kScopes - 10'000));
}

}  // namespace mesh::test
