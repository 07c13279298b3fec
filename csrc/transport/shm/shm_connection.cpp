#include "transport/shm/shm_connection.h"

#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <random>

namespace mesh {
namespace {

// As a packet, this says nothing. It only makes the peer's endpoint look at the connection.
constexpr Notice kWakeUp{0, PeerState::alive};

// Peers read and write this word to find out whether the system lets them.
const uint64_t* probe_word() {
  static const uint64_t* const word =
      new uint64_t(uint64_t{std::random_device()()} << 32 | std::random_device()());
  return word;
}

}  // namespace

ShmConnection::ShmConnection(Descriptor socket, Options options,
                             std::shared_ptr<Signals> own_signals, std::shared_ptr<Arena> own_arena,
                             std::shared_ptr<Arena> own_heap)
    : SocketConnection(std::move(socket)),
      options_(options),
      own_signals_(std::move(own_signals)),
      own_arena_(std::move(own_arena)),
      own_heap_(std::move(own_heap)),
      outbound_file_(create_shared_file("mesh-ring", ring_bytes(options.ring_capacity))),
      outbound_(outbound_file_, ring_bytes(options.ring_capacity)) {
  local_ = this;
  out = RingWriter(outbound_.data(), options.ring_capacity);
}

size_t ShmConnection::ring_bytes(size_t capacity) const {
  const size_t buffers = BounceBuffers::kEach * BounceBuffers::bytes_for(capacity);
  return round_up(sizeof(Ring) + capacity + (options_.bounce_buffers ? buffers : 0), kPage);
}

void ShmConnection::greet(Hello hello) {
  hello.ring_capacity = out.capacity();
  hello.probe_address = reinterpret_cast<uintptr_t>(probe_word());
  hello.probe_value = *probe_word();
  hello.bucket = bucket_;
  hello.pid = getpid();
  hello_ = hello;
  retry_greeting();
}

bool ShmConnection::retry_greeting() {
  if (has_greeted_.load()) return true;
  errno = send_hello(write_socket(), hello_,
                     {outbound_file_.get(), own_arena_->segment().fd(), own_heap_->segment().fd()});
  // Linux limits the descriptors that a user has in transit, which many first calls can exceed.
  if (errno == ETOOMANYREFS) return false;
  // A peer that has gone meanwhile is noticed by reading.
  if (errno != 0 && errno != EPIPE && errno != ECONNRESET)
    fail_system("pass shared memory to a peer");
  outbound_file_ = {};
  has_greeted_.store(true);
  return true;
}

void ShmConnection::establish(IncomingHello& incoming) {
  const Hello& hello = incoming.hello;
  if (incoming.files.size() != kHelloFiles) errno = EMFILE, fail_system("receive shared memory");
  if (!std::has_single_bit(hello.ring_capacity) || hello.ring_capacity > (uint64_t{1} << 40))
    fail(Failure::other, "a peer's ring has an impossible size");
  inbound_ = Mapping(incoming.files[0], ring_bytes(hello.ring_capacity));
  peer_arena_ = Segment::of_peer(std::move(incoming.files[1]));
  peer_heap_ = Segment::of_peer(std::move(incoming.files[2]));
  peer_signals_ = reinterpret_cast<Signals*>(peer_arena_->at(0, sizeof(Signals)));
  peer_bucket_ = hello.bucket;
  pid_ = hello.pid;
  in = RingReader(inbound_.data(), hello.ring_capacity);
  if (options_.bounce_buffers && in.capacity() == out.capacity())
    bounce_buffers = BounceBuffers(out, in);
  may_access_peer_ = options_.direct_copy && probe(hello.probe_address, hello.probe_value);
  in.shared().reader_access.store(may_access_peer_ ? Ring::direct : Ring::shared_only);
  mark_established();
  wake();  // The peer may be waiting for that answer, or sleeping over frames that we wrote.
}

void ShmConnection::wake() {
  // Either the peer sees what we wrote before it sleeps, or we see that it sleeps.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!is_established()) [[unlikely]] {
    // A peer that has not had our hello yet will look at the ring when it does.
    if (out.shared().reader_access.load(std::memory_order_relaxed) != Ring::unknown)
      send_packet(kWakeUp);
    return;
  }
  peer_signals_->notify(out.shared(), peer_bucket_);
  const uint32_t sleep = peer_signals_->socket_sleeps.load(std::memory_order_relaxed);
  if (sleep % 2 != 0 && sleep_woken_.exchange(sleep, std::memory_order_relaxed) != sleep)
    send_packet(kWakeUp);
}

void ShmConnection::close(PeerState own_state) {
  out.shared().writer_state.store(own_state);
  // Our last look at the ring follows, so a late frame is seen by us, or our state by its writer.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  send_packet(kWakeUp);
}

// Returns false if the socket is full, or the hello is still to be sent. Either wakes the reader.
bool ShmConnection::send_packet(Notice notice) const {
  if (!has_greeted_.load()) return false;
  const uint64_t words[] = {notice.peer, static_cast<uint64_t>(notice.state)};
  return send(write_socket(), words, sizeof words, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0 ||
         errno != EAGAIN;
}

bool ShmConnection::send_notice(Notice notice) {
  pending_notices_.push_back(notice);
  return !on_pulse();
}

bool ShmConnection::on_pulse() {
  while (!pending_notices_.empty() && send_packet(pending_notices_.front()))
    pending_notices_.pop_front();
  return !pending_notices_.empty();
}

void ShmConnection::on_sockets_ready(OutOfBand& received, bool) {
  if (!is_established()) return;
  for (;;) {
    uint64_t words[2] = {};
    const ssize_t got = recv(read_socket(), words, sizeof words, MSG_DONTWAIT);
    // A reset is reported once, ahead of what the peer had sent before it.
    if (got < 0 && (errno == EINTR || errno == ECONNRESET)) continue;
    if (got < 0 && errno == EAGAIN) break;
    if (got <= 0) return end(PeerState::died);
    const auto state = static_cast<PeerState>(words[1]);
    if (concerns_others(state)) received.notices.push_back({words[0], state});
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  own_signals_->notify(in.shared(), bucket_);
}

bool ShmConnection::process_exists() const { return !has_hung_up(read_socket()); }

// A pid is not given out again within a millisecond, so a burst of copies shares one system call.
bool ShmConnection::pid_is_the_peers() {
  const Instant now = Clock::now();
  if (now - seen_alive_.load(std::memory_order_relaxed) < 1ms) return true;
  if (!process_exists()) return false;
  seen_alive_.store(now, std::memory_order_relaxed);
  return true;
}

Location ShmConnection::locate(Block own) const {
  return {reinterpret_cast<uintptr_t>(own.data()),
          own_heap_->segment().find(own).value_or(Location::kPrivate)};
}

// Callers have claimed a chunk, so they need an errno, and no exception.
std::byte* ShmConnection::map_shared(const Location& location, size_t offset, size_t bytes) try {
  return peer_heap_->at(location.heap_offset + offset, bytes);
} catch (const Error&) {
  return nullptr;
}

int ShmConnection::read(const Location& from, size_t offset, Block to) {
  if (to.empty()) return 0;
  if (from.shared()) {
    const std::byte* source = map_shared(from, offset, to.size());
    if (source) std::memcpy(to.data(), source, to.size());
    return source ? 0 : ENOMEM;
  }
  const int code = transfer(false, from.address + offset, to);
  // Had the peer ended, its pid might by now be a stranger's.
  return pid_is_the_peers() ? code : ESRCH;
}

int ShmConnection::write(const Location& to, size_t offset, Block from) {
  if (from.empty()) return 0;
  if (to.shared()) {
    std::byte* target = map_shared(to, offset, from.size());
    if (target) std::memcpy(target, from.data(), from.size());
    return target ? 0 : ENOMEM;
  }
  return pid_is_the_peers() ? transfer(true, to.address + offset, from) : ESRCH;
}

int ShmConnection::transfer(bool writing, uint64_t address, Block local) {
  // One call moves at most 2 GiB.
  while (!local.empty()) {
    const iovec here{local.data(), local.size()};
    const iovec there{reinterpret_cast<void*>(address), local.size()};
    const ssize_t moved =
        (writing ? process_vm_writev : process_vm_readv)(pid_, &here, 1, &there, 1, 0);
    if (moved <= 0) return moved < 0 ? errno : EFAULT;
    address += moved;
    local = local.subspan(moved);
  }
  return 0;
}

// Returns whether the system lets us read and write this word, and it holds `expected`.
bool ShmConnection::probe(uint64_t address, uint64_t expected) {
  // The word also proves the pid, which means another process if we are in different containers.
  uint64_t word = 0;
  const Block block = bytes_of(word);
  return transfer(false, address, block) == 0 && word == expected &&
         transfer(true, address, block) == 0;
}

}  // namespace mesh
