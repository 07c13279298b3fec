#include "python/rpc_endpoint.h"

#include <sched.h>

#include "torch/python_caller.h"
#include "transport/shm/shm_connection.h"

namespace mesh {
namespace {

// docs/actors.md gives this as the room for small arguments in a mailbox.
constexpr size_t kRpcRingBytes = 128 << 10;

// This lies in FrameHeader::context. `count` has the call's number, and `tag` the sender's core.
struct RpcFields {
  RpcMessage::Role role;
  uint8_t kind, form, unused;
  uint32_t envelope_bytes;
};

}  // namespace

RpcMessage RpcConnection::front() const {
  const Frame frame = transport_->in.front();
  const auto fields = std::bit_cast<RpcFields>(frame.header.context);
  if (fields.envelope_bytes > frame.bytes) throw ProtocolError("an actor's message is too short");
  const std::string_view payload(reinterpret_cast<const char*>(frame.payload), frame.bytes);
  return {.role = fields.role,
          .kind = fields.kind,
          .form = fields.form,
          .number = frame.header.count,
          .envelope = payload.substr(0, fields.envelope_bytes),
          .body = payload.substr(fields.envelope_bytes)};
}

pybind11::memoryview RpcConnection::in_peer_heap(uint64_t offset, size_t bytes) const {
  return pybind11::memoryview::from_memory(transport_->local()->heap().at(offset, bytes),
                                           static_cast<pybind11::ssize_t>(bytes), true);
}

RpcEndpoint::RpcEndpoint(uint64_t id)
    : endpoint_({.name = "mesh-endpoint",
                 .id = id,
                 .local_ring_bytes = kRpcRingBytes,
                 .remote_ring_bytes = kRpcRingBytes},
                shared_heap()) {}

void RpcEndpoint::require_own_process() const {
  if (endpoint_.inherited()) [[unlikely]]
    fail(Failure::other, "a forked child cannot finish an actor call of its parent");
}

void RpcEndpoint::post(const RpcConnectionPtr& connection, const RpcMessage& message,
                       pybind11::handle buffers, size_t buffer_bytes) {
  const RpcFields fields{message.role, message.kind, message.form, 0,
                         static_cast<uint32_t>(message.envelope.size())};
  std::string_view payload = message.body;
  if (!message.envelope.empty()) payload = joined_.assign(message.envelope).append(message.body);
  if (payload.size() > RpcMessage::kMostBytes)
    fail(Failure::bad_value, "the names of an endpoint and of its mesh's dimensions are too long");
  Connection& transport = connection->transport();
  transport.post({.kind = FrameKind::message,
                  .tag = sched_getcpu(),
                  .context = std::bit_cast<uint64_t>(fields),
                  .count = message.number},
                 payload.data(), payload.size());
  if (!buffers.is_none()) {
    connection->unread_.push_back({transport.frames_posted(), buffer_bytes,
                                   pybind11::reinterpret_borrow<pybind11::object>(buffers)});
    connection->unread_bytes_ += buffer_bytes;
  } else if (!transport.has_backlog()) {
    return;
  }
  if (!std::exchange(connection->is_listed_as_unflushed_, true)) unflushed_.push_back(connection);
}

void RpcEndpoint::pop(RpcConnection& connection) {
  Connection& transport = connection.transport();
  const Frame frame = transport.in.front();
  last_sender_core_ = frame.header.tag;
  connection.last_number = frame.header.count;
  transport.in.pop(frame);
  transport.announce_room();
}

bool RpcEndpoint::flush() {
  if (unflushed_.empty()) return false;
  // Dropping a buffer runs Python, so it waits until the list is in order again.
  std::vector<pybind11::object> dropped;
  bool has_sent = false;
  std::erase_if(unflushed_, [&](const RpcConnectionPtr& connection) {
    Connection& transport = connection->transport();
    const bool is_alive = connection->is_alive();
    if (!is_alive) transport.drop_backlog();
    has_sent |= transport.flush();
    // A connection can fail on this side alone, and then the peer may still read what we sent.
    const bool may_be_read = is_alive || (transport.state() == PeerState::refused &&
                                          transport.local()->process_exists());
    auto& unread = connection->unread_;
    while (!unread.empty() &&
           (!may_be_read || unread.front().frame <= transport.out.frames_read())) {
      dropped.push_back(std::move(unread.front().buffers));
      connection->unread_bytes_ -= unread.front().bytes;
      unread.pop_front();
    }
    connection->is_listed_as_unflushed_ = !unread.empty() || transport.has_backlog();
    return !connection->is_listed_as_unflushed_;
  });
  return has_sent;
}

bool RpcEndpoint::spin_for_frames(Instant deadline, bool may_nap) {
  const Poller& poller = endpoint_.poller();
  if (poller.may_have_frames()) return true;
  const int sender_core = may_nap ? last_sender_core_ : -1;
  PythonCaller caller;
  caller.release();
  for (bool has_yielded = false; !poller.may_have_frames(); has_yielded = true) {
    const Duration left = deadline - Clock::now();
    if (left <= 0ns) return false;
    // A fair scheduler gives a thread that keeps yielding as much of a core as the peer it awaits.
    if (has_yielded && sender_core == sched_getcpu()) {
      Doorbell& doorbell = poller.signals()->doorbell;
      const uint32_t armed = doorbell.arm();
      if (!poller.may_have_frames()) doorbell.sleep(armed, left);
    } else {
      sched_yield();
    }
  }
  return true;
}

}  // namespace mesh
