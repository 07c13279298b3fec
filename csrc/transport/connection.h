#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "transport/bounce_buffers.h"

namespace mesh {

enum class PeerState : uint32_t {
  alive,
  shut_down,
  crashed,  // Shut down on its way out from an uncaught exception.
  died,
  unreachable,  // Its host stopped answering.
  garbled,      // It sent what makes no sense.
};

constexpr bool is_death(PeerState fate) { return fate > PeerState::shut_down; }

// Copies straight between this process's memory and a peer's.
class DirectAccess {
 public:
  virtual Location locate(Block own) const = 0;
  // Whether a buffer at this location, ours or the peer's, can be copied by the other side.
  virtual bool reaches(const Location& location) const = 0;
  // Maps a buffer of the peer's, if it lies in shared memory. Throws if that is impossible.
  virtual void map(const Location& /*location*/, size_t /*bytes*/) {}
  // These return 0 or an errno, which is ESRCH if the peer is gone.
  virtual int read(const Location& from, size_t offset, Block to) = 0;
  virtual int write(const Location& to, size_t offset, Block from) = 0;

 protected:
  ~DirectAccess() = default;
};

// Another rank, as a transport presents it.
class Peer {
 public:
  virtual ~Peer() = default;

  // Tells the peer that one of the rings has changed.
  virtual void wake() = 0;
  // Once this is no longer `alive`, all that the peer sent is in `in`. May make a system call.
  virtual PeerState state() = 0;
  // Tells the peer that this rank is leaving, and how.
  virtual void hang_up(PeerState own_state) = 0;

  // Whether what was sent no longer depends on this process.
  virtual bool flushed() { return true; }

  // Asks the peer to send offers in place of payloads, or lets it go on.
  void throttle(bool on) {
    in.shared().throttled.store(on, std::memory_order_relaxed);
    wake();
  }

  RingWriter out;
  RingReader in;
  BounceBuffers bounce_buffers;  // None on a link.
  // What is in `out` would be lost with this process, so a send lasts until it has been read.
  bool remote = false;
  std::atomic<bool> cut_off{false};  // Nothing more is read from `in`.
  DirectAccess* direct = nullptr;    // Null where there is none.
};

using Peers = std::vector<std::shared_ptr<Peer>>;  // By global rank; null for this rank.

}  // namespace mesh
