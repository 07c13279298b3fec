#pragma once

#include "diagnostics/monitor.h"
#include "runtime/cancellation.h"
#include "runtime/membership.h"
#include "transport/peer_table.h"

namespace mesh {

// All that the engine's lock guards, and how its parts hear of the peer table's news. Progress has
// that lock.
class Runtime final : Protocol::Listener {
 public:
  Runtime(PeerTable& peers, const Settings& settings, GpuAccess& gpu);

  int rank() const { return peers.world().rank; }

  // Connects the rank if need be. Returns null if it is gone, which the membership then knows too.
  // Throws if this process has no descriptors left.
  Peer* connect(int rank) {
    Peer* peer = protocol.find(rank);
    if (!peer) [[unlikely]]
      peer = connect_first(rank);
    return membership.state(rank) == PeerState::alive ? peer : nullptr;
  }
  // This is for sending a notice. If the rank cannot be dialled, it is treated as gone.
  Peer* try_connect(int rank);

  // This needs no lock.
  bool has_notices() const {
    return peers.notice_count() != notices_read_.load(std::memory_order_relaxed);
  }
  // Acts on the ranks that the peer table has found gone. Returns whether there were any.
  bool read_notices();
  // Reads all that has come, from connections that are still new too.
  void drain_all();

  // Tells the group that this rank has destroyed it. Membership says how.
  void leave(const Group& group, std::shared_ptr<void> memory);
  // Tells the members that have connected since.
  void tell_new_peers();

  // Tells the connected ranks that a call has raised this error, if a rank's end caused it.
  void pass_on(const Error& error);

  PeerTable& peers;
  Protocol protocol;
  Membership membership;
  Cancellation cancellation;
  bool closed = false;

 private:
  void on_frame(int source, const Frame& frame) override;
  void on_garbled(int source) override { on_gone(source, PeerState::garbled); }
  void on_gone(int rank, PeerState state);
  Peer* connect_first(int rank);
  void add_connections();

  std::atomic<size_t> notices_read_{0};
};

}  // namespace mesh
