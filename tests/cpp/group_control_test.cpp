// How the members of a group give up on a collective, and move to the next generation.

#include "scripted.h"

namespace mesh::test {
namespace {

constexpr Signature kCall{Kind::all_reduce};

// Returns the error of a collective that needs these ranks. It is a timeout if nothing is wrong.
Error outcome(ScriptedRank& rank, std::vector<int> awaited, const ScopePtr& scope = nullptr) {
  Caller caller(0s, scope);
  return *error_of(
      [&] { rank.control().wait(caller, kCall, [] { return false; }, [&] { return awaited; }); });
}

bool is(const Error& error, Failure failure, int rank) {
  return throws(failure, rank, [&] { throw error; });
}

uint32_t next_generation(ScriptedRank& rank) {
  Caller caller(0s, nullptr);
  return rank.control().await_generation(caller, kCall);
}

// The rank is in a collective when it cancels the scope.
void abandon(ScriptedRank& rank, const ScopePtr& scope) {
  rank.control().abandon_running(scope);
  rank.cancel(scope);
}

}  // namespace

TEST(a_member_that_gives_up_ends_the_collective_of_the_others) {
  on_every_route(4, [](ScriptedWorld& world) {
    CHECK(is(outcome(world[0], {2}), Failure::timeout, 2));
    world[1].control().give_up({Departure::lost_peer, 3});
    world.settle();
    CHECK(is(outcome(world[0], {2}), Failure::peer_died, 3));
    CHECK(!world[0].control().expects_renewal() && next_generation(world[0]) == 0);
  });
}

TEST(a_death_is_named_before_the_departures_that_it_caused) {
  on_every_route(3, [](ScriptedWorld& world) {
    world[1].control().give_up({Departure::failed});
    world.end(2, PeerState::died);
    CHECK(is(outcome(world[0], {1, 2}), Failure::peer_died, 2));
  });
}

TEST(an_exit_fails_a_collective_only_if_that_member_is_still_awaited) {
  on_every_route(3, [](ScriptedWorld& world) {
    world.end(2, PeerState::shut_down);
    CHECK(is(outcome(world[0], {1}), Failure::timeout, 1));
    CHECK(is(outcome(world[0], {1, 2}), Failure::peer_died, 2));
  });
}

TEST(collectives_before_the_cancelled_one_can_finish) {
  on_every_route(3, [](ScriptedWorld& world) {
    world[1].control().note_finished();
    abandon(world[1], make_scope(1, {1}));
    world.settle();
    CHECK(is(outcome(world[0], {2}), Failure::timeout, 2));
    world[0].control().note_finished();
    CHECK(is(outcome(world[0], {2}), Failure::cancelled, 1));
  });
}

TEST(of_two_cancellations_the_one_at_the_earlier_collective_counts) {
  ScriptedWorld world(3, Route::shm);
  world[1].control().note_finished();
  abandon(world[1], make_scope(1, {1}));
  world[0].step();
  abandon(world[2], make_scope(2, {2}));
  world.settle();
  CHECK(is(outcome(world[0], {2}), Failure::cancelled, 2));
}

TEST(the_next_generation_begins_when_the_scope_has_wound_down) {
  on_every_route(2, [](ScriptedWorld& world) {
    const ScopePtr scope = make_scope(1, {0, 1});
    world[0].cancel(scope);
    CHECK(world[0].control().expects_renewal());
    CHECK(throws(Failure::timeout, [&] { next_generation(world[0]); }));
    abandon(world[1], scope);
    world.settle();
    for (const int rank : {0, 1}) {
      GroupControl& control = world[rank].control();
      CHECK(next_generation(world[rank]) == 1 && control.renew(1));
      CHECK(!control.expects_renewal() && next_generation(world[rank]) == 1);
      CHECK(control.cancellation(1, kCall) && !control.cancellation(2, kCall));
    }
  });
}

TEST(collectives_are_counted_anew_in_each_generation) {
  ScriptedWorld world(3, Route::shm);
  world[1].control().note_finished();
  abandon(world[1], make_scope(1, {1}));
  world.settle();
  for (const int rank : {0, 1}) world[rank].control().renew(next_generation(world[rank]));
  abandon(world[1], make_scope(2, {1}));
  world.settle();
  CHECK(is(outcome(world[0], {2}), Failure::cancelled, 1));
  CHECK(next_generation(world[2]) == 2);
}

TEST(a_scope_ends_at_most_one_generation_of_a_group) {
  ScriptedWorld world(2, Route::shm);
  const ScopePtr scope = make_scope(1, {0, 1});
  abandon(world[0], scope);
  world.settle();
  world[1].control().renew(1);
  world[1].control().skip(scope);
  CHECK(next_generation(world[1]) == 1);
}

TEST(renewing_drops_the_old_generations_steps_and_keeps_the_rest) {
  on_every_route(2, [](ScriptedWorld& world) {
    const Envelope step{.tag = kBlockTag};
    world[0].send(1, {0}, step);
    world[0].send(1, {1});
    abandon(world[0], make_scope(1, {0}));
    world[0].control().renew(next_generation(world[0]));
    world[0].send(1, {2}, step);
    world.settle();
    world[1].control().renew(next_generation(world[1]));
    CHECK(world[1].unexpected() == 2);
    CHECK(world[1].receive(0, 1, step).got({2}) && world[1].receive(0, 1).got({1}));
  });
}

TEST(a_cancellation_renews_a_group_that_had_timed_out_but_not_a_closed_one) {
  for (const auto cause : {Departure::timed_out, Departure::closed}) {
    ScriptedWorld world(3, Route::shm);
    world[1].control().give_up({cause});
    world.settle();
    abandon(world[2], make_scope(1, {2}));
    world.settle();
    CHECK(next_generation(world[0]) == (cause == Departure::closed ? 0 : 1));
  }
}

TEST(a_member_outside_the_scope_is_refused_only_the_work_that_it_had_begun) {
  ScriptedWorld world(2, Route::shm);
  const ScopePtr begun = make_scope(2, {0}), shared = make_scope(3, {0, 1});
  abandon(world[1], make_scope(1, {1}));
  world.settle();
  CHECK(!world[0].control().renew(next_generation(world[0])));
  const auto is_refused = [&](const ScopePtr& scope) {
    Caller caller(kForever, scope);
    return throws(Failure::cancelled,
                  [&] { world[0].control().require_not_overtaken(caller, kCall); });
  };
  const auto later =
      std::make_shared<const CancelScope>(CancelScope{4, {process_of(0)}, Clock::now() + 1ns});
  CHECK(is_refused(begun) && !is_refused(shared) && !is_refused(later));
  // Outside any scope, one call is refused.
  CHECK(is_refused(nullptr) && !is_refused(nullptr));
}

}  // namespace mesh::test
