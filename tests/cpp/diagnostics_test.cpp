// Telling a deadlock from what looks like one, and the messages that monitors exchange.

#include <algorithm>
#include <deque>
#include <random>

#include "diagnostics/deadlock.h"
#include "diagnostics/relay.h"
#include "harness.h"

namespace mesh::test {
namespace {

Sample waiting_for(std::vector<int> ranks, Awaiting::Needs needs = Awaiting::all) {
  Sample sample;
  sample.waits.push_back({1, 10, 1s, needs, false, true, std::move(ranks), "recv"});
  sample.is_idle = sample.is_sure = true;
  return sample;
}

std::vector<Deadlock> after_a_quiet_period(const Samples& samples) {
  Samples later = samples;
  for (auto& [rank, sample] : later) {
    for (Sample::Wait& wait : sample.waits) wait.looks += 50;
  }
  return find_deadlocks(samples, later);
}

std::set<int> ranks_of(const std::vector<Deadlock>& deadlocks, bool sure) {
  std::set<int> ranks;
  for (const Deadlock& deadlock : deadlocks) {
    for (const auto& [rank, serial] : deadlock.latest_serials) {
      if (deadlock.is_sure == sure) ranks.insert(rank);
    }
  }
  return ranks;
}

TEST(a_cycle_with_a_frame_in_flight_is_no_deadlock) {
  Samples samples{{0, waiting_for({1})}, {1, waiting_for({0})}, {2, waiting_for({0})}};
  samples[0].frames[1].sent = 7;
  CHECK(after_a_quiet_period(samples).empty());
  samples[1].frames[0].read = 6;
  CHECK(after_a_quiet_period(samples).empty());
  samples[1].frames[0].read = 7;
  CHECK(ranks_of(after_a_quiet_period(samples), true) == std::set{0, 1, 2});
  CHECK(find_deadlocks(samples, samples).empty());  // Neither has looked for news.
}

TEST(the_deadlocked_ranks_are_those_that_a_simulation_never_frees) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    const Trace trace(concat("round ", round));
    const int size = 2 + random() % 7;
    Samples samples;
    for (int rank = 0; rank < size; ++rank) {
      if (random() % 6 == 0) continue;
      samples[rank] = waiting_for({int(random() % size), int(random() % size)},
                                  random() % 2 ? Awaiting::all : Awaiting::any);
      samples[rank].is_sure = random() % 8 != 0;
    }
    const auto never_freed = [&](bool threads_act) {
      std::set<int> left;
      for (const auto& [rank, sample] : samples) {
        if (sample.is_sure || !threads_act) left.insert(rank);
      }
      for (int step = 0; step < size; ++step) {
        for (const auto& [rank, sample] : samples) {
          const Sample::Wait& wait = sample.waits[0];
          const int free = !left.contains(wait.ranks[0]) + !left.contains(wait.ranks[1]);
          if (free >= (wait.needs == Awaiting::all ? 2 : 1)) left.erase(rank);
        }
      }
      return left;
    };
    const std::vector<Deadlock> found = after_a_quiet_period(samples);
    std::set<int> warned = never_freed(false);
    for (const int rank : never_freed(true)) warned.erase(rank);
    CHECK(ranks_of(found, true) == never_freed(true) && ranks_of(found, false) == warned);
  }
}

TEST(the_report_of_a_huge_deadlock_fits_and_has_the_cycle) {
  constexpr int kRanks = 5000;
  Samples samples;
  for (int rank = 0; rank < kRanks; ++rank) samples[rank] = waiting_for({rank + 1});
  CHECK(after_a_quiet_period(samples).empty());
  samples[kRanks - 1] = waiting_for({kRanks - 2});
  const Deadlock deadlock = after_a_quiet_period(samples).at(0);
  CHECK(deadlock.latest_serials.size() == kRanks && deadlock.text.ends_with(" more"));
  CHECK(deadlock.text.size() < sizeof RankStatus::deadlock_report);
  for (const char* line : {"rank 4998 waits", "rank 4999 waits"})
    CHECK(deadlock.text.find(line) != std::string::npos);
}

// Four relays, whose control messages wait in one queue.
struct Network {
  struct Control {
    int from, to;
    std::string bytes;
  };

  Network() {
    for (int rank = 0; rank < 4; ++rank) {
      relays.emplace_back(
          rank, 4, [this, rank](int to, std::string bytes) { queue.push_back({rank, to, bytes}); },
          [this](const Route& back, Decoder& in) {
            arrived.emplace_back(back, decode_samples(in));
          });
    }
  }

  void deliver(const std::function<void(std::string&)>& change) {
    for (; !queue.empty(); queue.pop_front()) {
      CHECK(queue.front().bytes.size() <= 4096);
      change(queue.front().bytes);
      relays.at(queue.front().to).receive(queue.front().from, queue.front().bytes);
    }
  }

  std::deque<Relay> relays;
  std::deque<Control> queue;
  std::vector<std::pair<Route, Samples>> arrived;
};

std::string encoded(const Samples& samples) {
  Encoder out;
  encode(samples, out);
  return out.bytes;
}

TEST(a_message_of_any_length_follows_its_route) {
  Network network;
  Samples samples{{2, waiting_for({1, 3}, Awaiting::any)}};
  samples[2].frames[1] = {5, 6};
  for (size_t length = 3400; length < 7300; ++length) {
    samples[2].last_call.assign(length, 'x');
    network.relays[2].send({2, 0, 3, 1}, encoded(samples));
    network.deliver([](std::string&) {});
    const auto arrived = std::exchange(network.arrived, {});
    CHECK(arrived.size() == 1 && arrived[0].first == Route{1, 3, 0, 2});
    CHECK(encoded(arrived[0].second) == encoded(samples));
  }
}

TEST(garbled_control_messages_are_dropped) {
  Network network;
  std::mt19937 random(2);
  Samples samples{{0, waiting_for({1})}, {3, waiting_for({0, 2})}};
  for (int round = 0; round < 5000; ++round) {
    samples[3].host.assign(round % 2 * 4000, 'x');
    network.relays[0].send({0, 1, 2}, encoded(samples));
    network.deliver([&](std::string& bytes) {
      if (random() % 2) bytes[random() % std::min<size_t>(bytes.size(), 300)] = random() % 5;
      if (random() % 8 == 0) bytes.resize(random() % bytes.size());
    });
  }
  CHECK(network.arrived.size() < 5000);
  network.arrived.clear();
  network.relays[0].send({0, 1, 2}, encoded(samples));
  network.deliver([](std::string&) {});
  CHECK(network.arrived.size() == 1 && encoded(network.arrived[0].second) == encoded(samples));
}

}  // namespace
}  // namespace mesh::test
