#include "transport/shm/shm_connection.h"

#include <poll.h>
#include <sys/uio.h>

#include <cerrno>

namespace mesh {

ShmConnection::ShmConnection(Connection connection, std::shared_ptr<Arena> own_heap,
                             std::shared_ptr<Arena::Allocation> own_state,
                             std::unique_ptr<Arena::Allocation> inbound_ring)
    : socket_(std::move(connection.socket)),
      arena_(std::move(connection.arena)),
      heap_(std::move(connection.heap)),
      pid_(connection.pid),
      state_(reinterpret_cast<RankState*>(
          arena_.at(round_down(connection.state_offset, kPage), sizeof(RankState)))),
      own_heap_(std::move(own_heap)),
      own_state_(std::move(own_state)),
      inbound_ring_(std::move(inbound_ring)) {
  direct = this;
}

bool ShmConnection::process_exists() const {
  pollfd lifeline{socket_.get(), POLLRDHUP, 0};
  return poll(&lifeline, 1, 0) <= 0;
}

// A pid is not given out again within a millisecond, so a burst of copies shares one system call.
bool ShmConnection::pid_is_the_peers() {
  const Instant now = Clock::now();
  if (now - seen_alive_.load(std::memory_order_relaxed) < 1ms) return true;
  if (!process_exists()) return false;
  seen_alive_.store(now, std::memory_order_relaxed);
  return true;
}

PeerState ShmConnection::state() {
  // In this order: a peer that shuts down states its fate before its socket closes.
  const bool exists = process_exists();
  const PeerState stated = state_->fate.load();
  return stated == PeerState::alive && !exists ? PeerState::died : stated;
}

void ShmConnection::hang_up(PeerState own_state) {
  reinterpret_cast<RankState*>(own_state_->block.data())->fate.store(own_state);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // Before our last look at the rings.
}

Location ShmConnection::locate(Block own) const {
  return {reinterpret_cast<uintptr_t>(own.data()),
          own_heap_->segment().find(own).value_or(Location::kPrivate)};
}

// Callers have claimed a chunk, so they need an errno, and no exception.
std::byte* ShmConnection::map_shared(const Location& location, size_t offset, size_t bytes) try {
  return heap_.at(location.heap_offset + offset, bytes);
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

bool ShmConnection::probe(uint64_t address, uint64_t expected) {
  // The word also proves the pid, which means another process if we are in different containers.
  uint64_t word = 0;
  const Block block = bytes_of(word);
  return transfer(false, address, block) == 0 && word == expected &&
         transfer(true, address, block) == 0;
}

}  // namespace mesh
