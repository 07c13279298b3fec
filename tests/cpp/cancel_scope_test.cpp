// Cancel scopes in whole engines, with real processes and threads, on one host and on several.

#include <unistd.h>

#include <random>

#include "scripted.h"

namespace mesh::test {
namespace {

// Three ranks on one host, on two, and on three.
void on_each_layout(const std::function<void(Communicator&, int, const Counter&)>& body) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 1}, {0, 1, 2}}) {
    const Trace trace(concat(hosts.back() + 1, " hosts"));
    const Counter counter;
    run_ranks(hosts, tiny_settings(),
              [&](Communicator& world) { body(world, world.group().me, counter); });
  }
}

class InScope {
 public:
  InScope(uint64_t id, const std::vector<int>& ranks = {0, 1, 2}) : scope(make_scope(id, ranks)) {
    set_scope_of_thread(scope);
  }
  ~InScope() { set_scope_of_thread(nullptr); }

  const ScopePtr scope;
};

void cancel(Communicator& world) { world.engine().cancel(current_scope(), "has failed"); }

// Each member gives `value`, so a collective that is paired with another one has a wrong sum.
void require_sum(Communicator& group, int value, size_t count = 1) {
  std::vector<int32_t> values(count, value);
  sum_in_place(group, contents_of(values), false);
  CHECK(values == std::vector<int32_t>(count, value * group.group().size()));
}

bool sum_is_cancelled(Communicator& group, size_t count = 1, bool asynchronous = false) {
  std::vector<int32_t> values(count, -1000);
  return throws(Failure::cancelled,
                [&] { sum_in_place(group, contents_of(values), asynchronous); });
}

// Counts once, when its call has been waiting for a tick.
class WaitingCaller final : public Caller {
 public:
  explicit WaitingCaller(const Counter& counter) : counter_(counter) {}

  void check_interrupt() override {
    if (!std::exchange(has_counted_, true)) counter_.add();
  }

 private:
  const Counter& counter_;
  bool has_counted_ = false;
};

// Runs an all-reduce, counts while it waits, and returns the sum.
int sum_and_count(Communicator& group, int value, const Counter& waiting) {
  const Block data = bytes_of(value);
  WaitingCaller caller(waiting);
  group.run(caller, *sum_of(group, data));
  return value;
}

}  // namespace

TEST(a_cancelled_collective_renews_the_group) {
  on_each_layout([](Communicator& world, int me, const Counter& waiting) {
    for (int round = 0; round < 3; ++round) {
      {
        const InScope scope(1 + 2 * round);
        // In the first round the group has no workspace yet.
        if (me == round) {
          waiting.await(2 * (round + 1));
        } else {
          CHECK(throws(Failure::cancelled, [&] { sum_and_count(world, -1000, waiting); }));
        }
        cancel(world);
        CHECK(sum_is_cancelled(world));
      }
      const InScope later(2 + 2 * round);
      require_sum(world, round);
      require_sum(world, round, 2000);
      CHECK(world.group().generation == round + 1u);
    }
  });
}

TEST(a_scope_that_abandons_no_collective_leaves_the_group_as_it_is) {
  on_each_layout([](Communicator& world, int me, const Counter&) {
    {
      const InScope scope(1);
      require_sum(world, 1);
      if (me != 0) CHECK(throws(Failure::cancelled, [&] { receive(world, 1, me - 1); }));
      cancel(world);
    }
    require_sum(world, 2);
    CHECK(world.group().generation == 0);
  });
}

TEST(cancelling_ends_the_waits_of_other_threads_and_asynchronous_calls) {
  on_each_layout([](Communicator& world, int me, const Counter& cancelled) {
    {
      const InScope scope(1);
      if (me == 0) {
        std::vector<int32_t> values(10), posted(10);
        const Block data = contents_of(values);
        Caller caller;
        const auto request = std::make_shared<Request>(Request::Direction::receive, world.group(),
                                                       1, 0, DType::int32, contents_of(posted));
        world.start(caller, request);
        const std::shared_ptr<Work> works[] = {request, world.start(caller, sum_of(world, data)),
                                               world.start(caller, sum_of(world, data))};
        in_threads(3, [&](int thread) {
          set_scope_of_thread(scope.scope);
          if (thread == 0) CHECK(throws(Failure::cancelled, [&] { receive(world, 1, 2); }));
          if (thread == 1) CHECK(sum_is_cancelled(world));
          if (thread == 2) cancel(world);
        });
        for (const auto& work : works)
          CHECK(throws(Failure::cancelled, [&] { work->wait(caller); }));
      }
      cancelled.meet(3);
      cancel(world);
    }
    require_sum(world, 2);
  });
}

TEST(a_member_outside_the_scope_fails_once_and_goes_on) {
  on_each_layout([](Communicator& world, int me, const Counter& waiting) {
    require_sum(world, 1);
    if (me == 2) {
      CHECK(throws(Failure::cancelled, [&] { sum_and_count(world, -1000, waiting); }));
    } else {
      const InScope scope(1, {0, 1});
      me == 0 ? waiting.await(2)
              : CHECK(throws(Failure::cancelled, [&] { sum_and_count(world, -1000, waiting); }));
      cancel(world);
    }
    require_sum(world, 2);
    require_sum(world, 3, 2000);
  });
}

// Rank 2 has finished its part of the first scope, which has no collective, and is ahead.
TEST(a_later_collective_that_began_before_the_news_starts_again) {
  for (const bool has_workspace : {false, true}) {
    on_each_layout([&](Communicator& world, int me, const Counter& waiting) {
      if (has_workspace) require_sum(world, 1);
      if (me != 2) {
        waiting.await();
        const InScope scope(1, {0, 1});
        if (me == 1) CHECK(sum_is_cancelled(world));
        cancel(world);
      }
      const InScope later(2);
      CHECK(sum_and_count(world, 5, waiting) == 15 && world.group().generation == 1);
    });
  }
}

TEST(an_earlier_scopes_collective_finishes_when_one_queued_behind_it_is_cancelled) {
  on_each_layout([](Communicator& world, int me, const Counter& cancelled) {
    int32_t earlier = 1, later = -1000;
    const Block earlier_data = bytes_of(earlier), later_data = bytes_of(later);
    if (me != 0) cancelled.await();
    Caller caller(kForever, make_scope(1, {0, 1, 2}));
    const auto work = world.start(caller, sum_of(world, earlier_data));
    {
      const InScope scope(2);
      Caller failing;
      const auto dropped = world.start(failing, sum_of(world, later_data));
      if (me == 0) cancel(world), cancelled.add();
      CHECK(throws(Failure::cancelled, [&] { dropped->wait(failing); }));
      cancel(world);
    }
    work->wait(caller);
    CHECK(earlier == 3);
    require_sum(world, 2);
  });
}

TEST(a_cancellation_restores_a_group_that_has_timed_out) {
  on_each_layout([](Communicator& world, int me, const Counter& timed_out) {
    {
      const InScope scope(1);
      int32_t value = -1000;
      if (me == 0)
        CHECK(throws(Failure::timeout, [&] { sum_in_place(world, bytes_of(value), false, 1ms); }));
      timed_out.meet(3);
      cancel(world);
    }
    const InScope later(2);
    require_sum(world, 2);
  });
}

TEST(a_death_ends_the_winding_down) {
  on_each_layout([](Communicator& world, int me, const Counter& cancelled) {
    if (me == 2) cancelled.await(2), _exit(0);
    const auto survivors = world.engine().open(1, {0, 1}, kForever);
    {
      const InScope scope(1);
      if (me == 1) CHECK(sum_is_cancelled(*survivors));
      cancel(world);
      cancelled.add();
    }
    Caller caller;
    CHECK(world.engine().count_name(caller, 42, true) == 0);
    require_sum(*survivors, 2);
  });
}

// A rank fails after a random number of steps, and nothing orders the ranks but the engine.
TEST(scopes_that_fail_at_random_points_never_affect_the_next) {
  constexpr int kScopes = 40, kSteps = 4;
  on_each_layout([](Communicator& world, int me, const Counter&) {
    std::mt19937 random(1);
    for (int id = 1; id <= kScopes; ++id) {
      const Trace trace(concat("scope ", id));
      const int culprit = random() % 4, last_step = random() % kSteps;
      const size_t count = std::array{1, 100, 2000}[random() % 3];
      const InScope scope(id);
      const auto error = error_of([&] {
        for (int step = 0; step < kSteps; ++step) {
          if (me == culprit && step == last_step) fail(Failure::cancelled, "the culprit");
          const int value = 10 * id + step;
          if (step % 2) {
            require_sum(world, value, count);
            continue;
          }
          if (me != 0) CHECK(receive(world, count, me - 1) == numbers(count, value));
          send(world, numbers(count, value), (me + 1) % 3);
          if (me == 0) CHECK(receive(world, count, 2) == numbers(count, value));
        }
      });
      if (error && culprit == 3) throw *error;
      CHECK(error.has_value() == (culprit != 3));
      if (error) cancel(world);
    }
    require_sum(world, 1);
  });
}

}  // namespace mesh::test
