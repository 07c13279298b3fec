// Dialling, accepting and the end of a peer, over shared memory and over TCP on loopback.

#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ranks.h"

namespace mesh::test {
namespace {

Endpoint::Options options_for(uint64_t id, const Key& key) {
  return {.name = "test",
          .id = id,
          .key = key,
          .local_ring_bytes = kPage,
          .remote_ring_bytes = kPage,
          .one_connection_per_peer = true};
}

// An endpoint that listens, and all that it has reported.
struct Party {
  explicit Party(uint64_t id, const std::function<void(Endpoint::Options&)>& adjust = {})
      : id(id),
        endpoint(
            [&] {
              Endpoint::Options options = options_for(id, listeners.address().key);
              if (adjust) adjust(options);
              return options;
            }(),
            shared_heap()) {
    for (Descriptor& listener : listeners.take()) endpoint.listen(std::move(listener));
  }

  std::shared_ptr<Connection> dial(const Party& other, bool local) {
    return endpoint.connect(other.listeners.address(local), other.id);
  }
  void poll() {
    const Endpoint::Events events = endpoint.poll(0s);
    ended.insert(ended.end(), events.ended.begin(), events.ended.end());
    notices.insert(notices.end(), events.notices.begin(), events.notices.end());
  }

  const uint64_t id;
  Listeners listeners;
  Endpoint endpoint;
  std::vector<std::shared_ptr<Connection>> ended;
  std::vector<Notice> notices;
};

void poll_until(const std::vector<Party*>& parties, const std::function<bool()>& condition) {
  eventually([&] {
    for (Party* party : parties) party->poll();
    return condition();
  });
}

void post(Connection& connection, uint64_t number) {
  connection.post({.kind = FrameKind::data, .count = number});
}

// Returns the number in the next frame that the first party's poller finds.
uint64_t take(const std::vector<Party*>& parties) {
  std::optional<uint64_t> number;
  poll_until(parties, [&] {
    parties[0]->endpoint.poller().visit([&](Connection& connection) {
      if (number) return;
      number = connection.in.front().header.count;
      connection.in.pop(connection.in.front());
      connection.announce_room();
    });
    return number.has_value();
  });
  return *number;
}

void refuse_callers(const Descriptor& listener) { CHECK(shutdown(listener.get(), SHUT_RDWR) == 0); }

void on_both_transports(const std::function<void(bool local)>& body) {
  for (const bool local : {true, false}) {
    const Trace trace(local ? "shared memory" : "TCP");
    body(local);
  }
}

}  // namespace

TEST(frames_can_be_posted_before_the_peer_has_answered) {
  on_both_transports([](bool local) {
    Party caller(1), callee(2);
    const auto connection = caller.dial(callee, local);
    constexpr uint64_t kFrames = 3 * Ring::kSlots;
    for (uint64_t number = 0; number < kFrames; ++number) post(*connection, number);
    CHECK(!connection->is_established() && connection->is_remote() != local);
    for (uint64_t number = 0; number < kFrames; ++number) {
      connection->flush();
      CHECK(take({&callee, &caller}) == number);
    }
    post(*callee.endpoint.find(1), 7);
    CHECK(take({&caller, &callee}) == 7 && connection->is_ready());
    CHECK(caller.dial(callee, local) == connection);
  });
}

TEST(two_sides_that_dial_at_once_get_one_connection) {
  on_both_transports([](bool local) {
    auto first = std::make_unique<Party>(1);
    Party second(2);
    auto there = first->dial(second, local);
    const auto back = second.dial(*first, local);
    for (uint64_t number = 0; number < 4; ++number) {
      post(*there, number), post(*back, 10 + number);
      CHECK(take({&second, first.get()}) == number && take({first.get(), &second}) == 10 + number);
    }
    CHECK(there->is_ready() && back->is_ready());
    CHECK(second.endpoint.connections() == std::vector{back} && second.ended.empty());
    there.reset(), first.reset();
    poll_until({&second}, [&] { return !second.ended.empty(); });
    CHECK(second.ended == std::vector{back} && back->state() == PeerState::died);
  });
}

TEST(the_frames_of_a_dialler_that_exits_before_it_is_accepted_arrive) {
  on_both_transports([](bool local) {
    for (const PeerState state : {PeerState::shut_down, PeerState::crashed, PeerState::died}) {
      Party callee(2);
      CHECK(succeeded(start_process([&] {
        Party caller(1);
        const auto connection = caller.dial(callee, local);
        post(*connection, 5);
        poll_until({&caller}, [&] { return connection->is_flushed(); });
        if (state != PeerState::died) connection->close(state);
        _exit(0);
      })));
      poll_until({&callee}, [&] { return !callee.ended.empty(); });
      CHECK(callee.ended[0]->peer_id() == 1 && callee.ended[0]->state() == state);
      CHECK(take({&callee}) == 5 && callee.ended.size() == 1);
    }
  });
}

TEST(an_orderly_end_is_reported_once_and_not_as_a_death) {
  on_both_transports([](bool local) {
    Party callee(2);
    {
      Party caller(1);
      const auto connection = caller.dial(callee, local);
      poll_until({&caller, &callee}, [&] { return connection->is_ready(); });
      connection->close(PeerState::shut_down);
      poll_until({&callee}, [&] { return !callee.ended.empty(); });
    }
    callee.poll();
    CHECK(callee.ended.size() == 1 && callee.ended[0]->state() == PeerState::shut_down);
  });
}

TEST(a_caller_of_another_generation_is_not_answered) {
  on_both_transports([](bool local) {
    Party caller(1, [](auto& options) { options.generation = 9; }), callee(2);
    const auto connection = caller.dial(callee, local);
    post(*connection, 1);
    poll_until({&caller, &callee}, [&] { return connection->state() != PeerState::alive; });
    CHECK(connection->state() == PeerState::vanished && callee.endpoint.connections().empty());
  });
}

TEST(each_side_of_a_tcp_connection_must_know_its_half_of_the_key) {
  for (const auto half : {&Key::call, &Key::answer}) {
    Party caller(1), callee(2);
    Address address = callee.listeners.address(false);
    (address.key.*half).back() ^= 1;
    const auto connection = caller.endpoint.connect(address, 2);
    poll_until({&caller, &callee},
               [&] { return connection->state() != PeerState::alive || connection->is_ready(); });
    CHECK(!connection->is_established());
    CHECK(callee.endpoint.connections().empty() == (half == &Key::call));
  }
}

TEST(a_connection_to_a_listener_that_is_gone_vanishes) {
  on_both_transports([](bool local) {
    for (const bool is_gone_before : {true, false}) {
      Party caller(1);
      Listeners listeners;
      const auto sockets = listeners.take();
      if (is_gone_before) refuse_callers(sockets[!local]);
      const auto connection = caller.endpoint.connect(listeners.address(local), 2);
      post(*connection, 1);
      if (!is_gone_before) Descriptor(accept(sockets[!local].get(), nullptr, nullptr));
      poll_until({&caller}, [&] { return !caller.ended.empty(); });
      CHECK(caller.ended == std::vector{connection} && connection->state() == PeerState::vanished);
    }
  });
}

TEST(a_notice_says_how_a_peer_that_does_not_answer_has_ended) {
  Party caller(1, [](auto& options) { options.patience = 1h; });
  Listeners listeners;
  const auto sockets = listeners.take();
  refuse_callers(sockets[0]);
  const auto connection = caller.endpoint.connect(listeners.address(), 2);
  caller.poll();
  CHECK(connection->state() == PeerState::alive);
  CHECK(caller.endpoint.end_unless_established({2, PeerState::crashed}));
  CHECK(connection->state() == PeerState::crashed);
}

TEST(a_notice_does_not_end_a_connection_whose_frames_are_still_to_be_read) {
  on_both_transports([](bool local) {
    Party caller(1), callee(2);
    const auto connection = caller.dial(callee, local);
    post(*connection, 5);
    poll_until({&caller}, [&] { return connection->is_flushed(); });
    CHECK(!callee.endpoint.end_unless_established({1, PeerState::died}));
    CHECK(take({&callee}) == 5);
  });
}

TEST(a_peer_that_a_notice_has_declared_gone_is_turned_away) {
  on_both_transports([](bool local) {
    Party caller(1), callee(2);
    CHECK(callee.endpoint.end_unless_established({1, PeerState::unreachable}));
    const auto connection = caller.dial(callee, local);
    poll_until({&caller, &callee}, [&] { return !caller.ended.empty(); });
    CHECK(connection->state() == PeerState::excluded && callee.endpoint.connections().empty());
  });
}

TEST(notices_reach_the_peers_endpoint_and_not_its_ring) {
  on_both_transports([](bool local) {
    Party caller(1), callee(2);
    const auto connection = caller.dial(callee, local);
    caller.endpoint.send_notice(*connection, {8, PeerState::crashed});
    poll_until({&caller, &callee}, [&] { return !callee.notices.empty(); });
    CHECK(callee.notices[0].peer == 8 && callee.notices[0].state == PeerState::crashed);
    CHECK(!callee.endpoint.find(1)->in.has_frame());
  });
}

TEST(a_caller_that_stays_silent_does_not_hold_up_the_next) {
  on_both_transports([](bool local) {
    Party caller(1), callee(2);
    const Descriptor silent = dial(callee.listeners.address(local));
    post(*caller.dial(callee, local), 5);
    CHECK(take({&callee, &caller}) == 5);
  });
}

TEST(disconnecting_ends_the_peers_side_and_frees_the_descriptors) {
  on_both_transports([](bool local) {
    const auto any_number = [](auto& options) { options.one_connection_per_peer = false; };
    Party caller(1, any_number), callee(2, any_number);
    const size_t before = count_open_descriptors();
    auto connection = caller.dial(callee, local);
    poll_until({&caller, &callee}, [&] { return connection->is_ready(); });
    caller.endpoint.disconnect(*connection);
    connection.reset();
    poll_until({&callee}, [&] { return !callee.ended.empty(); });
    callee.endpoint.disconnect(*callee.ended[0]);
    callee.ended.clear();
    CHECK(count_open_descriptors() == before && caller.ended.empty());
  });
}

TEST(running_out_of_descriptors_is_an_error_for_a_dialler_and_a_refusal_for_a_caller) {
  on_both_transports([](bool local) {
    Party caller(1), callee(2);
    const auto connection = caller.dial(callee, local);
    post(*connection, 1);
    poll_until({&caller}, [&] { return connection->is_flushed(); });
    rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    const rlimit low{100, usual.rlim_max};
    CHECK(setrlimit(RLIMIT_NOFILE, &low) == 0);
    std::vector<Descriptor> hoard;
    while (hoard.emplace_back(dup(STDERR_FILENO))) {
    }
    const bool has_thrown = error_of([&] { callee.dial(caller, local); }).has_value();
    callee.poll();
    hoard.clear();
    setrlimit(RLIMIT_NOFILE, &usual);
    poll_until({&caller}, [&] { return !caller.ended.empty(); });
    CHECK(has_thrown && connection->state() == PeerState::refused);
    CHECK(callee.notices.size() == 1 && callee.notices[0].state == PeerState::refused);
  });
}

}  // namespace mesh::test
