#include "transport/tcp/tcp_connection.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>

#include "base/progress_thread.h"

namespace mesh {
namespace {

// Precedes each frame's payload on the wire.
struct WireHeader {
  FrameHeader header;
  uint64_t bytes;
};

constexpr Duration kPulse = 1s;
constexpr int kSilentPulses = 7;

void set_option(int socket, int level, int option, int value) {
  if (setsockopt(socket, level, option, &value, sizeof value) != 0)
    fail_system("set up a TCP connection");
}

void tune(int socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // The kernels exchange the heartbeats, so that a rank which is merely stopped still answers.
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kSilentPulses);
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

void TcpConnection::Unmap::operator()(void* memory) const { munmap(memory, bytes); }

TcpConnection::TcpConnection(Descriptor socket, size_t ring_capacity,
                             std::shared_ptr<Doorbell> own_doorbell)
    : socket_(std::move(socket)), own_doorbell_(std::move(own_doorbell)) {
  const size_t ring_bytes = sizeof(Ring) + ring_capacity;
  void* memory =
      mmap(nullptr, 2 * ring_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail_system("allocate the rings of a link");
  rings_ = {memory, Unmap{2 * ring_bytes}};
  void* second = static_cast<std::byte*>(memory) + ring_bytes;
  out = RingWriter(memory, ring_capacity);
  outbound_ = RingReader(memory, ring_capacity);
  in = RingReader(second, ring_capacity);
  inbound_ = RingWriter(second, ring_capacity);
  received_ = Bytes(sizeof(WireHeader) + 2 * in.largest_payload());
  remote = true;
}

void TcpConnection::wake() {
  const std::lock_guard lock(mutex_);
  const bool sent = transmit();
  if ((waits_for_room_ && receive()) || sent) own_doorbell_->ring();
}

void TcpConnection::pump() {
  const std::lock_guard lock(mutex_);
  const bool sent = transmit();
  if (receive() || sent) own_doorbell_->ring();
}

void TcpConnection::hang_up(PeerState own_state) {
  const std::lock_guard lock(mutex_);
  goodbye_ = own_state;
  transmit();
}

bool TcpConnection::flushed() {
  const std::lock_guard lock(mutex_);
  if (state() != PeerState::alive) return true;
  // Closing a socket that has unread data resets it, and discards what is not acknowledged yet.
  int unacknowledged = 0;
  ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return !sending_ && (write_ended_ || !outbound_.has_frame()) && unacknowledged == 0;
}

bool TcpConnection::next_outgoing() {
  if (const bool throttled = in.shared().throttled.load(std::memory_order_relaxed);
      throttled != told_throttled_) {
    told_throttled_ = throttled;
    sending_ = Frame{{.kind = FrameKind::throttle, .count = throttled}, nullptr, 0};
  } else if (outbound_.has_frame()) {
    sending_ = outbound_.front();
  } else if (goodbye_) {
    sending_ =
        Frame{{.kind = FrameKind::goodbye, .count = static_cast<uint64_t>(*goodbye_)}, nullptr, 0};
  }
  sent_ = 0;
  return sending_.has_value();
}

bool TcpConnection::transmit() {
  bool popped = false;
  while (!write_ended_ && state() == PeerState::alive && (sending_ || next_outgoing())) {
    const Frame& frame = *sending_;
    WireHeader wire;
    std::memset(static_cast<void*>(&wire), 0, sizeof wire);  // No stray bytes in the padding.
    wire.header.kind = frame.header.kind;
    wire.header.dtype = frame.header.dtype;
    wire.header.call = frame.header.call;
    wire.header.tag = frame.header.tag;
    wire.header.context = frame.header.context;
    wire.header.count = frame.header.count;
    wire.bytes = frame.bytes;
    const size_t of_header = std::min(sent_, sizeof wire);
    const size_t of_payload = sent_ - of_header;
    iovec parts[] = {
        {reinterpret_cast<std::byte*>(&wire) + of_header, sizeof wire - of_header},
        {const_cast<std::byte*>(frame.payload) + of_payload, frame.bytes - of_payload}};
    msghdr message{};
    message.msg_iov = parts;
    message.msg_iovlen = 2;
    const ssize_t written = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (written < 0) {
      // Reading goes on to the end of what the peer had sent, and then tells its fate.
      if (!would_block()) write_ended_ = true, sending_.reset();
      break;
    }
    sent_ += written;
    if (sent_ < sizeof wire + frame.bytes) continue;
    write_ended_ = frame.header.kind == FrameKind::goodbye;
    if (!write_ended_ && frame.header.kind != FrameKind::throttle)
      outbound_.pop(frame), popped = true;
    sending_.reset();
  }
  return popped;
}

bool TcpConnection::receive() {
  bool news = false;
  while (state() == PeerState::alive) {
    news |= deliver_frames();
    if (waits_for_room_ || state() != PeerState::alive) break;
    std::memmove(received_.data(), received_.data() + parsed_, filled_ - parsed_);
    filled_ -= parsed_;
    parsed_ = 0;
    const ssize_t got =
        recv(socket_.get(), received_.data() + filled_, received_.size() - filled_, MSG_DONTWAIT);
    if (got < 0 && would_block()) break;
    if (got <= 0) end(errno == ETIMEDOUT && got < 0 ? PeerState::unreachable : PeerState::died);
    if (got > 0) filled_ += got;
    if (news) own_doorbell_->ring();
  }
  return news;
}

bool TcpConnection::deliver_frames() {
  bool delivered = false;
  waits_for_room_ = false;
  for (WireHeader wire; filled_ - parsed_ >= sizeof wire && state() == PeerState::alive;) {
    std::memcpy(&wire, received_.data() + parsed_, sizeof wire);
    if (wire.bytes > in.largest_payload()) return end(PeerState::garbled), true;
    if (filled_ - parsed_ < sizeof wire + wire.bytes) break;
    if (wire.header.kind == FrameKind::goodbye) {
      end(wire.header.count == static_cast<uint64_t>(PeerState::shut_down) ? PeerState::shut_down
                                                                           : PeerState::crashed);
    } else if (wire.header.kind == FrameKind::throttle) {
      out.shared().throttled.store(wire.header.count != 0, std::memory_order_relaxed);
    } else if (inbound_.has_room(1, wire.bytes)) {
      inbound_.push(wire.header, received_.data() + parsed_ + sizeof wire, wire.bytes);
      delivered = true;
    } else {
      waits_for_room_ = true;
      break;
    }
    parsed_ += sizeof wire + wire.bytes;
  }
  return delivered;
}

void TcpConnection::end(PeerState fate) { state_.store(fate, std::memory_order_release); }

// Keepalives alone are not enough: they pause while data waits for its acknowledgement.
void TcpConnection::check_pulse() {
  const std::lock_guard lock(mutex_);
  tcp_info info{};
  socklen_t size = sizeof info;
  if (state() != PeerState::alive ||
      getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0)
    return;
  const bool heard = info.tcpi_segs_in == 0 || info.tcpi_segs_in != segments_seen_;
  segments_seen_ = info.tcpi_segs_in;
  // While we take nothing in, the peer's kernel has reason to be quiet.
  silent_checks_ = heard || waits_for_room_ ? 0 : silent_checks_ + 1;
  if (silent_checks_ >= kSilentPulses) end(PeerState::unreachable);
}

TcpPump::TcpPump(std::vector<std::shared_ptr<TcpConnection>> links)
    : links_(std::move(links)),
      events_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)) {
  const auto watch = [&](int fd, uint32_t events, TcpConnection* link) {
    epoll_event event{events, {link}};
    if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, fd, &event) != 0) fail_system("watch a connection");
  };
  if (!events_ || !stop_) fail_system("watch connections");
  watch(stop_.get(), EPOLLIN, nullptr);
  for (const auto& link : links_) {
    tune(link->socket());
    watch(link->socket(), EPOLLIN | EPOLLOUT | EPOLLET, link.get());
  }
  thread_ = start_thread("mesh-links", [this] { run(); });
}

TcpPump::~TcpPump() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void TcpPump::run() {
  for (Instant next_pulse = Clock::now() + kPulse;;) {
    epoll_event events[64];
    const int count = epoll_wait(events_.get(), events, std::size(events),
                                 std::max<int>(0, (next_pulse - Clock::now()) / 1ms + 1));
    for (int i = 0; i < count; ++i) {
      if (!events[i].data.ptr) return;
      static_cast<TcpConnection*>(events[i].data.ptr)->pump();
    }
    if (const Instant now = Clock::now(); now >= next_pulse) {
      next_pulse = now + kPulse;
      for (const auto& link : links_) link->check_pulse();
    }
  }
}

}  // namespace mesh
