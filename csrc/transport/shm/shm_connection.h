#pragma once

#include <sys/types.h>

#include <mutex>

#include "memory/arena.h"
#include "memory/mapping.h"
#include "transport/poller.h"
#include "transport/socket_connection.h"

namespace mesh {

// A connection to another process of this host.
//
// Each side makes the ring that it writes, and passes it with its hello, beside its arena and its
// heap. After that the Unix socket carries only wake-ups and notices, and its closing is the sign
// of death. Unlike a pidfd, that works in every sandbox.
class ShmConnection final : public SocketConnection {
 public:
  struct Options {
    size_t ring_capacity;
    bool bounce_buffers;
    bool direct_copy;
  };

  ShmConnection(Descriptor socket, Options options, std::shared_ptr<Signals> own_signals,
                std::shared_ptr<Arena> own_arena, std::shared_ptr<Arena> own_heap);

  void wake() override;
  void close(PeerState own_state) override;

  bool is_flushed() override { return has_greeted_.load() || state() != PeerState::alive; }

  void greet(Hello hello) override;
  // This lets go of what a hello would have carried.
  void abandon_greeting() override { outbound_file_ = {}, has_greeted_.store(true); }
  bool retry_greeting() override;
  void establish(IncomingHello& incoming) override;
  void on_sockets_ready(OutOfBand& received, bool until_empty) override;
  bool send_notice(Notice notice) override;
  bool on_pulse() override;

  // Where the peer finds a buffer of ours.
  Location locate(Block own) const;

  // The rest needs an established connection.

  Doorbell& doorbell() const { return peer_signals_->doorbell; }
  Segment& arena() const { return *peer_arena_; }
  Segment& heap() const { return *peer_heap_; }
  bool process_exists() const;

  // Whether process_vm_readv and process_vm_writev work, in both directions.
  bool copies_directly() const {
    return may_access_peer_ &&
           out.shared().reader_access.load(std::memory_order_relaxed) == Ring::direct;
  }
  // Whether a buffer at this location, ours or the peer's, can be copied by the other side.
  bool reaches(const Location& location) const { return location.shared() || copies_directly(); }
  // Maps a buffer of the peer's, if it lies in shared memory. Throws if that is impossible.
  void map(const Location& location, size_t bytes) const {
    if (location.shared()) peer_heap_->at(location.heap_offset, bytes);
  }
  // These return 0 or an errno, which is ESRCH if the peer is gone.
  int read(const Location& from, size_t offset, Block to);
  int write(const Location& to, size_t offset, Block from);

 private:
  size_t ring_bytes(size_t capacity) const;
  bool send_packet(Notice notice) const;
  bool probe(uint64_t address, uint64_t expected);
  bool pid_is_the_peers();
  std::byte* map_shared(const Location& location, size_t offset, size_t bytes);
  int transfer(bool writing, uint64_t address, Block local);

  const Options options_;
  const std::shared_ptr<Signals> own_signals_;
  const std::shared_ptr<Arena> own_arena_, own_heap_;
  Descriptor outbound_file_;  // It is closed once the hello has taken it to the peer.
  Mapping outbound_, inbound_;
  Hello hello_;
  std::atomic<bool> has_greeted_{false};
  std::deque<Notice> pending_notices_;  // The endpoint's lock guards these.
  std::atomic<uint32_t> sleep_woken_{0};

  Signals* peer_signals_ = nullptr;
  uint32_t peer_bucket_ = 0;
  std::shared_ptr<Segment> peer_arena_, peer_heap_;
  pid_t pid_ = 0;
  bool may_access_peer_ = false;
  std::atomic<Instant> seen_alive_{};
};

}  // namespace mesh
