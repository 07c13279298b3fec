// Groups that span many hosts, in which most pairs of members are never connected.

#include <unistd.h>

#include <bit>

#include "collective/transfers.h"
#include "ranks.h"
#include "scaling.h"

namespace mesh::test {
namespace {

bool is_connected(Communicator& group, int rank) {
  return group.engine().peers().endpoint().find(rank) != nullptr;
}

std::vector<int32_t> sum_of_numbers(size_t count, int members) {
  std::vector<int32_t> sums = numbers(count, 0);
  for (int32_t& sum : sums) sum = members * sum + members * (members - 1) / 2;
  return sums;
}

// What a Transfers needs, outside any real collective.
struct PretendedCall {
  explicit PretendedCall(Communicator& group)
      : control(group.group(), group.engine().progress(), group.engine().messenger()) {}

  GroupControl control;
  Caller caller{200ms};
  const Signature signature{Kind::broadcast};
  const RunningCall running{control, &caller, &signature};
};

}  // namespace

TEST(messages_and_connections_grow_with_the_logarithm_of_the_hosts) {
  for (const int hosts : {2, 11, 32}) {
    const size_t steps = std::bit_width<unsigned>(hosts - 1);
    const auto costs = count_costs(hosts);
    for (size_t call = 1; call + 1 < costs.size(); ++call) {
      const Trace trace(concat(kCountedCalls[call], " on ", hosts, " hosts"));
      const Cost& cost = costs[call];
      if (kCountedCalls[call] == std::string_view("destroy_group")) {
        CHECK(cost.messages <= 3 * steps + 2 && cost.connections <= 2 * steps + 2);
      } else {
        CHECK(cost.messages == steps && cost.connections <= steps + 2 && cost.sockets <= 20);
      }
    }
  }
}

TEST(every_size_of_all_reduce_is_right_on_uneven_hosts) {
  for (const auto& hosts : {std::vector{0, 1}, {0, 1, 2}, {0, 1, 0, 2, 3, 3, 4, 3}}) {
    run_ranks(hosts, tiny_settings(), [&](Communicator& world) {
      for (const size_t count : {0, 1, 28, 29, 64, 112, 113, 129, 1000, 5001}) {
        auto values = numbers(count, world.group().me);
        sum_in_place(world, contents_of(values), count % 2);
        CHECK(values == sum_of_numbers(count, world.group().size()));
      }
    });
  }
}

TEST(a_member_that_connects_later_is_told_that_the_group_was_destroyed) {
  const Counter destroyed, told;
  run_ranks(numbers(8, 0), tiny_settings(), [&](Communicator& world) {
    Caller caller;
    if (world.group().me == 6) world.engine().close(world, caller), destroyed.add();
    if (world.group().me == 1) {
      destroyed.await();
      CHECK(!is_connected(world, 6));
      CHECK(throws(Failure::other, 6, [&] { receive(world, 1, 6); }));
      told.add();
    }
    told.await();  // Rank 6 makes no call meanwhile.
  });
}

TEST(a_member_that_connects_later_is_told_also_while_the_progress_thread_waits) {
  const Counter destroyed, told;
  run_ranks(numbers(8, 0), tiny_settings(), [&](Communicator& world) {
    Caller caller;
    if (world.group().me == 6) {
      const auto alone = world.engine().open(world.group().context + 1, {6}, kForever);
      world.engine().close(world, caller);
      const auto never_matched = std::make_shared<Request>(
          Request::Direction::receive, alone->group(), 6, 0, DType::int32, Block{});
      alone->start(caller, never_matched);
      std::this_thread::sleep_for(100ms);  // The progress thread begins its wait.
      destroyed.add();
      told.await();
      never_matched->cancel(std::make_exception_ptr(Error(Failure::other, "the test is over")));
    }
    if (world.group().me == 1) {
      destroyed.await();
      CHECK(throws(Failure::other, 6, [&] { receive(world, 1, 6, 0, 10s); }));
      told.add();
    }
    told.await();
  });
}

TEST(a_step_that_was_cancelled_is_not_replaced_by_the_next) {
  const Counter cancelled, ended;
  run_ranks({0, 1}, tiny_settings(), [&](Communicator& world) {
    const int me = world.group().me;
    auto large = numbers(100'000, 0), small = numbers(1, 0);
    if (me == 1) cancelled.await();
    PretendedCall call(world);
    Transfers transfers(call.running, kLeaderTag);
    for (const Block block : {contents_of(large), contents_of(small)})
      me == 0 ? transfers.send(1, block) : transfers.receive(0, block);
    transfers.start();
    if (me == 0) transfers.cancel(), cancelled.add();
    if (me == 1) CHECK(throws(Failure::timeout, [&] { transfers.finish(); }));
    ended.meet(2);
  });
}

// The ring is full when the first chunk of a pipeline is cancelled.
TEST(cancelling_steps_that_wait_for_room_leaves_no_gap_before_later_ones) {
  const Counter cancelled, ended;
  run_ranks({0, 0}, tiny_settings(), [&](Communicator& world) {
    auto values = numbers(2 * Ring::kSlots, 0);
    const auto step = [&](size_t index) {
      return std::as_writable_bytes(std::span(&values[index], 1));
    };
    if (world.group().me == 0) {
      PretendedCall call(world);
      Transfers first(call.running, kLeaderTag), second(call.running, kLeaderTag);
      for (size_t index = 0; index + 1 < values.size(); ++index) first.send(1, step(index));
      second.send(1, step(values.size() - 1));
      first.start(), second.start();
      first.cancel(), cancelled.add();
      return ended.await();
    }
    cancelled.await();
    PretendedCall call(world);
    Transfers transfers(call.running, kLeaderTag);
    CHECK(throws(Failure::timeout, [&] {
      for (int32_t index = 0; values == numbers(values.size(), 0); ++index)
        transfers.receive(0, step(index)), transfers.finish();
    }));
    ended.add();
  });
}

TEST(a_receive_from_any_source_ends_when_all_others_have_destroyed_the_group) {
  const Counter told;
  run_ranks(numbers(8, 0), tiny_settings(), [&](Communicator& world) {
    Caller caller;
    if (world.group().me == 3) {
      CHECK(throws(Failure::other, [&] { receive(world, 1, kAnySource); }));
      told.add();
    } else {
      world.engine().close(world, caller);
    }
    told.await();
  });
}

TEST(a_death_ends_a_collective_although_no_partner_of_the_dead_rank_is_in_it) {
  const Counter told;
  run_ranks(numbers(8, 0), tiny_settings(), [&](Communicator& world) {
    if (world.group().me == 6) _exit(0);
    if (world.group().me == 1) {
      auto values = numbers(1, 0);
      CHECK(
          throws(Failure::peer_died, 6, [&] { sum_in_place(world, contents_of(values), false); }));
      told.add();
    }
    told.await();
  });
}

// Rank 0's first message stays unread until rank 1 enters a collective of another scope.
TEST(a_contribution_from_an_abandoned_call_of_another_scope_is_not_used) {
  const Counter abandoned, ended;
  run_ranks({0, 1}, tiny_settings(), [&](Communicator& world) {
    const int me = world.group().me;
    if (me == 1) abandoned.await();
    auto values = numbers(1, 5);
    const Block data = contents_of(values);
    const CancelScope scope{uint64_t(1 + me), {process_of(me)}, Clock::now()};
    Caller caller(me == 0 ? Duration(300ms) : kForever, std::make_shared<const CancelScope>(scope));
    CHECK(throws(Failure::timeout, [&] { world.run(caller, *sum_of(world, data)); }));
    CHECK(values == numbers(1, 5));
    abandoned.add();
    ended.meet(2);
  });
}

}  // namespace mesh::test
