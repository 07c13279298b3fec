#include "transport/network/network_connection.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <utility>

namespace mesh {
namespace {

using WireHeader = NetworkConnection::WireHeader;

static_assert(std::has_unique_object_representations_v<WireHeader>,
              "padding would put stray bytes on the wire");

constexpr size_t kReadBytes = 8 << 10;  // One call reads many small frames.
static_assert(sizeof(WireHeader) + ControlMessage::kMostBytes <= kReadBytes);
// After this much, the other connections get their turn, and a waiting thread sees its timeout.
constexpr size_t kBytesPerTurn = 1 << 20;
// A write for each frame takes nearly twice as long. Beyond half a MiB, writes get slower again.
constexpr size_t kFramesPerWrite = 4;
constexpr size_t kMostUnsentControls = 4096;

// These frames are the connection's own business, and never pass through a ring.
bool is_own_frame(FrameKind kind) { return kind >= FrameKind::throttle; }

size_t ring_memory(size_t capacity) { return round_up(sizeof(Ring) + capacity, kPage); }

}  // namespace

NetworkConnection::NetworkConnection(Descriptor socket, size_t ring_capacity,
                                     std::shared_ptr<Signals> own_signals,
                                     const MakeStream& make_stream)
    : SocketConnection(std::move(socket)),
      own_signals_(std::move(own_signals)),
      rings_(2 * ring_memory(ring_capacity)),
      stream_(make_stream(*this)),
      received_(kReadBytes) {
  std::byte* second = rings_.data() + ring_memory(ring_capacity);
  out = RingWriter(rings_.data(), ring_capacity);
  outbound_ = RingReader(rings_.data(), ring_capacity);
  in = RingReader(second, ring_capacity);
  inbound_ = RingWriter(second, ring_capacity);
}

void NetworkConnection::greet(Hello hello) {
  const std::lock_guard lock(mutex_);
  writing_ = send_hello(write_socket(), hello) == 0 ? Writing::not_yet : Writing::broken;
  // If both sides have dialled, the call of the lower id is kept. The other waits for an answer.
  if (hello.sender < peer_id()) open_stream();
}

void NetworkConnection::open_stream() {
  if (writing_ != Writing::not_yet) return;
  writing_ = stream_->start() ? Writing::open : Writing::broken;
  transmit();
  own_signals_->doorbell.ring();
}

void NetworkConnection::abandon_greeting() {
  const std::lock_guard lock(mutex_);
  if (writing_ == Writing::not_yet) writing_ = Writing::broken;
}

void NetworkConnection::establish(IncomingHello&) {
  const std::lock_guard lock(mutex_);
  mark_established();
  open_stream();
}

void NetworkConnection::wake() {
  const std::lock_guard lock(mutex_);
  transmit();
  // The endpoint gets no further event for bytes that there was no room for.
  if (waits_for_room_) raise_event();
}

void NetworkConnection::trim_rings() {
  const std::lock_guard lock(mutex_);
  if (outbound_.has_frame() || in.has_frame() || incoming_) return;
  const uint64_t frames = out.frames_written() + inbound_.frames_written();
  if (std::exchange(frames_at_trim_, frames) == frames) return;
  for (const RingWriter* ring : {&out, &inbound_}) {
    const auto end = reinterpret_cast<uintptr_t>(ring->behind_data());
    const uintptr_t page = getpagesize();
    const uintptr_t first = round_up(end - ring->capacity(), page), last = round_down(end, page);
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
  }
}

void NetworkConnection::on_sockets_ready(OutOfBand& received, bool until_empty) {
  const std::lock_guard lock(mutex_);
  if (writing_ == Writing::blocked) writing_ = Writing::open;
  transmit();
  if (is_established()) receive(received, until_empty);
}

void NetworkConnection::close(PeerState own_state) {
  const std::lock_guard lock(mutex_);
  goodbye_ = own_state;
  stream_->prepare_for_exit();
  if (writing_ == Writing::blocked) writing_ = Writing::open;
  transmit();
}

bool NetworkConnection::send_notice(Notice notice) {
  const std::lock_guard lock(mutex_);
  unsent_notices_.push_back(notice);
  transmit();
  return true;
}

void NetworkConnection::send_control(std::string bytes) {
  const std::lock_guard lock(mutex_);
  if (unsent_controls_.size() < kMostUnsentControls) unsent_controls_.push_back(std::move(bytes));
  transmit();
}

bool NetworkConnection::await_room(Duration longest) {
  std::unique_lock lock(mutex_);
  if (writing_ != Writing::blocked || state() != PeerState::alive) return can_write();
  lock.unlock();
  pollfd socket{write_socket(), POLLOUT, 0};
  ::poll(&socket, 1, static_cast<int>(longest / 1ms));
  lock.lock();
  if (writing_ == Writing::blocked) writing_ = Writing::open;
  transmit();
  return true;
}

bool NetworkConnection::has_hung_up() const {
  pollfd socket{read_socket(), POLLRDHUP, 0};
  return ::poll(&socket, 1, 0) > 0;
}

bool NetworkConnection::is_flushed() {
  const std::lock_guard lock(mutex_);
  if (state() != PeerState::alive || writing_ == Writing::broken) return true;
  if (writing_ == Writing::not_yet) return !outbound_.has_frame() && !goodbye_;
  return !sending_ && !outbound_.has_frame() && stream_->is_delivered();
}

bool NetworkConnection::on_pulse() {
  const std::lock_guard lock(mutex_);
  if (state() != PeerState::alive) return false;
  if (!silence_.has_timed_out(write_socket(), waits_for_room_)) return true;
  end_reading(PeerState::unreachable);
  return false;
}

// Sending.

void NetworkConnection::push(const FrameHeader& header, Block payload, bool more) {
  const std::lock_guard lock(mutex_);
  transmit();
  write_through(header, payload, payload.size(), more);
}

size_t NetworkConnection::stream(const FrameHeader& header, Block data, size_t frame_bytes) {
  const std::lock_guard lock(mutex_);
  transmit();
  if (outbound_.has_frame() || !out.has_room(kFramesPerWrite, 0) || !out.has_room(1, frame_bytes))
    return 0;
  // These writes are large, and holding back their last segment with MSG_MORE only stalls the peer.
  return write_through(header, clip(data, 0, kFramesPerWrite * frame_bytes), frame_bytes, false);
}

size_t NetworkConnection::stream_file(const FrameHeader& header, Block data, FilePlace from,
                                      size_t frame_bytes) {
  if (!stream_->writes_files()) return stream(header, data, frame_bytes);
  const std::lock_guard lock(mutex_);
  transmit();
  if (outbound_.has_frame() || !out.has_room(1, frame_bytes)) return 0;
  if (!can_write() || said_goodbye_) return write_through(header, data, frame_bytes, false);
  WireHeader wire{header, std::min(data.size(), frame_bytes)};
  iovec part{&wire, sizeof wire};
  sent_ = write({&part, 1}, sizeof wire, true);
  if (sent_ == sizeof wire)
    sent_ += count_written(stream_->write_file(from, wire.bytes), wire.bytes);
  return account_for_sent({&wire, 1}, data);
}

// Sends the frames of `data` with one write, and returns the bytes of those that it has begun.
// That is at least one frame, for which the ring must have room.
size_t NetworkConnection::write_through(const FrameHeader& header, Block data, size_t frame_bytes,
                                        bool more) {
  if (!can_write() || said_goodbye_) {
    const Block payload = clip(data, 0, frame_bytes);
    out.push(header, payload.data(), payload.size());
    return payload.size();
  }
  WireHeader wires[kFramesPerWrite];
  iovec parts[2 * kFramesPerWrite];
  const size_t frames = data.empty() ? 1 : divide_up(data.size(), frame_bytes);
  for (size_t i = 0; i < frames; ++i) {
    const Block payload = clip(data, i * frame_bytes, frame_bytes);
    wires[i] = {header, payload.size()};
    parts[2 * i] = {&wires[i], sizeof(WireHeader)};
    parts[2 * i + 1] = {payload.data(), payload.size()};
  }
  sent_ = write({parts, 2 * frames}, frames * sizeof(WireHeader) + data.size(), more);
  return account_for_sent({wires, frames}, data);
}

// `sent_` bytes of these frames have left. Returns the payload bytes of those that were begun.
size_t NetworkConnection::account_for_sent(std::span<const WireHeader> wires, Block data) {
  size_t taken = 0;
  for (const WireHeader& wire : wires) {
    const FrameHeader& header = wire.header;
    if (sent_ < sizeof wire + wire.bytes) {
      // The rest goes from a copy, since the sender may take its buffer back at any time.
      const size_t gone = std::max(sent_, sizeof wire) - sizeof wire;
      copy_bytes(out.next_payload(wire.bytes) + gone, data.data() + taken + gone,
                 wire.bytes - gone);
      out.publish(header, wire.bytes);
      sending_ = outbound_.front();
      return taken + wire.bytes;
    }
    out.publish(header, 0);
    outbound_.pop(outbound_.front());
    sent_ -= sizeof wire + wire.bytes;
    taken += wire.bytes;
  }
  return taken;
}

// Afterwards, either nothing is left to send or can_write() is false.
void NetworkConnection::transmit() {
  bool made_room = false;
  while (can_write() && (sending_ || next_outgoing()) && write_rest(*sending_)) {
    if (!is_own_frame(sending_->header.kind)) outbound_.pop(*sending_), made_room = true;
    if (sending_->header.kind == FrameKind::control) unsent_controls_.pop_front();
    sending_.reset();
  }
  if (made_room) own_signals_->doorbell.ring();
}

bool NetworkConnection::next_outgoing() {
  const auto own_frame = [&](FrameKind kind, uint64_t count, PeerState state = {}) {
    sending_ = Frame{{.kind = kind, .tag = static_cast<int>(state), .count = count}, nullptr, 0};
  };
  sent_ = 0;
  if (const bool throttled = in.shared().throttled.load(std::memory_order_relaxed);
      throttled != told_throttled_) {
    told_throttled_ = throttled;
    own_frame(FrameKind::throttle, throttled);
  } else if (!unsent_notices_.empty()) {
    own_frame(FrameKind::peer_gone, unsent_notices_.front().peer, unsent_notices_.front().state);
    unsent_notices_.pop_front();
  } else if (said_goodbye_) {
    return false;
  } else if (!unsent_controls_.empty()) {
    const auto bytes = std::as_bytes(std::span(unsent_controls_.front()));
    sending_ = Frame{{.kind = FrameKind::control}, bytes.data(), bytes.size()};
  } else if (outbound_.has_frame()) {
    sending_ = outbound_.front();
  } else if (goodbye_) {
    said_goodbye_ = true;
    own_frame(FrameKind::goodbye, 0, *goodbye_);
  }
  return sending_.has_value();
}

// Writes the frame from `sent_` on, and returns whether all of it has left.
bool NetworkConnection::write_rest(const Frame& frame) {
  WireHeader wire{frame.header, frame.bytes};
  const size_t of_header = std::min(sent_, sizeof wire);
  const size_t of_payload = sent_ - of_header;
  iovec parts[] = {{reinterpret_cast<std::byte*>(&wire) + of_header, sizeof wire - of_header},
                   {const_cast<std::byte*>(frame.payload) + of_payload, frame.bytes - of_payload}};
  const size_t total = sizeof wire + frame.bytes;
  sent_ += write(parts, total - sent_, false);
  return sent_ == total;
}

// Returns how many of the `bytes` in `parts` have left.
size_t NetworkConnection::write(std::span<iovec> parts, size_t bytes, bool more) {
  return count_written(stream_->write(parts, more), bytes);
}

size_t NetworkConnection::count_written(ByteStream::Transfer transfer, size_t bytes) {
  const auto [written, end] = transfer;
  // After a failure, reading goes on to the end of what the peer had sent, and tells how it ended.
  if (written < bytes) writing_ = end == PeerState::alive ? Writing::blocked : Writing::broken;
  return written;
}

// Receiving.

bool NetworkConnection::place(uint64_t id, Block target) {
  const std::lock_guard lock(mutex_);
  size_t in_ring = in.count_bytes(FrameKind::data, id);
  if (incoming_ && incoming_->header.kind == FrameKind::data && incoming_->header.count == id)
    in_ring += incoming_->bytes;
  return placements_.emplace(id, Placement{target, std::min(in_ring, target.size())}).second;
}

size_t NetworkConnection::stop_placing(uint64_t id) {
  const std::lock_guard lock(mutex_);
  const Placement& placement = placements_.at(id);
  const size_t filled = placement.filled;
  if (incoming_placement_ == &placement) {
    // The frame that is being read moves to the ring, where room has been kept for it.
    const Block payload(inbound_.next_payload(incoming_->bytes), incoming_->bytes);
    const size_t present = payload.size() - unread_.size();
    copy_bytes(payload.data(), placement.target.data() + filled, present);
    unread_ = payload.subspan(present);
    incoming_placement_ = nullptr;
  }
  placements_.erase(id);
  return filled;
}

void NetworkConnection::receive(OutOfBand& received, bool until_empty) {
  bool is_drained = false;
  for (size_t turn = 0; is_readable();) {
    if (deliver_frames(received)) {
      std::atomic_thread_fence(std::memory_order_seq_cst);
      own_signals_->notify(in.shared(), bucket_);
    }
    if (is_drained || waits_for_room_ || !is_readable()) return;
    if (turn >= kBytesPerTurn) return raise_event();
    std::memmove(received_.data(), received_.data() + parsed_, filled_ - parsed_);
    filled_ -= std::exchange(parsed_, 0);
    // In a stream we read only up to the next header, whose payload then finds its place too.
    iovec parts[] = {
        {unread_.data(), unread_.size()},
        {received_.data() + filled_, incoming_ ? sizeof(WireHeader) : received_.size() - filled_}};
    const size_t wanted = parts[0].iov_len + parts[1].iov_len;
    const auto [got, end] = stream_->read(std::span(parts).subspan(unread_.empty()));
    if (end != PeerState::alive) return end_reading(end);
    // Further bytes would raise a new event, but an end that came with these does not.
    is_drained = got == 0 || (got < wanted && !until_empty);
    turn += got;
    const size_t of_payload = std::min(got, unread_.size());
    unread_ = unread_.subspan(of_payload);
    filled_ += got - of_payload;
  }
}

// Returns whether the inbound ring has new frames.
bool NetworkConnection::deliver_frames(OutOfBand& received) {
  if (!unread_.empty()) return false;
  const uint64_t before = inbound_.frames_written();
  if (incoming_) publish_incoming();
  waits_for_room_ = false;
  for (WireHeader wire; filled_ - parsed_ >= sizeof wire && is_readable();) {
    std::memcpy(&wire, received_.data() + parsed_, sizeof wire);
    const std::byte* payload = received_.data() + parsed_ + sizeof wire;
    const size_t present = std::min<size_t>(wire.bytes, filled_ - parsed_ - sizeof wire);
    const FrameKind kind = wire.header.kind;
    if (wire.bytes > (is_own_frame(kind) ? ControlMessage::kMostBytes : in.largest_payload())) {
      end_reading(PeerState::garbled);
    } else if (is_own_frame(kind)) {
      if (present < wire.bytes) break;
      handle_own_frame({wire.header, payload, present}, received);
    } else if (heard_goodbye_ || kind == FrameKind::placed) {
      end_reading(PeerState::garbled);
    } else {
      if ((waits_for_room_ = !inbound_.has_room(1, wire.bytes))) break;
      incoming_ = wire;
      const Block destination = destination_of(wire);
      copy_bytes(destination.data(), payload, present);
      unread_ = destination.subspan(present);
      if (unread_.empty()) publish_incoming();
    }
    parsed_ += sizeof wire + present;
  }
  return inbound_.frames_written() != before;
}

Block NetworkConnection::destination_of(const WireHeader& wire) {
  const auto found =
      wire.header.kind == FrameKind::data ? placements_.find(wire.header.count) : placements_.end();
  if (found == placements_.end() || wire.bytes > found->second.target.size() - found->second.filled)
    return {inbound_.next_payload(wire.bytes), wire.bytes};
  incoming_placement_ = &found->second;
  return found->second.target.subspan(found->second.filled, wire.bytes);
}

void NetworkConnection::publish_incoming() {
  const auto [header, bytes] = *std::exchange(incoming_, std::nullopt);
  Placement* placement = std::exchange(incoming_placement_, nullptr);
  if (!placement) return inbound_.publish(header, bytes);
  placement->filled += bytes;
  inbound_.publish({.kind = FrameKind::placed, .context = placement->filled, .count = header.count},
                   0);
}

void NetworkConnection::handle_own_frame(const Frame& frame, OutOfBand& received) {
  const FrameHeader& header = frame.header;
  const auto state = static_cast<PeerState>(header.tag);
  switch (header.kind) {
    case FrameKind::throttle:
      return out.shared().throttled.store(header.count != 0, std::memory_order_relaxed);
    case FrameKind::peer_gone:
      if (concerns_others(state)) received.notices.push_back({header.count, state});
      return;
    case FrameKind::control:
      return received.controls.push_back(
          {peer_id(), {reinterpret_cast<const char*>(frame.payload), frame.bytes}});
    case FrameKind::goodbye:
      heard_goodbye_ = true;
      return end(state == PeerState::shut_down || state == PeerState::refused ? state
                                                                              : PeerState::crashed);
    default: return end_reading(PeerState::garbled);
  }
}

void NetworkConnection::end_reading(PeerState state) {
  heard_goodbye_ = false;
  end(state);
  if (state != PeerState::unreachable) return;
  // Should the network come back, the peer must not be left with a connection that never speaks.
  shutdown(write_socket(), SHUT_RDWR);
}

}  // namespace mesh
