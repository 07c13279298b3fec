// Which receive gets which message.

#include <algorithm>
#include <random>

#include "scripted.h"

namespace mesh::test {

TEST(messages_of_one_sender_match_in_order_whatever_their_protocol) {
  for (const bool receives_first : {false, true}) {
    on_every_route(2, [&](ScriptedWorld& world) {
      const std::vector counts{kLarge, kSmall, kMedium, size_t{0}, kLarge, kMedium, kSmall};
      std::vector<Operation*> receives;
      const auto post_receives = [&] {
        for (const size_t count : counts) receives.push_back(&world[1].receive(0, count));
      };
      if (receives_first) post_receives();
      for (size_t i = 0; i < counts.size(); ++i) world[0].send(1, numbers(counts[i], i));
      world.settle();
      if (!receives_first) post_receives();
      world.settle();
      for (size_t i = 0; i < counts.size(); ++i) CHECK(receives[i]->got(numbers(counts[i], i)));
    });
  }
}

TEST(a_receive_passes_over_other_tags_groups_and_sources) {
  on_every_route(3, [](ScriptedWorld& world) {
    Operation& early = world[0].receive(1, 1, {.tag = 5, .context = 8});
    world[1].send(0, {1}, {.tag = 6, .context = 8});
    world[1].send(0, {2}, {.tag = 5, .context = 9});
    world[2].send(0, {3}, {.tag = 5, .context = 8});
    world.settle();
    Operation& late = world[0].receive(1, 1, {.tag = 5, .context = 8});
    CHECK(early.is_pending() && late.is_pending());
    world[1].send(0, {4}, {.tag = 5, .context = 8});
    world.settle();
    CHECK(early.got({4}) && late.is_pending());
    CHECK(world[0].receive(2, 1, {.tag = 5, .context = 8}).got({3}));
    CHECK(world[0].receive(1, 1, {.tag = 5, .context = 9}).got({2}));
    CHECK(world[0].receive(1, 1, {.tag = 6, .context = 8}).got({1}));
  });
}

TEST(a_receive_from_any_source_gets_the_oldest_message) {
  on_every_route(4, [](ScriptedWorld& world) {
    const std::vector sources{2, 3, 0, 1, 2};
    for (const int source : sources) world[source].send(0, {source}), world.settle();
    for (const int source : sources) {
      const Operation& receive = world[0].receive(kAnySource, 1);
      CHECK(receive.got({source}) && receive.request.source == source);
    }
  });
}

TEST(the_older_of_a_wildcard_and_an_exact_receive_wins) {
  on_every_route(2, [](ScriptedWorld& world) {
    std::vector<Operation*> receives;
    for (const int source : {kAnySource, 1, 1, kAnySource, 1})
      receives.push_back(&world[0].receive(source, 1));
    for (int i = 0; i < 5; ++i) world[1].send(0, {i});
    world.settle();
    for (int i = 0; i < 5; ++i) CHECK(receives[i]->got({i}));
  });
}

TEST(steps_of_another_generation_do_not_match) {
  on_every_route(2, [](ScriptedWorld& world) {
    const Envelope step{.tag = kBlockTag};
    world[0].control().group().generation = 1;
    Operation& early = world[0].receive(1, 1, step);
    world[1].send(0, {0}, step);
    world.settle();
    CHECK(early.is_pending() && world[0].receive(1, 1, step).is_pending());
    world[1].control().group().generation = 1;
    world[1].send(0, {1}, step);
    world.settle();
    CHECK(early.got({1}));
  });
}

TEST(posted_receives_keep_their_order_while_the_table_grows_and_shrinks) {
  constexpr int kReceives = 10'000, kTags = 1000;
  const Group group{3, {0, 1}, 0};
  PostedReceives posted;
  std::deque<Request> requests;
  for (int round = 0; round < 2; ++round) {
    requests.clear();
    for (int i = 0; i < kReceives; ++i) {
      requests.emplace_back(Request::Direction::receive, group, i % 7 ? 1 : kAnySource, i % kTags,
                            DType::uint8, Block{});
      requests.back().order = i;
      posted.add(requests.back());
    }
    for (Request& request : requests) {
      CHECK(posted.find(1, request.header(FrameKind::message)) == &request);
      posted.remove(request);
    }
    CHECK(posted.size() == 0 && posted.all().empty());
  }
}

// The model is the two lists of the MPI standard, searched from the front.
TEST(matching_agrees_with_a_linear_search) {
  struct Entry {
    int source, tag;
    uint64_t context;
    int value;
    Operation* receive;
  };
  const auto matches = [](const Entry& receive, const Entry& message) {
    return receive.tag == message.tag && receive.context == message.context &&
           (receive.source == kAnySource || receive.source == message.source);
  };
  std::mt19937 random(1);
  ScriptedWorld world(4, Route::shm);
  std::vector<Entry> posted, unexpected;
  for (int step = 0; step < 3000; ++step) {
    const Trace trace(concat("step ", step));
    Entry entry{int(random() % 4), int(random() % 6), random() % 3, step, nullptr};
    const Envelope envelope{.tag = entry.tag, .context = entry.context};
    // Receives and sends prevail in turn, so that each queue grows long.
    if (random() % 20 == 0 && !posted.empty()) {
      const auto late = posted.begin() + random() % posted.size();
      CHECK(late->receive->is_pending() && world[0].time_out(*late->receive));
      posted.erase(late);
    } else if (random() % 10 < (step / 500 % 2 ? 2u : 8u)) {
      if (random() % 4 == 0) entry.source = kAnySource;
      entry.receive = &world[0].receive(entry.source, 1, envelope);
      const auto found =
          std::ranges::find_if(unexpected, [&](const Entry& m) { return matches(entry, m); });
      if (found == unexpected.end()) {
        posted.push_back(entry);
      } else {
        CHECK(entry.receive->got({found->value}));
        unexpected.erase(found);
      }
    } else {
      world[entry.source].send(0, {entry.value}, envelope);
      world.settle();
      const auto found =
          std::ranges::find_if(posted, [&](const Entry& r) { return matches(r, entry); });
      if (found == posted.end()) {
        unexpected.push_back(entry);
      } else {
        CHECK(found->receive->got({entry.value}));
        posted.erase(found);
      }
    }
    CHECK(world[0].runtime.protocol.inbox.posted().size() == posted.size());
  }
  CHECK(world[0].unexpected() == unexpected.size());
}

}  // namespace mesh::test
