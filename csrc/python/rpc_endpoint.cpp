#include "python/rpc_endpoint.h"

#include <ATen/EmptyTensor.h>
#include <sched.h>

#include "python/bindings.h"
#include "torch/python_caller.h"
#include "transport/shm/shm_connection.h"

namespace mesh {
namespace {

// docs/actors.md gives this as the room for small arguments in a mailbox.
constexpr size_t kRpcRingBytes = 128 << 10;
// An attachment moves in frames of a quarter of this, each with a system call at the receiver.
constexpr size_t kRemoteRingBytes = 512 << 10;
// A spin that expects a frame from this host still reads the network at this interval.
constexpr int kTurnsPerPoll = 16;

// This lies in FrameHeader::context. `count` has the call's number, and `tag` the sender's core.
struct RpcFields {
  RpcMessage::Role role;
  uint8_t kind, form, unused;
  uint32_t envelope_bytes;
};

}  // namespace

RpcConnection::RpcConnection(std::shared_ptr<Connection> transport)
    : transport_(std::move(transport)),
      queue_(is_remote() ? std::make_shared<SendQueue>(
                               std::static_pointer_cast<NetworkConnection>(transport_))
                         : nullptr),
      reader_(*transport_) {}

RpcConnection::~RpcConnection() {
  if (queue_) queue_->abandon();
}

bool RpcConnection::has_peer() const {
  return is_remote() ? !static_cast<NetworkConnection&>(*transport_).has_hung_up()
                     : transport_->local()->process_exists();
}

bool RpcConnection::has_backlog() const {
  if (!is_remote()) return transport_->has_backlog();
  return queue_->messages_posted() - queue_->messages_sent() > Ring::kSlots ||
         queue_->payload_bytes() > kRpcRingBytes;
}

uint64_t RpcConnection::count_released() const {
  return is_remote() ? queue_->messages_sent() : transport_->out.frames_read();
}

bool RpcConnection::read_attachments() {
  return reader_.advance([&](size_t bytes) -> std::byte* {
    at::TensorBase& tensor = attachments_.emplace_back();
    try {
      tensor = at::detail::empty_cpu({static_cast<int64_t>(bytes)}, at::kByte);
      return static_cast<std::byte*>(tensor.data_ptr());
    } catch (const c10::Error&) {
      return nullptr;
    }
  });
}

pybind11::list RpcConnection::attachments() const {
  pybind11::list tensors;
  // Making a Python object can let other threads run, so this goes over a copy.
  for (const at::TensorBase& tensor : std::vector(attachments_)) {
    if (!tensor.defined())
      fail(Failure::other, "there is no memory for what another host has sent");
    tensors.append(wrap_tensor(tensor));
  }
  return tensors;
}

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
                 .remote_ring_bytes = kRemoteRingBytes},
                shared_heap()) {}

void RpcEndpoint::require_own_process() const {
  if (endpoint_.inherited()) [[unlikely]]
    fail(Failure::other, "a forked child cannot finish an actor call of its parent");
}

void RpcEndpoint::post(const RpcConnectionPtr& connection, const RpcMessage& message,
                       const RpcBuffers& buffers) {
  const RpcFields fields{message.role, message.kind, message.form, 0,
                         static_cast<uint32_t>(message.envelope.size())};
  std::string_view payload = message.body;
  if (!message.envelope.empty()) payload = joined_.assign(message.envelope).append(message.body);
  if (payload.size() > RpcMessage::kMostBytes)
    fail(Failure::bad_value, "the names of an endpoint and of its mesh's dimensions are too long");
  Connection& transport = connection->transport();
  const FrameHeader header{.kind = FrameKind::message,
                           .tag = sched_getcpu(),
                           .context = std::bit_cast<uint64_t>(fields),
                           .count = message.number};
  SendQueue* const queue = connection->queue_.get();
  if ((was_last_remote_ = queue)) {
    has_remote_peers_ = true;
    const Block bytes(reinterpret_cast<std::byte*>(const_cast<char*>(payload.data())),
                      payload.size());
    queue->post(header, bytes, buffers.attachments);
  } else {
    transport.post(header, payload.data(), payload.size());
  }
  if (!buffers.owner.is_none()) {
    connection->unread_.push_back({queue ? queue->messages_posted() : transport.frames_posted(),
                                   buffers.bytes,
                                   pybind11::reinterpret_borrow<pybind11::object>(buffers.owner)});
    connection->unread_bytes_ += buffers.bytes;
  } else if (!connection->has_unsent()) {
    return;
  }
  if (!std::exchange(connection->is_listed_as_unflushed_, true)) unflushed_.push_back(connection);
}

void RpcEndpoint::pop(RpcConnection& connection) {
  Connection& transport = connection.transport();
  const Frame frame = transport.in.front();
  last_sender_core_ = frame.header.tag;
  has_remote_peers_ |= connection.is_remote();
  connection.last_number = frame.header.count;
  transport.in.pop(frame);
  transport.announce_room();
  // Freeing a tensor that Python knows can run Python, so that is left to flush().
  if (!connection.attachments_.empty())
    dropped_attachments_.push_back(std::exchange(connection.attachments_, {}));
}

bool RpcEndpoint::flush() {
  if (!dropped_attachments_.empty()) std::exchange(dropped_attachments_, {});
  if (unflushed_.empty()) return false;
  // Dropping a buffer runs Python, so it waits until the list is in order again.
  std::vector<pybind11::object> dropped;
  bool has_sent = false;
  std::erase_if(unflushed_, [&](const RpcConnectionPtr& connection) {
    Connection& transport = connection->transport();
    const bool is_alive = connection->is_alive();
    if (SendQueue* const queue = connection->queue_.get()) {
      is_alive ? queue->resume() : queue->abandon();
    } else {
      if (!is_alive) transport.drop_backlog();
      has_sent |= transport.flush();
    }
    // A connection can fail on this side alone, and then the peer may still read what we sent.
    const bool may_be_read = is_alive || (transport.state() == PeerState::refused &&
                                          !connection->is_remote() && connection->has_peer());
    auto& unread = connection->unread_;
    while (!unread.empty() &&
           (!may_be_read || unread.front().message <= connection->count_released())) {
      dropped.push_back(std::move(unread.front().buffers));
      connection->unread_bytes_ -= unread.front().bytes;
      unread.pop_front();
    }
    connection->is_listed_as_unflushed_ = !unread.empty() || connection->has_unsent();
    return !connection->is_listed_as_unflushed_;
  });
  return has_sent;
}

bool RpcEndpoint::spin_for_frames(Instant deadline, bool may_nap) {
  const Poller& poller = endpoint_.poller();
  if (poller.may_have_frames()) return true;
  // The network rings no doorbell while nobody reads it.
  const int sender_core = may_nap && !has_remote_peers_ ? last_sender_core_ : -1;
  const int turns_per_poll = !has_remote_peers_ ? 0 : was_last_remote_ ? 1 : kTurnsPerPoll;
  PythonCaller caller;
  caller.release();
  for (int turn = 1; !poller.may_have_frames(); ++turn) {
    if (turns_per_poll != 0 && turn % turns_per_poll == 0) {
      Endpoint::Events events = endpoint_.poll(0s);
      if (!events.ended.empty() || !events.notices.empty())
        return caller.resume(), on_events(events), true;
      if (poller.may_have_frames()) break;
    }
    const Duration left = deadline - Clock::now();
    if (left <= 0ns) return false;
    // A fair scheduler gives a thread that keeps yielding as much of a core as the peer it awaits.
    if (turn > 1 && sender_core == sched_getcpu()) {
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
