#include "p2p/gpu_messages.h"

#include <algorithm>

#include "p2p/protocol.h"

namespace mesh {
namespace {

struct Snapshot final : Attachment {
  std::unique_ptr<GpuBuffer> buffer;
};

// Returns a send of a copy, or null if the GPU has no room for that.
std::shared_ptr<Request> detach(const Request& request, GpuAccess& gpu) try {
  auto snapshot = std::make_unique<Snapshot>();
  snapshot->buffer = gpu.allocate(request.data.size());
  snapshot->buffer->copy_from(request.data, request.side);
  const Group& whole = *request.group;
  auto group = std::make_shared<const Group>(Group{whole.context, {whole.ranks[whole.me]}, 0});
  auto copy = std::make_shared<Request>(request.direction, *group, request.peer, request.tag,
                                        request.dtype, snapshot->buffer->block());
  copy->side = snapshot->buffer->stream_to(request.peer);
  copy->scope = request.scope;
  copy->held_group = std::move(group);
  copy->attachment = std::move(snapshot);
  return copy;
} catch (const Error&) {
  return nullptr;
}

bool is_busy(const Peer& peer) {
  return peer.outbox.busy_on_gpu() || !peer.pieces.empty() || peer.outbox.gpu.suspected;
}

}  // namespace

void GpuMessages::send(Request& request, Peer& peer) {
  Completions& completions = protocol_.completions;
  try {
    gpu_.has_sent.store(true);
    gpu_.require_valid_inputs();
    peer.outbox.open_pipe();
  } catch (const Error& error) {
    return completions.fail(request, error);
  }
  // A small send does not wait for its receiver. It leaves a copy, which goes on by itself.
  const bool is_small = request.data.size() <= tuning_.eager_bytes;
  const auto copy =
      is_small && completions.pending < Ring::kSlots ? detach(request, gpu_) : nullptr;
  if (!copy) return peer.outbox.send(request);
  copy->self = copy;
  ++completions.pending;
  peer.outbox.send(*copy);
  completions.finish(request);
}

void GpuMessages::on_frame(Peer& peer, const Frame& frame) {
  GpuLink& link = peer.outbox.gpu;
  if (link.failure) return;
  if (frame.header.kind == FrameKind::broken) {
    const std::string_view reason(reinterpret_cast<const char*>(frame.payload), frame.bytes);
    return break_pipe(peer, Error(Failure::other, concat("on rank ", peer.rank, ": ", reason)),
                      false);
  }
  if (!link.made) throw ProtocolError("a frame is for a pipe that was never opened");
  if (frame.header.kind == FrameKind::pipe) return link.made->on_frame(frame);
  const auto bytes = static_cast<size_t>(frame.header.tag);
  if (bytes == 0 || bytes > tuning_.gpu_piece_bytes)
    throw ProtocolError("a piece does not fit its pipe");
  link.made->expect(bytes);
  peer.pieces.emplace_back(frame.header.count, bytes);
}

bool GpuMessages::has_busy_pipe() const {
  return std::ranges::any_of(gpu_.linked_ranks,
                             [&](int rank) { return is_busy(*protocol_.find(rank)); });
}

bool GpuMessages::progress_pipes() {
  bool moved = false;
  // A receive that starts in here may add a pipe, so no iterator is kept.
  for (size_t i = 0; i < gpu_.linked_ranks.size(); ++i) {
    Peer& peer = *protocol_.find(gpu_.linked_ranks[i]);
    if (!is_busy(peer)) continue;
    auto& suspected = peer.outbox.gpu.suspected;
    if (suspected) {
      if (Clock::now() < suspected->second) continue;
      break_pipe(peer, std::exchange(suspected, std::nullopt)->first, true);
      moved = true;
      continue;
    }
    try {
      moved |= peer.outbox.progress_on_gpu();
      moved |= take_pieces(peer);
    } catch (const Error& error) {
      // NCCL can notice a death before mesh does, and the death is the better error.
      suspected.emplace(error, Clock::now() + (error.may_be_a_death ? 1s : 0s));
      moved = true;
    }
  }
  return moved;
}

bool GpuMessages::take_pieces(Peer& peer) {
  GpuPipe* pipe = peer.outbox.gpu.made.get();
  bool moved = false;
  for (; !peer.pieces.empty() && pipe->has_arrived(); moved = true) {
    const auto [id, bytes] = peer.pieces.front();
    peer.pieces.pop_front();
    const auto found = peer.incomplete.find(id);
    if (found == peer.incomplete.end()) {
      pipe->pop({}, nullptr);  // Its message has been withdrawn or discarded.
      continue;
    }
    const ArrivalPtr arrival = found->second;
    if (!arrival->on_gpu || bytes > arrival->bytes - arrival->received)
      fail(Failure::other, "a piece does not fit its message");
    pipe->pop(
        arrival->target.subspan(arrival->received, bytes),
        arrival->gpu_storage ? arrival->gpu_storage->stream_from(peer.rank) : arrival->stream);
    arrival->received += bytes;
    if (arrival->received == arrival->bytes) protocol_.inbox.complete(arrival);
  }
  return moved;
}

void GpuMessages::break_pipe(Peer& peer, const Error& error, bool tell_peer) {
  const bool has_died = is_death(peer.connection->state());
  const Error reason(
      has_died || error.failure == Failure::peer_died ? Failure::peer_died : Failure::other,
      concat("GPU messages between ranks ", protocol_.rank(), " and ", peer.rank,
             " have failed: ", has_died ? concat("rank ", peer.rank, " died") : error.what()),
      peer.rank);
  Outbox& outbox = peer.outbox;
  if (const std::string_view text = error.what(); tell_peer)
    outbox.notify({.kind = FrameKind::broken}, text.data(),
                  std::min(text.size(), Outbox::kLongestText));
  outbox.gpu.failure = reason;
  outbox.gpu.has_told_peer = tell_peer;
  outbox.gpu.made.reset();
  outbox.gpu.suspected.reset();
  peer.pieces.clear();
  std::vector<ArrivalPtr> piped;
  for (const auto& [id, arrival] : peer.incomplete) {
    if (arrival->rendezvous.copy == ReadyToSend::kOnGpu) piped.push_back(arrival);
  }
  for (const ArrivalPtr& arrival : piped) {
    arrival->loss = std::make_exception_ptr(reason);
    protocol_.inbox.mark_lost(*arrival);
  }
  for (Request* send : outbox.sends()) {
    if (send->side) protocol_.cancel(*send, reason);
  }
}

bool GpuMessages::void_sends(const Error& reason) {
  bool found = false;
  for (const int rank : gpu_.linked_ranks) {
    Peer& peer = *protocol_.find(rank);
    GpuLink& link = peer.outbox.gpu;
    const auto is_on_gpu = [](const Request* send) { return send->side.has_value(); };
    if (!link.made || peer.connection->state() != PeerState::alive ||
        (link.made->flushed() && std::ranges::none_of(peer.outbox.sends(), is_on_gpu)))
      continue;
    link.suspected.emplace(reason, Clock::now());
    found = true;
  }
  return found;
}

void GpuMessages::close(const Error& reason) {
  for (const int rank : gpu_.linked_ranks) {
    if (Peer& peer = *protocol_.find(rank); peer.outbox.gpu.made) break_pipe(peer, reason, false);
  }
}

}  // namespace mesh
