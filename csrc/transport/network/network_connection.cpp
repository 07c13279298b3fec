#include "transport/tcp/tcp_connection.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

namespace mesh {
namespace {

constexpr int kSilentPulses = 7;
constexpr size_t kReadBytes = 8 << 10;  // One call reads many small frames.
constexpr uint8_t kSynSent = 2;  // This is TCP_SYN_SENT, whose header clashes with linux/tcp.h.

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

static_assert(std::has_unique_object_representations_v<TcpConnection::WireHeader>,
              "padding would put stray bytes on the wire");

void TcpConnection::tune(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // The kernels exchange the heartbeats, so that a rank which is merely stopped still answers.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_KEEPCNT, kSilentPulses);
}

TcpConnection::TcpConnection(Descriptor socket, size_t ring_capacity,
                             std::shared_ptr<Signals> own_signals)
    : SocketConnection(std::move(socket)),
      own_signals_(std::move(own_signals)),
      rings_(2 * round_up(sizeof(Ring) + ring_capacity, kPage)) {
  std::byte* second = rings_.data() + round_up(sizeof(Ring) + ring_capacity, kPage);
  out = RingWriter(rings_.data(), ring_capacity);
  outbound_ = RingReader(rings_.data(), ring_capacity);
  in = RingReader(second, ring_capacity);
  inbound_ = RingWriter(second, ring_capacity);
  received_ = Bytes(kReadBytes);
}

void TcpConnection::greet(Hello hello) {
  if (!first_socket_) return;
  tune(write_socket());
  const std::lock_guard lock(mutex_);
  unsent_hello_ = hello;
  can_write_ = true;
  transmit();
}

void TcpConnection::establish(IncomingHello&) {
  tune(read_socket());
  const std::lock_guard lock(mutex_);
  mark_established();
}

void TcpConnection::notify_owner() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  own_signals_->notify(in.shared(), bucket_);
}

void TcpConnection::wake() {
  const std::lock_guard lock(mutex_);
  if (transmit()) own_signals_->doorbell.ring();
  if (!waits_for_room_ || state() != PeerState::alive) return;
  // The endpoint gets no further event for bytes that it had no room for, so we go on reading.
  if (receive()) notify_owner();
  // This raises an event, by which the endpoint learns of the end that we have found.
  if (state() != PeerState::alive) shutdown(read_socket(), SHUT_RD);
}

void TcpConnection::on_sockets_ready(std::vector<Notice>& notices) {
  const std::lock_guard lock(mutex_);
  if (transmit()) own_signals_->doorbell.ring();
  if (is_established() && receive()) notify_owner();
  notices.insert(notices.end(), notices_.begin(), notices_.end());
  notices_.clear();
}

void TcpConnection::close(PeerState own_state) {
  const std::lock_guard lock(mutex_);
  goodbye_ = own_state;
  transmit();
}

bool TcpConnection::send_notice(Notice notice) {
  const std::lock_guard lock(mutex_);
  unsent_notices_.push_back(notice);
  if (transmit()) own_signals_->doorbell.ring();
  return true;
}

bool TcpConnection::is_flushed() {
  const std::lock_guard lock(mutex_);
  if (state() != PeerState::alive || !can_write_) return true;
  if (unsent_hello_) return !outbound_.has_frame() && !goodbye_;
  // Closing a socket that has unread data resets it, and discards what is not acknowledged yet.
  int unacknowledged = 0;
  ioctl(write_socket(), SIOCOUTQ, &unacknowledged);
  return !sending_ && !outbound_.has_frame() && unacknowledged == 0;
}

bool TcpConnection::next_outgoing() {
  const auto own_frame = [&](FrameKind kind, uint64_t count, PeerState state = {}) {
    sending_ = Frame{{.kind = kind, .tag = static_cast<int>(state), .count = count}, nullptr, 0};
  };
  sending_from_ring_ = false;
  sent_ = 0;
  if (const bool throttled = in.shared().throttled.load(std::memory_order_relaxed);
      throttled != told_throttled_) {
    told_throttled_ = throttled;
    own_frame(FrameKind::throttle, throttled);
  } else if (!unsent_notices_.empty()) {
    own_frame(FrameKind::peer_gone, unsent_notices_.front().peer, unsent_notices_.front().state);
    unsent_notices_.pop_front();
  } else if (outbound_.has_frame() && !said_goodbye_) {
    sending_ = outbound_.front();
    sending_from_ring_ = true;
  } else if (goodbye_ && !std::exchange(said_goodbye_, true)) {
    own_frame(FrameKind::goodbye, 0, *goodbye_);
  }
  return sending_.has_value();
}

bool TcpConnection::transmit_hello() {
  const int code = send_hello(write_socket(), *unsent_hello_);
  if (code == 0) unsent_hello_.reset();
  if (code == EHOSTUNREACH || code == ENETUNREACH) end(PeerState::unreachable);
  if (code != 0 && code != EAGAIN) can_write_ = false;
  return code == 0;
}

ssize_t TcpConnection::write_frame(const Frame& frame, size_t offset) const {
  WireHeader wire{frame.header, frame.bytes};
  const size_t of_header = std::min(offset, sizeof wire);
  const size_t of_payload = offset - of_header;
  iovec parts[] = {{reinterpret_cast<std::byte*>(&wire) + of_header, sizeof wire - of_header},
                   {const_cast<std::byte*>(frame.payload) + of_payload, frame.bytes - of_payload}};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = 2;
  return sendmsg(write_socket(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool TcpConnection::try_stream(const FrameHeader& header, Block payload) {
  const std::lock_guard lock(mutex_);
  if (transmit()) own_signals_->doorbell.ring();
  if (outbound_.has_frame() || !out.has_room(1, payload.size())) return false;
  const bool is_idle = can_write_ && !unsent_hello_ && !sending_ && !said_goodbye_;
  const ssize_t written = is_idle ? write_frame({header, payload.data(), payload.size()}, 0) : 0;
  if (written == static_cast<ssize_t>(sizeof(WireHeader) + payload.size())) return true;
  // The rest goes from a copy, since the sender may take its buffer back at any time.
  out.push(header, payload.data(), payload.size());
  if (written > 0) sending_ = outbound_.front(), sending_from_ring_ = true, sent_ = written;
  return true;
}

// Returns whether it made room in the ring.
bool TcpConnection::transmit() {
  if (can_write_ && unsent_hello_ && !transmit_hello()) return false;
  bool popped = false;
  while (can_write_ && state() == PeerState::alive && (sending_ || next_outgoing())) {
    const Frame& frame = *sending_;
    const ssize_t written = write_frame(frame, sent_);
    if (written < 0) {
      // Reading goes on to the end of what the peer had sent, and then tells how it ended.
      if (!would_block()) can_write_ = false, sending_.reset();
      break;
    }
    sent_ += written;
    if (sent_ < sizeof(WireHeader) + frame.bytes) continue;
    if (sending_from_ring_) outbound_.pop(frame), popped = true;
    sending_.reset();
  }
  return popped;
}

// Returns whether the owner has news.
bool TcpConnection::receive() {
  bool news = false;
  while (is_readable()) {
    news |= deliver_frames();
    if (waits_for_room_ || !is_readable()) break;
    if (news) notify_owner();
    std::memmove(received_.data(), received_.data() + parsed_, filled_ - parsed_);
    filled_ -= std::exchange(parsed_, 0);
    // In a stream we read only up to the next header, whose payload then finds its place too.
    iovec parts[] = {
        {unplaced_.data(), unplaced_.size()},
        {received_.data() + filled_, placing_ ? sizeof(WireHeader) : received_.size() - filled_}};
    msghdr message{};
    message.msg_iov = parts;
    message.msg_iovlen = 2;
    const ssize_t got = recvmsg(read_socket(), &message, MSG_DONTWAIT);
    if (got < 0 && would_block()) break;
    if (got <= 0) end(got < 0 && errno == ETIMEDOUT ? PeerState::unreachable : PeerState::died);
    if (got <= 0) return heard_goodbye_ = false, news;
    const size_t placed = std::min<size_t>(got, unplaced_.size());
    unplaced_ = unplaced_.subspan(placed);
    filled_ += got - placed;
  }
  return news;
}

bool TcpConnection::deliver_frames() {
  if (!unplaced_.empty()) return false;
  bool delivered = placing_.has_value();
  if (placing_) inbound_.publish(placing_->header, placing_->bytes);
  placing_.reset();
  waits_for_room_ = false;
  for (WireHeader wire; filled_ - parsed_ >= sizeof wire && is_readable();) {
    std::memcpy(&wire, received_.data() + parsed_, sizeof wire);
    if (wire.bytes > in.largest_payload())
      return heard_goodbye_ = false, end(PeerState::garbled), true;
    if (wire.bytes == 0 && handle_own_frame(wire.header)) {
      parsed_ += sizeof wire;
      continue;
    }
    if (std::exchange(heard_goodbye_, false)) break;  // Only notices may follow a goodbye.
    if ((waits_for_room_ = !inbound_.has_room(1, wire.bytes))) break;
    parsed_ += sizeof wire;
    const Block payload(inbound_.next_payload(wire.bytes), wire.bytes);
    const size_t present = std::min(payload.size(), filled_ - parsed_);
    copy_bytes(payload.data(), received_.data() + parsed_, present);
    parsed_ += present;
    if (present < payload.size()) {
      placing_ = wire;
      unplaced_ = payload.subspan(present);
      break;
    }
    inbound_.publish(wire.header, wire.bytes);
    delivered = true;
  }
  return delivered;
}

bool TcpConnection::handle_own_frame(const FrameHeader& header) {
  const auto state = static_cast<PeerState>(header.tag);
  switch (header.kind) {
    case FrameKind::goodbye:
      heard_goodbye_ = true;
      end(state == PeerState::shut_down || state == PeerState::refused ? state
                                                                       : PeerState::crashed);
      return true;
    case FrameKind::throttle:
      out.shared().throttled.store(header.count != 0, std::memory_order_relaxed);
      return true;
    case FrameKind::peer_gone:
      if (concerns_others(state)) notices_.push_back({header.count, state});
      return true;
    default: return false;
  }
}

// Keepalives alone do not find a cut network, since they pause while data waits for its
// acknowledgement.
bool TcpConnection::on_pulse() {
  const std::lock_guard lock(mutex_);
  tcp_info info{};
  socklen_t size = sizeof info;
  if (state() != PeerState::alive ||
      getsockopt(write_socket(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0)
    return false;
  const bool heard = info.tcpi_state != kSynSent &&
                     (info.tcpi_segs_in == 0 || info.tcpi_segs_in != segments_seen_);
  segments_seen_ = info.tcpi_segs_in;
  // While we take nothing in, the peer's kernel has reason to be quiet.
  silent_pulses_ = heard || waits_for_room_ ? 0 : silent_pulses_ + 1;
  if (silent_pulses_ < kSilentPulses) return true;
  end(PeerState::unreachable);
  // Should the network come back, the peer must not be left with a connection that never speaks.
  can_write_ = false;
  for (const int socket : {write_socket(), read_socket()}) shutdown(socket, SHUT_RDWR);
  return true;
}

}  // namespace mesh
