#pragma once

#include "p2p/peer.h"

namespace mesh {

class Protocol;

// Drives the pipes that carry payloads from GPU to GPU. Matching, order and errors are those of any
// rendezvous. It is used under the engine's lock.
class GpuMessages {
 public:
  GpuMessages(Protocol& protocol, GpuAccess& gpu, const Tuning& tuning)
      : protocol_(protocol), gpu_(gpu), tuning_(tuning) {}

  void send(Request& request, Peer& peer);
  // Handles a peer's `piece`, `pipe` or `broken`.
  void on_frame(Peer& peer, const Frame& frame);

  // Returns whether anything moved.
  bool progress() { return !gpu_.linked_ranks.empty() && progress_pipes(); }
  bool busy() const { return !gpu_.linked_ranks.empty() && has_busy_pipe(); }
  // Has the next progress() break each pipe with a send under way. Returns whether there is one.
  bool void_sends(const Error& reason);
  // Fails what is left in all pipes.
  void close(const Error& reason);

 private:
  bool progress_pipes();
  bool has_busy_pipe() const;
  bool take_pieces(Peer& peer);
  void break_pipe(Peer& peer, const Error& error, bool tell_peer);

  Protocol& protocol_;
  GpuAccess& gpu_;
  const Tuning& tuning_;
};

}  // namespace mesh
