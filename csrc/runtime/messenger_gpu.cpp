// What the messenger does for payloads on a GPU.

#include "runtime/messenger_lock.h"

namespace mesh {
namespace {

struct Snapshot final : Attachment {
  std::unique_ptr<GpuBuffer> buffer;
};

// Null if the GPU has no room for the copy.
std::shared_ptr<Request> detach(const Request& request, GpuAccess& gpu) try {
  auto snapshot = std::make_unique<Snapshot>();
  snapshot->buffer = gpu.allocate(request.data.size());
  snapshot->buffer->copy_from(request.data, request.side);
  const Group& whole = *request.group;
  auto group = std::make_shared<const Group>(Group{whole.context, {whole.ranks[whole.me]}, 0});
  auto copy = std::make_shared<Request>(request.direction, *group, request.peer, request.tag,
                                        request.dtype, snapshot->buffer->block());
  copy->side = snapshot->buffer->outgoing_stream();
  copy->call = request.call;
  copy->held_group = std::move(group);
  copy->attachment = std::move(snapshot);
  return copy;
} catch (const Error&) {
  return nullptr;
}

}  // namespace

void Messenger::send_from_gpu(Request& request, Outbox& outbox) {
  try {
    outbox.open_pipe();
  } catch (const Error& error) {
    return completions_.fail(request, error);
  }
  // A small send does not wait for its receiver. It leaves a copy, which goes on by itself.
  const bool is_small = request.data.size() <= settings_.tuning.eager_bytes;
  const auto copy =
      is_small && completions_.pending < Ring::kSlots ? detach(request, *gpu_) : nullptr;
  if (!copy) return outbox.send(request);
  copy->self = copy;
  ++completions_.pending;
  outbox.send(*copy);
  completions_.finish(request);
}

bool Messenger::advance_on_gpu() {
  bool moved = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!peers_[rank] || !(outboxes_[rank]->busy_on_gpu() || inbox_.busy_on_gpu(rank))) continue;
    try {
      moved |= outboxes_[rank]->progress_on_gpu();
      moved |= inbox_.progress_on_gpu(rank);
    } catch (const Error& error) {
      break_pipe(rank, error, true);
      moved = true;
    }
  }
  return moved;
}

bool Messenger::busy_on_gpu() const {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank] && (outboxes_[rank]->busy_on_gpu() || inbox_.busy_on_gpu(rank))) return true;
  }
  return false;
}

void Messenger::on_pipe_frame(int source, const Frame& frame) {
  GpuLine& line = outboxes_[source]->gpu;
  if (line.failure) return;
  if (frame.header.kind == FrameKind::broken) {
    const std::string_view reason(reinterpret_cast<const char*>(frame.payload), frame.bytes);
    return break_pipe(source, Error(Failure::other, concat("on rank ", source, ": ", reason)),
                      false);
  }
  if (!line.made) throw ProtocolError("a frame is for a pipe that was never opened");
  line.made->on_frame(frame);
}

void Messenger::break_pipe(int rank, const Error& error, bool tell_peer) {
  const Error cause = explain(error, {&rank, 1});
  const Error reason(
      cause.failure == Failure::peer_died ? cause.failure : Failure::other,
      concat("GPU messages between ranks ", rank_, " and ", rank, " have failed: ", cause.what()),
      rank);
  Outbox& outbox = *outboxes_[rank];
  // Before the withdrawals, which would tell the peer to wait for another message.
  if (const std::string_view text = error.what(); tell_peer)
    outbox.notify({.kind = FrameKind::broken}, text.data(),
                  std::min(text.size(), Outbox::kLongestNotice));
  outbox.gpu.failure = reason;
  outbox.gpu.made.reset();
  inbox_.drop_piped_from(rank, reason);
  for (Request* send : outbox.sends()) {
    if (send->side) cancel_locked(*send, std::make_exception_ptr(reason));
  }
}

Error Messenger::explain(const Error& error, std::span<const int> ranks) const {
  const Instant end = Clock::now() + (error.may_be_a_death ? 1s : 0s);
  for (;; std::this_thread::sleep_for(5ms)) {
    for (const int rank : ranks) {
      if (has_died(rank)) return Error(Failure::peer_died, concat("rank ", rank, " died"), rank);
    }
    if (Clock::now() >= end) return error;
  }
}

std::optional<Error> Messenger::trouble(const Group& group, const Signature& call) {
  for (const int rank : group.ranks) {
    if (!has_died(rank)) continue;
    return Error(Failure::peer_died,
                 concat("rank ", rank, " died before ", describe(call, group), " had finished"),
                 rank);
  }
  if (!mutex_.try_lock()) return std::nullopt;
  Lock lock(*this, std::adopt_lock);
  lock.changed = false;
  for (const int rank : group.ranks) {
    if (rank != rank_ && !closed_ && membership_.state(rank) == PeerState::alive)
      lock.changed |= drain(rank, Drain::all);
  }
  return membership_.abandonment(group, describe(call, group));
}

}  // namespace mesh
