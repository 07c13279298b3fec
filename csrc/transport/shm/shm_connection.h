#pragma once

#include <sys/types.h>

#include "base/doorbell.h"
#include "diagnostics/status.h"
#include "memory/arena.h"
#include "transport/connection.h"

namespace mesh {

// What a rank shows to the other ranks of its host.
struct RankState {
  Doorbell doorbell;
  alignas(kCacheLine) std::atomic<PeerState> fate;
  RankStatus status;
};

// Another rank of this host.
class ShmConnection final : public Peer, public DirectAccess {
 public:
  struct Connection {
    Descriptor socket;  // Silent after the handshake. It closes when the peer's process ends.
    Descriptor arena;
    Descriptor heap;
    pid_t pid;
    uint64_t state_offset;
  };

  ShmConnection(Connection connection, std::shared_ptr<Arena> own_heap,
                std::shared_ptr<Arena::Allocation> own_state,
                std::unique_ptr<Arena::Allocation> inbound_ring);

  void wake() override { state_->doorbell.ring(); }
  PeerState state() override;
  void hang_up(PeerState own_state) override;

  Location locate(Block own) const override;
  bool reaches(const Location& location) const override {
    return location.shared() || copies_directly;
  }
  void map(const Location& location, size_t bytes) override {
    if (location.shared()) heap_.at(location.heap_offset, bytes);
  }
  int read(const Location& from, size_t offset, Block to) override;
  int write(const Location& to, size_t offset, Block from) override;

  // Whether the system lets us read and write this word of the peer's, and it holds `expected`.
  bool probe(uint64_t address, uint64_t expected);

  bool process_exists() const;
  int socket() const { return socket_.get(); }
  Doorbell& doorbell() const { return state_->doorbell; }
  RankStatus& status() const { return state_->status; }
  Segment& arena() { return arena_; }
  Segment& heap() { return heap_; }

  bool copies_directly = false;  // process_vm_readv and process_vm_writev work, in both directions.

 private:
  bool pid_is_the_peers();
  std::byte* map_shared(const Location& location, size_t offset, size_t bytes);
  int transfer(bool writing, uint64_t address, Block local);

  Descriptor socket_;
  Segment arena_;
  Segment heap_;
  pid_t pid_;
  std::atomic<Instant> seen_alive_{};
  RankState* state_;
  std::shared_ptr<Arena> own_heap_;
  std::shared_ptr<Arena::Allocation> own_state_;
  std::unique_ptr<Arena::Allocation> inbound_ring_;
};

}  // namespace mesh
