#include "p2p/protocol.h"

#include <algorithm>

namespace mesh {

Protocol::Protocol(int rank, int world_size, Poller& poller, const Settings& settings,
                   GpuAccess& gpu, Listener& listener)
    : inbox(settings, completions, gpu),
      gpu_messages(*this, gpu, settings.tuning),
      rank_(rank),
      poller_(poller),
      listener_(listener),
      context_{settings, completions, gpu, busy_outboxes_},
      by_rank_(world_size),
      is_dropped_(world_size) {}

Peer& Protocol::add(Connection& connection) {
  const auto rank = static_cast<int>(connection.peer_id());
  std::unique_ptr<Peer>& peer = by_rank_[rank];
  if (!peer) {
    peer = std::make_unique<Peer>(rank, connection.shared_from_this(), context_);
    peers_.push_back(peer.get());
    if (is_dropped_[rank]) peer->outbox.close();
  }
  return *peer;
}

bool Protocol::cancel(Request& request, std::exception_ptr reason) {
  if (request.done()) return true;
  if (!request.is_send()) return inbox.cancel(request, std::move(reason));
  const std::shared_ptr<Request> asynchronous = request.self;
  if (Peer* peer = find(request.peer)) {
    peer->outbox.cancel(request, std::move(reason));
  } else {
    completions.finish(request, std::move(reason));
  }
  if (asynchronous && asynchronous->error()) {
    asynchronous->counts_as_undelivered = true;
    ++undelivered[asynchronous->peer];
  }
  return true;
}

std::vector<Request*> Protocol::requests() const {
  std::vector<Request*> all = inbox.posted().all();
  for (const Peer* peer : peers_) {
    for (const auto& [id, arrival] : peer->incomplete) {
      if (arrival->receive) all.push_back(arrival->receive);
    }
    const std::vector<Request*> sends = peer->outbox.sends();
    all.insert(all.end(), sends.begin(), sends.end());
  }
  return all;
}

bool Protocol::advance(bool take_in) {
  const uint64_t finished = completions.blocking_finished;
  bool moved = false;
  poller_.visit([&](Connection& connection) { on_readable(connection, true, moved); });
  if (!to_remove_.empty()) stop_polling_dropped();
  if (!busy_outboxes_.empty()) moved |= advance_outboxes();
  moved |= gpu_messages.progress();
  if (completions.blocking_finished != finished) return true;
  if (take_in && inbox.has_announced()) moved |= inbox.take_in();
  return inbox.progress() || moved;
}

bool Protocol::drain_all() {
  bool moved = false;
  poller_.visit([&](Connection& connection) { on_readable(connection, false, moved); });
  stop_polling_dropped();
  return moved;
}

void Protocol::on_readable(Connection& connection, bool until_a_call_ends, bool& moved) {
  const uint64_t rank = connection.peer_id();
  if (rank >= by_rank_.size() || is_dropped_[rank] || rank == static_cast<uint64_t>(rank_))
      [[unlikely]]
    return to_remove_.push_back(connection.shared_from_this());
  moved |= read(by_rank_[rank] ? *by_rank_[rank] : add(connection), until_a_call_ends);
}

void Protocol::stop_polling_dropped() {
  for (auto& connection : std::exchange(to_remove_, {})) {
    poller_.remove(*connection);
    removed_.push_back(std::move(connection));  // A thread without the lock may be looking at it.
  }
}

bool Protocol::read(Peer& peer, bool until_a_call_ends) {
  Connection& connection = *peer.connection;
  if (is_dropped_[peer.rank] || !connection.is_established()) return false;
  const uint64_t finished = completions.blocking_finished;
  size_t frames = 0;
  try {
    // The bound keeps a fast sender from holding us here.
    while (frames < Ring::kSlots && connection.in.has_frame()) {
      const Frame frame = connection.in.front();
      dispatch(peer, frame);
      connection.in.pop(frame);
      ++frames;
      // The next message stays in the ring, from where the next receive copies it only once.
      if (until_a_call_ends && completions.blocking_finished != finished) break;
    }
  } catch (const ProtocolError&) {
    listener_.on_garbled(peer.rank);
    return true;
  }
  if (frames != 0) connection.announce_room();
  return frames != 0;
}

void Protocol::dispatch(Peer& peer, const Frame& frame) {
  switch (frame.header.kind) {
    case FrameKind::message:
    case FrameKind::more:
    case FrameKind::ready_to_send:
    case FrameKind::data:
    case FrameKind::placed:
    case FrameKind::withdraw: return inbox.on_frame(peer, frame);
    case FrameKind::bounced: {
      BounceBuffers& buffers = peer.connection->bounce_buffers;
      BounceBuffers::Piece piece;
      inbox.on_frame(peer, buffers.unpack(frame, piece));
      if (piece.ends_buffer) buffers.keep(piece);
      return;
    }
    case FrameKind::clear_to_send:
    case FrameKind::help:
    case FrameKind::finished: return peer.outbox.on_reply(frame);
    case FrameKind::piece:
    case FrameKind::pipe:
    case FrameKind::broken: return gpu_messages.on_frame(peer, frame);
    case FrameKind::scope: peer.scope = frame.header.count; return;
    default: return listener_.on_frame(peer.rank, frame);
  }
}

bool Protocol::advance_outboxes() {
  bool moved = false;
  for (size_t i = 0; i < busy_outboxes_.size();) {
    Outbox& outbox = *busy_outboxes_[i];
    moved |= outbox.progress();
    if (outbox.busy()) {
      ++i;
    } else {
      outbox.is_listed = false;
      busy_outboxes_[i] = busy_outboxes_.back();
      busy_outboxes_.pop_back();
    }
  }
  return moved;
}

bool Protocol::owes_frames() const {
  return std::ranges::any_of(busy_outboxes_, &Outbox::owes_frames);
}

void Protocol::drop(int rank) {
  is_dropped_[rank] = true;
  if (Peer* peer = find(rank)) {
    peer->outbox.close();
    inbox.drop_incomplete(*peer);
  }
}

}  // namespace mesh
