#include "transport/shm/channel.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>

#include "memory/arena.h"

namespace mesh {
namespace {

constexpr size_t kChannelCapacity = 8 * Channel::kLongestLetter;
constexpr size_t kChannelRingBytes = sizeof(Ring) + kChannelCapacity;

Descriptor make_rings_file() {
  const auto arena = std::make_shared<Arena>("mesh-channel");
  arena->keep_contents();
  arena->allocate(2 * kChannelRingBytes);  // At the start of the file.
  Descriptor file(fcntl(arena->segment().fd(), F_DUPFD_CLOEXEC, 0));
  if (!file) fail_system("create a channel");
  return file;
}

}  // namespace

Channel::Channel(Descriptor socket) : socket_(std::move(socket)), rings_(make_rings_file()) {
  attach(0);
}

Channel::Channel(Descriptor socket, Descriptor rings_file)
    : socket_(std::move(socket)), rings_(std::move(rings_file)) {
  attach(1);
}

void Channel::attach(int own_side) {
  std::byte* both = rings_.at(0, 2 * kChannelRingBytes);
  out_ = RingWriter(both + own_side * kChannelRingBytes, kChannelCapacity);
  in_ = RingReader(both + (1 - own_side) * kChannelRingBytes, kChannelCapacity);
}

void Channel::wake() const {
  // A full socket has woken its reader already, and a closed one is noticed by reading.
  send(socket_.get(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool Channel::try_post(std::span<const std::byte> letter) {
  if (letter.size() > kLongestLetter) fail(Failure::bad_value, "a letter is too long");
  if (!out_.has_room(1, letter.size())) return false;
  out_.push({.kind = FrameKind::message, .tag = sched_getcpu()}, letter.data(), letter.size());
  // Pairs with the fence in set_asleep(): we see the flag, or the reader sees the letter.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::atomic<bool>& asleep = out_.shared().reader_asleep;
  if (asleep.load(std::memory_order_relaxed) && asleep.exchange(false, std::memory_order_relaxed))
    wake();
  out_.shared().reader_bell.ring_after_fence();
  return true;
}

void Channel::pop() {
  const Frame frame = in_.front();
  peer_core_ = frame.header.tag;
  in_.pop(frame);
  if (in_.take_waiting_writer()) wake();
}

void Channel::set_asleep(bool asleep) {
  in_.shared().reader_asleep.store(asleep, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

bool Channel::shares_core() const { return peer_core_ == sched_getcpu(); }

void Channel::nap(Duration longest) {
  Doorbell& bell = in_.shared().reader_bell;
  const uint32_t armed = bell.arm();
  if (!has_letter()) bell.sleep(armed, longest);
}

Block Channel::in_peer_heap(uint64_t offset, size_t bytes) {
  if (!peer_heap_) fail(Failure::other, "a letter points into memory that was never shared");
  return {peer_heap_->at(offset, bytes), bytes};
}

bool await_letters(std::span<const std::shared_ptr<Channel>> channels, size_t count,
                   Duration longest) {
  const Instant end = Clock::now() + longest;
  const auto arrived = [&] { return std::ranges::count_if(channels, &Channel::has_letter); };
  for (bool has_yielded = false; static_cast<size_t>(arrived()) < count; has_yielded = true) {
    const Duration left = end - Clock::now();
    if (left <= 0ns) return false;
    // A fair scheduler gives a thread that keeps yielding as much of a core as the peer it awaits.
    if (has_yielded && channels.size() == 1 && channels[0]->shares_core()) {
      channels[0]->nap(left);
    } else {
      sched_yield();
    }
  }
  return true;
}

}  // namespace mesh
