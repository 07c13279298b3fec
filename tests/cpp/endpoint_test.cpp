// Dialling, accepting and the end of a peer, over shared memory and over TCP on loopback.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "parties.h"
#include "transport/network/network_connection.h"

namespace mesh::test {
namespace {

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

TEST(a_call_that_came_before_the_endpoint_existed_is_tuned_too) {
  Party caller(1);
  Listeners listeners;
  post(*caller.endpoint.connect(listeners.address(false), 2), 7);
  Endpoint callee(options_for(2, listeners.address().key), shared_heap());
  for (Descriptor& listener : listeners.take()) callee.listen(std::move(listener));
  eventually([&] { return caller.poll(), callee.poll(0s), callee.find(1) != nullptr; });
  const int socket = static_cast<SocketConnection&>(*callee.find(1)).write_socket();
  for (const auto& [level, option] :
       {std::pair<int, int>{IPPROTO_TCP, TCP_NODELAY}, {SOL_SOCKET, SO_KEEPALIVE}}) {
    int value = 0;
    socklen_t size = sizeof value;
    CHECK(getsockopt(socket, level, option, &value, &size) == 0 && value != 0);
  }
}

// The bits of `turns` say whose turn it is, so the two handshakes meet at every stage.
TEST(two_hosts_that_dial_at_once_keep_one_socket) {
  for (unsigned turns = 0; turns < 256; ++turns) {
    Party first(1), second(2);
    const auto descriptors = count_open_descriptors();
    const auto there = first.dial(second, false), back = second.dial(first, false);
    post(*there, 1), post(*back, 2);
    for (int turn = 0; turn < 8; ++turn) (turns >> turn & 1 ? first : second).poll();
    CHECK(take({&second, &first}) == 1 && take({&first, &second}) == 2);
    poll_until({&first, &second}, [&] { return count_open_descriptors() == descriptors + 2; });
    post(*there, 3), post(*back, 4);
    CHECK(take({&second, &first}) == 3 && take({&first, &second}) == 4);
    CHECK(first.ended.empty() && second.ended.empty());
  }
}

// The socket is then neither readable nor writable, so it has no event of its own to raise.
TEST(frames_that_were_read_ahead_arrive_while_the_other_direction_is_blocked) {
  Party sender(1), receiver(2);
  const auto there = sender.dial(receiver, false);
  poll_until({&sender, &receiver}, [&] { return there->is_established(); });
  const auto back = receiver.endpoint.find(1);
  const int bytes = 1;
  CHECK(setsockopt(static_cast<SocketConnection&>(*back).write_socket(), SOL_SOCKET, SO_SNDBUF,
                   &bytes, sizeof bytes) == 0);
  const std::array<char, 900> payload{};
  constexpr uint64_t kFrames = 8;
  for (uint64_t number = 0; number < kFrames; ++number)
    there->post({.kind = FrameKind::data, .count = number}, payload.data(), payload.size());
  eventually([&] { return there->is_flushed(); });
  for (int stalls = 0; stalls < 20; ++stalls, std::this_thread::sleep_for(5ms)) {
    receiver.poll();
    for (; back->out.has_room(1, payload.size()); stalls = 0)
      back->post({.kind = FrameKind::data}, payload.data(), payload.size());
  }
  for (uint64_t number = 0; number < kFrames; ++number) {
    CHECK(back->in.has_frame() && back->in.front().header.count == number);
    back->in.pop(back->in.front());
    back->announce_room();
    receiver.poll();
  }
}

TEST(a_caller_that_was_accepted_outside_a_poll_is_reported_without_a_sleep) {
  Party caller(1), callee(2);
  const auto connection = caller.dial(callee, true);
  CHECK(callee.endpoint.end_unless_established({3, PeerState::died}) && callee.endpoint.find(1));
  CHECK(callee.endpoint.poll(kForever).has_accepted);
}

// On one host it need not even have been accepted.
TEST(the_frames_of_a_dialler_that_has_exited_arrive) {
  on_both_transports([](bool local) {
    for (const PeerState state : {PeerState::shut_down, PeerState::crashed, PeerState::died}) {
      Party callee(2);
      const pid_t child = start_process([&] {
        Party caller(1);
        const auto connection = caller.dial(callee, local);
        post(*connection, 5);
        poll_until({&caller}, [&] { return connection->is_flushed(); });
        if (state != PeerState::died) connection->close(state);
        _exit(0);
      });
      if (!local) poll_until({&callee}, [&] { return callee.endpoint.find(1) != nullptr; });
      CHECK(succeeded(child));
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
    eventually([&] {
      // The callee is polled only while a TCP caller waits for its challenge.
      caller.poll();
      if (connection->is_flushed()) return true;
      return callee.poll(), false;
    });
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

TEST(control_messages_reach_the_peers_endpoint_whole_and_in_order) {
  Party caller(1), callee(2);
  const auto connection = caller.dial(callee, false);
  std::vector<std::string> sent;
  for (size_t i = 0; i <= 64; ++i) sent.emplace_back(i * ControlMessage::kMostBytes / 64, char(i));
  for (const auto& bytes : sent) static_cast<NetworkConnection&>(*connection).send_control(bytes);
  poll_until({&caller, &callee}, [&] { return callee.controls.size() == sent.size(); });
  CHECK(std::ranges::equal(callee.controls, sent, {}, &ControlMessage::bytes));
  CHECK(callee.controls[0].peer == 1 && !callee.endpoint.find(1)->in.has_frame());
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
    rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    const rlimit low{100, usual.rlim_max};
    CHECK(setrlimit(RLIMIT_NOFILE, &low) == 0);
    std::vector<Descriptor> hoard;
    while (hoard.emplace_back(dup(STDERR_FILENO))) {
    }
    const bool has_thrown = error_of([&] { callee.dial(caller, local); }).has_value();
    poll_until({&caller, &callee}, [&] { return !callee.notices.empty(); });
    hoard.clear();
    setrlimit(RLIMIT_NOFILE, &usual);
    poll_until({&caller}, [&] { return !caller.ended.empty(); });
    CHECK(has_thrown && connection->state() == PeerState::refused);
    CHECK(callee.notices.size() == 1 && callee.notices[0].state == PeerState::refused);
  });
}

}  // namespace mesh::test
