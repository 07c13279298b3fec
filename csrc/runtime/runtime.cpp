#include "runtime/runtime.h"

namespace mesh {

Runtime::Runtime(PeerTable& peers, const Settings& settings, GpuAccess& gpu)
    : peers(peers),
      protocol(rank(), peers.world().size(), peers.endpoint().poller(), settings, gpu, *this),
      membership(protocol, peers),
      cancellation(protocol) {}

Peer* Runtime::connect_first(int rank) {
  if (const auto connection = peers.connect(rank)) return &protocol.add(*connection);
  read_notices();
  return nullptr;
}

Peer* Runtime::try_connect(int other) try {
  return closed || other == rank() ? nullptr : connect(other);
} catch (const Error&) {
  // A notice that is lost in silence would leave the rank waiting for ever.
  peers.refuse(other);
  return nullptr;
}

bool Runtime::read_notices() {
  if (!has_notices()) return false;
  while (has_notices()) {
    const Notice notice = peers.notice(notices_read_.fetch_add(1, std::memory_order_relaxed));
    // Its last frames may be on a connection that we have not used yet.
    if (const auto connection = peers.endpoint().find(notice.peer)) protocol.add(*connection);
    on_gone(static_cast<int>(notice.peer), notice.state);
  }
  return true;
}

void Runtime::on_gone(int rank, PeerState state) {
  membership.on_gone(rank, state);
  cancellation.on_gone(rank);
}

void Runtime::add_connections() {
  for (const auto& connection : peers.endpoint().connections()) {
    const uint64_t peer = connection->peer_id();
    if (peer < peers.world().peers.size() && static_cast<int>(peer) != rank())
      protocol.add(*connection);
  }
}

void Runtime::drain_all() {
  add_connections();
  for (size_t i = 0; i < protocol.peers().size(); ++i) protocol.drain(*protocol.peers()[i]);
}

void Runtime::leave(const Group& group, std::shared_ptr<void> memory) {
  if (!closed) {
    for (const int rank : membership.first_to_tell(group)) try_connect(rank);
    protocol.drain_all();
  }
  membership.on_own_departure(group, std::move(memory));
  tell_new_peers();
}

void Runtime::tell_new_peers() {
  if (closed || !membership.has_untold_members()) return;
  add_connections();
  membership.tell_connected_members();
}

void Runtime::pass_on(const Error& error) {
  const int culprit = error.rank;
  if (error.failure != Failure::peer_died || culprit < 0 || culprit >= peers.world().size() ||
      culprit == rank() || closed || !membership.note_reported(culprit))
    return;
  // A program may take an orderly exit for the end of a stream, and go on to serve the others.
  const PeerState state = peers.state(culprit);
  const bool died = state != PeerState::shut_down && state != PeerState::vanished;
  add_connections();  // A rank that waits for this one has dialled it.
  for (Peer* peer : protocol.peers()) {
    if (peer->rank != culprit)
      peer->outbox.notify({.kind = FrameKind::failure_notice, .tag = culprit, .count = died});
  }
}

void Runtime::on_frame(int source, const Frame& frame) {
  const FrameHeader& header = frame.header;
  switch (header.kind) {
    case FrameKind::departure: {
      const auto departure = frame.payload_as<Departure>();
      if (departure.cause == Departure::cancelled)
        cancellation.note_abandoned(departure.scope, header.context);
      return membership.on_departure(header.context, source, departure);
    }
    case FrameKind::failure_notice:
      return membership.on_failure_notice(source, header.tag, header.count != 0);
    case FrameKind::late_ranks: return membership.on_late_ranks(source, frame);
    case FrameKind::scope_left:
    case FrameKind::name_count: return cancellation.on_frame(source, frame);
    default: throw ProtocolError("a frame has an unknown kind");
  }
}

}  // namespace mesh
