// A TCP stream that is split, delayed, cut or garbled at any byte.

#include <sys/socket.h>

#include <algorithm>
#include <ranges>

#include "scripted.h"
#include "transport/network/network_connection.h"

namespace mesh::test {
namespace {

// Frames have 48 bytes and eager messages up to 64, so that a short stream has all kinds of frames.
Settings short_frames() {
  Settings settings = scripted_settings(Route::tcp);
  settings.tuning.frame_bytes = 6;
  settings.tuning.eager_bytes = 8;
  return settings;
}

// Rank 0 sends an eager message of one frame, a rendezvous, an eager message of two frames and an
// empty one, all with one tag. Rank 1 sends a rendezvous the other way, in a cancel scope.
struct Conversation {
  static constexpr std::array<size_t, 4> kCounts{1, 20, 14, 0};
  static constexpr size_t kReplyCount = 17;

  Conversation() {
    for (size_t i = 0; i < kCounts.size(); ++i) sends.push_back(&world[0].send(1, message(i)));
    const Envelope in_scope{.scope = make_scope(1, {0, 1})};
    sends.push_back(&world[1].send(0, numbers(kReplyCount, 0), in_scope));
    reply = &world[0].receive(1, kReplyCount, in_scope);
  }

  static std::vector<int32_t> message(size_t i) { return numbers(kCounts[i], 100 * i); }

  void post_receives() {
    for (const size_t count : kCounts) receives.push_back(&world[1].receive(0, count));
  }

  void require_complete() const {
    for (size_t i = 0; i < kCounts.size(); ++i) CHECK(receives[i]->got(message(i)));
    CHECK(reply->got(numbers(kReplyCount, 0)) && std::ranges::all_of(sends, &Operation::succeeded));
  }

  ScriptedWorld world{2, Route::tcp, short_frames()};
  std::vector<Operation*> sends, receives;
  Operation* reply;
};

// Calls `body` for each position in the stream from `sender`, with all before it delivered.
void at_each_byte(int sender, bool receives_first,
                  const std::function<void(Conversation&, Wire&)>& body) {
  for (size_t position = 0;; ++position) {
    const Trace trace(concat("byte ", position, " from rank ", sender));
    Conversation conversation;
    Wire& wire = conversation.world.wire(sender, 1 - sender);
    wire.allow(position);
    receives_first ? conversation.post_receives() : void(conversation.world[1].takes_in = true);
    conversation.world.settle();
    if (wire.delivered() < position) return CHECK(position > 200);
    body(conversation, wire);
  }
}

// Rank 0's socket takes only a part of each frame, and the wire stalls early in the stream.
struct NarrowSocket : ScriptedWorld {
  NarrowSocket() : ScriptedWorld(2, Route::tcp, long_frames()) {
    const int socket = static_cast<SocketConnection&>((*this)[0].connection(1)).write_socket();
    const int bytes = 1;
    CHECK(setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes) == 0);
    wire(0, 1).allow(100);
  }

  static Settings long_frames() {
    Settings settings = scripted_settings(Route::tcp);
    settings.tuning.ring_bytes = 1 << 17;
    settings.tuning.eager_bytes = 1 << 13;
    settings.tuning.frame_bytes = 1 << 11;
    return settings;
  }
};

void inject(Wire& wire, const FrameHeader& header, size_t bytes = 0) {
  const NetworkConnection::WireHeader framed{header, bytes};
  wire.inject(&framed, sizeof framed);
  if (bytes != 0 && bytes < 100) wire.inject(std::array<char, 100>().data(), bytes);
}

}  // namespace

TEST(a_stream_may_be_split_at_any_byte) {
  for (const int sender : {0, 1}) {
    at_each_byte(sender, true, [](Conversation& conversation, Wire& wire) {
      wire.allow(Wire::kAll);
      conversation.world.settle();
      conversation.require_complete();
    });
  }
}

TEST(receives_may_be_posted_at_any_byte) {
  at_each_byte(0, false, [](Conversation& conversation, Wire& wire) {
    conversation.post_receives();
    wire.allow(Wire::kAll);
    conversation.world.settle();
    conversation.require_complete();
  });
}

TEST(a_receive_may_time_out_at_any_byte) {
  at_each_byte(0, true, [](Conversation& conversation, Wire& wire) {
    ScriptedRank& receiver = conversation.world[1];
    // The youngest go first, so that no message is passed on to a receive of another size.
    for (size_t i = conversation.receives.size(); i-- > 0;)
      CHECK(receiver.time_out(*conversation.receives[i]));
    for (Operation*& receive : conversation.receives) {
      if (!receive->succeeded()) receive = &receiver.receive(0, receive->values.size());
    }
    wire.allow(Wire::kAll);
    conversation.world.settle();
    conversation.require_complete();
  });
}

TEST(a_receive_that_has_timed_out_is_not_written_to) {
  at_each_byte(0, true, [](Conversation& conversation, Wire& wire) {
    std::vector<std::vector<int32_t>> contents;
    for (Operation* receive : conversation.receives | std::views::reverse)
      CHECK(conversation.world[1].time_out(*receive));
    for (const Operation* receive : conversation.receives) contents.push_back(receive->values);
    wire.allow(Wire::kAll);
    conversation.world.settle();
    for (size_t i = 0; i < contents.size(); ++i)
      CHECK(conversation.receives[i]->values == contents[i]);
  });
}

TEST(streamed_bytes_go_into_the_receives_buffer_and_not_through_the_ring) {
  ScriptedWorld world(2, Route::tcp);
  Operation& receive = world[1].receive(0, kLarge);
  world[0].send(1, numbers(kLarge, 0));
  world.settle();
  CHECK(receive.got(numbers(kLarge, 0)));
  const Ring& ring = world[1].connection(0).in.shared();
  CHECK(ring.data_read == 0 && ring.slots_read == world[0].connection(1).frames_posted());
}

TEST(a_stream_may_come_one_byte_at_a_time) {
  Conversation conversation;
  conversation.post_receives();
  do {
    conversation.world.wire(0, 1).allow(1);
    conversation.world.wire(1, 0).allow(1);
  } while (conversation.world.step());
  conversation.require_complete();
}

// Each receive gets its own message whole, or fails. It never gets the next one in its place.
TEST(a_stream_may_end_at_any_byte) {
  for (const bool receives_first : {true, false}) {
    size_t received_before = 0;
    at_each_byte(0, receives_first, [&](Conversation& conversation, Wire& wire) {
      wire.cut();
      conversation.world.settle();
      if (!receives_first) conversation.post_receives();
      CHECK(conversation.world[1].runtime.membership.state(0) == PeerState::died);
      size_t received = 0;
      for (size_t i = 0; i < conversation.receives.size(); ++i) {
        const Operation& receive = *conversation.receives[i];
        CHECK(receive.got(Conversation::message(i)) || receive.failed(Failure::peer_died, 0));
        received += receive.succeeded();
      }
      CHECK(received >= std::exchange(received_before, received));
      const Operation& reply = *conversation.sends.back();
      CHECK(reply.succeeded() || reply.failed(Failure::peer_died, 0));
      CHECK(conversation.world[1].runtime.protocol.requests().empty());
      CHECK(conversation.world[1].unexpected() == 0);
    });
    CHECK(received_before == Conversation::kCounts.size());
  }
}

TEST(a_send_ends_only_when_the_socket_has_taken_it) {
  for (const size_t count : {10'000, 50'000}) {  // The first is eager.
    NarrowSocket world;
    Operation& send = world[0].send(1, numbers(count, 0));
    Operation& receive = world[1].receive(0, count);
    world.settle();
    CHECK(send.is_pending());
    world.wire(0, 1).allow(Wire::kAll);
    world.settle();
    CHECK(send.succeeded() && receive.got(numbers(count, 0)));
  }
}

TEST(a_send_may_be_withdrawn_in_the_middle_of_a_frame) {
  NarrowSocket world;
  Operation& send = world[0].send(1, numbers(50'000, 0));
  Operation& receive = world[1].receive(0, 50'000);
  world.settle();
  CHECK(world[0].time_out(send) && send.failed(Failure::timeout));
  send.values = std::vector<int32_t>();  // The buffer is freed, so ASan sees any further read.
  world[0].send(1, numbers(50'000, 1));
  world.wire(0, 1).allow(Wire::kAll);
  world.settle();
  CHECK(receive.got(numbers(50'000, 1)));
}

TEST(a_stream_ends_only_after_the_frames_that_did_not_fit_into_the_ring) {
  constexpr int kMessages = 60;
  ScriptedWorld world(2, Route::tcp);
  world[1].is_paused = true;
  for (int i = 0; i < kMessages; ++i) world[0].send(1, numbers(kMedium, i)), world.settle();
  world.end(0, PeerState::died);
  world[1].is_paused = false;
  world.settle();
  CHECK(world[1].runtime.membership.state(0) == PeerState::died);
  for (int i = 0; i < kMessages; ++i) CHECK(world[1].receive(0, kMedium).got(numbers(kMedium, i)));
}

TEST(a_peer_that_sends_nonsense_is_cut_off) {
  const std::pair<FrameHeader, size_t> frames[] = {
      {{.kind = FrameKind(200)}, 0},
      {{.kind = FrameKind::message}, 1 << 30},
      {{.kind = FrameKind::message, .dtype = DType(250)}, 0},
      {{.kind = FrameKind::message, .count = 2}, 3},
      {{.kind = FrameKind::message, .count = 1 << 20}, 8},
      {{.kind = FrameKind::bounced}, sizeof(BounceBuffers::Piece)},
      {{.kind = FrameKind::ready_to_send}, 5},
      {{.kind = FrameKind::ready_to_send}, sizeof(ReadyToSend)},  // This is a direct copy.
      {{.kind = FrameKind::departure}, 1},
      {{.kind = FrameKind::failure_notice, .tag = 3}, 0},
      {{.kind = FrameKind::scope_left}, 0},
      {{.kind = FrameKind::placed}, 0},
      {{.kind = FrameKind::control}, ControlMessage::kMostBytes + 1},
  };
  for (const auto& [header, bytes] : frames) {
    const Trace trace(concat("kind ", int(header.kind), " and ", bytes, " bytes"));
    ScriptedWorld world(3, Route::tcp);
    Operation& from_culprit = world[0].receive(1, 1, {.tag = 1});
    Operation& from_other = world[0].receive(2, 1);
    inject(world.wire(1, 0), header, bytes);
    world[1].send(0, {1}, {.tag = 1});
    world[2].send(0, {2});
    world.settle();
    CHECK(world[0].runtime.membership.state(1) == PeerState::garbled);
    CHECK(from_culprit.failed(Failure::peer_died, 1) && from_other.got({2}));
  }
}

TEST(data_beyond_the_end_of_a_message_is_not_written) {
  ScriptedWorld world(2, Route::tcp);
  Operation& receive = world[0].receive(1, 4);
  inject(world.wire(1, 0), {.kind = FrameKind::message, .dtype = DType::int32, .count = 4}, 8);
  inject(world.wire(1, 0), {.kind = FrameKind::more}, 12);
  world.settle();
  CHECK(receive.failed(Failure::peer_died, 1) && receive.values[2] == -1);
}

}  // namespace mesh::test
