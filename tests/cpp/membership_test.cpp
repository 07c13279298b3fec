// What a rank's operations do when a peer dies, shuts down or destroys a group.

#include "scripted.h"

namespace mesh::test {
namespace {

bool left_in_order(const Operation& operation) {
  return error_of([&] { operation.request.rethrow(); })->peer_left_in_order;
}

}  // namespace

TEST(a_death_fails_the_operations_that_need_that_rank_and_no_others) {
  on_every_route(3, [](ScriptedWorld& world) {
    Operation& receive = world[0].receive(1, 1);
    Operation& send = world[0].send(1, numbers(kLarge, 0));
    Operation& other_receive = world[0].receive(2, 1);
    Operation& other_send = world[0].send(2, numbers(kLarge, 0));
    world.settle();
    world.end(1, PeerState::died);
    CHECK(receive.failed(Failure::peer_died, 1) && !left_in_order(receive));
    CHECK(send.failed(Failure::peer_died, 1));
    CHECK(world[0].receive(1, 1).failed(Failure::peer_died, 1));
    CHECK(world[0].send(1, {0}).failed(Failure::peer_died, 1));
    world[2].send(0, {2});
    world[2].receive(0, kLarge);
    world.settle();
    CHECK(other_receive.got({2}) && other_send.succeeded());
  });
}

TEST(what_a_rank_had_sent_before_its_end_is_still_received) {
  for (const PeerState state : {PeerState::died, PeerState::crashed, PeerState::shut_down}) {
    on_every_route(2, [&](ScriptedWorld& world) {
      Operation& posted = world[0].receive(1, kSmall);
      world[1].send(0, numbers(kSmall, 0));
      world[1].send(0, numbers(kMedium, 1));
      world.end(1, state);
      CHECK(world[0].runtime.membership.state(1) == state);
      CHECK(posted.got(numbers(kSmall, 0)));
      CHECK(world[0].receive(1, kMedium).got(numbers(kMedium, 1)));
      const Operation& one_more = world[0].receive(1, 1);
      CHECK(one_more.failed(Failure::peer_died, 1));
      CHECK(left_in_order(one_more) == (state == PeerState::shut_down));
    });
  }
}

TEST(after_an_orderly_exit_only_a_send_that_would_wait_fails) {
  on_every_route(2, [](ScriptedWorld& world) {
    world.end(1, PeerState::shut_down);
    CHECK(world[0].send(1, numbers(kSmall, 0)).succeeded());
    CHECK(world[0].send(1, numbers(kLarge, 0)).failed(Failure::peer_died, 1));
  });
}

TEST(a_receive_from_any_source_is_told_of_each_death_once) {
  on_every_route(4, [](ScriptedWorld& world) {
    Operation& first = world[0].receive(kAnySource, 1);
    Operation& second = world[0].receive(kAnySource, 1);
    world.end(1, PeerState::died);
    CHECK(first.failed(Failure::peer_died, 1) && second.is_pending());
    world[3].send(0, {3});
    world.settle();
    CHECK(second.got({3}));
    world.end(2, PeerState::crashed);
    CHECK(world[0].receive(kAnySource, 1).failed(Failure::peer_died, 2));
    CHECK(world[0].receive(kAnySource, 1).is_pending());
    // Each group is told by itself.
    CHECK(world[0].receive(kAnySource, 1, {.context = 1}).failed(Failure::peer_died, 1));
  });
}

TEST(a_receive_from_any_source_outlasts_orderly_exits_until_nobody_is_left) {
  on_every_route(3, [](ScriptedWorld& world) {
    Operation& receive = world[0].receive(kAnySource, 1);
    world.end(2, PeerState::shut_down);
    CHECK(receive.is_pending());
    world.end(1, PeerState::shut_down);
    CHECK(!receive.is_pending() && left_in_order(receive));
  });
}

TEST(a_later_message_cannot_pass_for_one_that_was_cut_half_way) {
  for (const bool is_posted : {false, true}) {
    ScriptedWorld world(2, Route::tcp);
    world[0].takes_in = true;
    Operation* receive = is_posted ? &world[0].receive(1, kLarge) : nullptr;
    world[1].send(0, numbers(kLarge, 0));
    world[1].send(0, {7});
    world.wire(1, 0).allow(kLarge);
    world.settle();
    world.end(1, PeerState::died);
    if (!is_posted) receive = &world[0].receive(1, kLarge);
    CHECK(receive->failed(Failure::peer_died, 1));
    CHECK(world[0].receive(1, 1).got({7}));
  }
}

TEST(a_receive_from_any_source_goes_on_when_its_sender_shuts_down_half_way) {
  on_every_route(3, [](ScriptedWorld& world) {
    Operation& receive = world[0].receive(kAnySource, kLarge);
    world[1].send(0, numbers(kLarge, 1));
    world[1].is_paused = true;
    while (!receive.request.arrival) world.step();
    world.end(1, PeerState::shut_down);
    world[2].send(0, numbers(kLarge, 2));
    world.settle();
    CHECK(receive.got(numbers(kLarge, 2)));
  });
}

TEST(destroying_a_group_fails_the_operations_of_that_group_only) {
  on_every_route(2, [](ScriptedWorld& world) {
    const Envelope destroyed{.context = 1};
    Operation& receive = world[0].receive(1, 1, destroyed);
    Operation& other_receive = world[0].receive(1, 1);
    Operation& other_send = world[0].send(1, numbers(kLarge, 0));
    Operation& own = world[1].receive(0, 1, {.tag = 1, .context = 1});
    world[0].send(1, {0}, destroyed);
    world[1].send(0, {5}, {.tag = 5, .context = 1});
    world.settle();
    world[1].control(1).leave(nullptr);
    CHECK(own.failed(Failure::other) && world[1].unexpected() == 1);
    // This one crosses the news.
    Operation& send = world[0].send(1, numbers(kLarge, 0), destroyed);
    world.settle();
    CHECK(receive.failed(Failure::other, 1) && send.failed(Failure::other, 1));
    CHECK(other_receive.is_pending() && other_send.is_pending());
    CHECK(world[0].send(1, {0}, destroyed).failed(Failure::other, 1));
    CHECK(world[0].receive(1, 1, destroyed).failed(Failure::other, 1));
    CHECK(world[0].receive(1, 1, {.tag = 5, .context = 1}).got({5}));
  });
}

TEST(the_memory_of_a_group_is_kept_until_all_members_of_the_host_have_left_or_died) {
  on_every_route(3, [](ScriptedWorld& world) {
    const auto memory = std::make_shared<int>();
    world[0].control().leave(memory);
    world[1].send(0, {0});
    world[1].control().leave(nullptr);
    world.settle();
    CHECK(memory.use_count() == (world.route == Route::tcp ? 1 : 2));
    world.end(2, PeerState::died);
    CHECK(memory.use_count() == 1 && world[0].unexpected() == 0);
  });
}

TEST(a_group_that_all_have_left_is_forgotten) {
  on_every_route(2, [](ScriptedWorld& world) {
    for (const int rank : {0, 1}) world[rank].control().leave(nullptr);
    world.settle();
    for (const int rank : {0, 1}) CHECK(!world[rank].runtime.membership.has_absences());
  });
}

TEST(only_the_end_of_a_vanished_rank_is_corrected_later) {
  ScriptedWorld world(2, Route::shm);
  Membership& membership = world[0].runtime.membership;
  for (const PeerState state : {PeerState::vanished, PeerState::crashed, PeerState::died})
    membership.on_gone(1, state);
  CHECK(membership.state(1) == PeerState::crashed);
}

TEST(a_rank_that_crashes_over_a_death_points_to_the_dead_one) {
  on_every_route(3, [](ScriptedWorld& world) {
    Operation& receive = world[0].receive(1, 1);
    world[1].runtime.pass_on(Error(Failure::peer_died, "rank 2 died", 2));
    world.end(1, PeerState::crashed);
    CHECK(receive.failed(Failure::peer_died, 2));
  });
}

TEST(a_failure_notice_ends_only_the_waits_that_began_before_it) {
  ScriptedWorld world(3, Route::shm);
  Membership& membership = world[0].runtime.membership;
  const Awaiting awaiting{"recv", {1}};
  const Instant before = Clock::now() - 1ns;
  world[1].runtime.pass_on(Error(Failure::peer_died, "rank 2 died", 2));
  world.settle();
  CHECK(membership.passed_on_death(awaiting, before).value().rank == 2);
  CHECK(!membership.passed_on_death(awaiting, Clock::now()));
  CHECK(!membership.passed_on_death({"recv", {1}, Awaiting::any}, before));
  membership.note_reported(2);
  CHECK(!membership.passed_on_death(awaiting, before));
}

}  // namespace mesh::test
