// Messages with attachments, on a connection that a gateway has passed on.

#include "transport/network/attachments.h"

#include <random>

#include "parties.h"
#include "transport/gateway.h"

namespace mesh::test {
namespace {

void without_ids(Endpoint::Options& options) {
  options.one_connection_per_peer = false;
  options.remote_ring_bytes = 64 << 10;
}

struct Scene {
  Scene() : gateway(std::move(port.take().back()), port.address().key) {}

  std::shared_ptr<NetworkConnection> dial(std::string name, bool has_key = true) {
    Address address = port.address(false);
    address.forward_to = std::move(name);
    address.key[0] ^= !has_key;
    return std::static_pointer_cast<NetworkConnection>(
        caller.endpoint.connect(address, UINT64_MAX));
  }
  std::shared_ptr<NetworkConnection> dial_callee() {
    return dial(callee.listeners.address().socket_name);
  }
  Connection& accept() {
    Connection* found = nullptr;
    poll_until({&caller, &callee}, [&] {
      callee.endpoint.poller().visit([&](Connection& connection) { found = &connection; });
      return found != nullptr;
    });
    return *found;
  }

  Listeners port;
  Gateway gateway;
  Party caller{1, without_ids}, callee{2, without_ids};
};

Block bytes_of(std::vector<int32_t>& values) { return std::as_writable_bytes(std::span(values)); }

}  // namespace

TEST(a_gateway_passes_a_caller_on_only_with_the_key_and_to_a_listener_that_exists) {
  Scene scene;
  for (const auto& connection : {scene.dial("nobody"), scene.dial(""),
                                 scene.dial(scene.callee.listeners.address().socket_name, false)}) {
    post(*connection, 1);
    poll_until({&scene.caller, &scene.callee},
               [&] { return connection->state() != PeerState::alive; });
  }
  const auto connection = scene.dial_callee();
  post(*connection, 7);
  Connection& accepted = scene.accept();
  CHECK(accepted.is_remote() && accepted.peer_id() == 1 && take({&scene.callee}) == 7);
  scene.gateway.close();
  post(accepted, 8);
  CHECK(take({&scene.caller}) == 8);
}

TEST(attachments_arrive_whole_and_before_their_message_however_late_the_reader_is) {
  Scene scene;
  const auto queue = std::make_shared<SendQueue>(scene.dial_callee());
  std::mt19937 random(1);
  const size_t counts[] = {0, 1, 9, 4096, 4097, 100'000, 2'000'000};
  std::vector<std::vector<std::vector<int32_t>>> sent(30);
  for (uint64_t number = 0; number < sent.size(); ++number) {
    std::vector<Block> blocks;
    sent[number].resize(random() % 4);
    for (auto& values : sent[number])
      blocks.push_back(bytes_of(values = numbers(counts[random() % 7], random() % 1000)));
    queue->post({.kind = FrameKind::message, .count = number}, {}, blocks);
  }

  Connection& accepted = scene.accept();
  std::vector<std::vector<int32_t>> received;
  AttachmentReader reader(accepted);
  const auto allocate = [&](size_t bytes) {
    return bytes_of(received.emplace_back(bytes / sizeof(int32_t))).data();
  };
  for (uint64_t number = 0; number < sent.size(); ++number) {
    // Extra polls leave frames in the ring before the reader has named their buffer.
    poll_until({&scene.caller, &scene.callee},
               [&] { return queue->resume(), random() % 3 == 0 && reader.advance(allocate); });
    CHECK(accepted.in.front().header.count == number);
    CHECK(std::exchange(received, {}) == sent[number]);
    accepted.in.pop(accepted.in.front());
    accepted.announce_room();
  }
  eventually([&] { return queue->is_empty(); });
  CHECK(queue->messages_sent() == sent.size() && queue->payload_bytes() == 0);
}

// The sanitizers find a thread that goes on using the buffers.
TEST(the_buffers_of_an_unfinished_attachment_can_be_freed_on_both_sides) {
  Scene scene;
  const auto queue = std::make_shared<SendQueue>(scene.dial_callee());
  auto source = std::make_unique<std::vector<int32_t>>(16 << 20);
  const Block blocks[] = {bytes_of(*source)};
  queue->post({.kind = FrameKind::message}, {}, blocks);
  Connection& accepted = scene.accept();
  {
    std::vector<int32_t> target(source->size());
    AttachmentReader reader(accepted);
    queue->resume();
    CHECK(!reader.advance([&](size_t) { return bytes_of(target).data(); }) && reader.is_reading());
    scene.callee.poll();
  }
  queue->abandon();
  source.reset();
  eventually([&] { return scene.callee.poll(), queue.use_count() == 1; });
  CHECK(queue->messages_sent() == 0);
}

}  // namespace mesh::test
