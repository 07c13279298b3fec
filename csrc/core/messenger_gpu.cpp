// What the messenger does for payloads on a GPU.

#include "core/messenger_lock.h"

namespace mesh {
namespace {

struct Snapshot final : Attachment {
  std::unique_ptr<GpuBuffer> buffer;
};

}  // namespace

void Messenger::send_from_gpu(Request& request, Outbox& outbox) {
  std::shared_ptr<Request> detached;
  try {
    outbox.open_pipe();
    // A small send does not wait for its receiver. It leaves a copy, which goes on by itself.
    if (request.data.size() <= settings_.tuning.eager_bytes &&
        completions_.pending < Ring::kSlots) {
      auto snapshot = std::make_unique<Snapshot>();
      snapshot->buffer = gpu_->allocate(request.data.size());
      snapshot->buffer->copy_from(request.data, request.side);
      auto group = std::make_shared<const Group>(Group{request.group->context, {rank_}, 0});
      detached = std::make_shared<Request>(request.direction, *group, request.peer, request.tag,
                                           request.dtype, snapshot->buffer->block());
      detached->side = snapshot->buffer->outgoing_stream();
      detached->call = request.call;
      detached->held_group = std::move(group);
      detached->attachment = std::move(snapshot);
    }
  } catch (const Error& error) {
    return completions_.fail(request, error);
  }
  if (!detached) return outbox.send(request);
  detached->self = detached;
  ++completions_.pending;
  outbox.send(*detached);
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
  // NCCL notices a death too, and perhaps first. The name of the rank is the better error.
  const bool died = has_died(rank);
  const Error reason(died ? Failure::peer_died : Failure::other,
                     concat("GPU messages between ranks ", rank_, " and ", rank,
                            " have failed: ", died ? concat("rank ", rank, " died") : error.what()),
                     rank);
  Outbox& outbox = *outboxes_[rank];
  outbox.gpu.failure = reason;
  outbox.gpu.made.reset();
  inbox_.drop_piped_from(rank, reason);
  for (Request* send : outbox.sends()) {
    if (send->side) cancel_locked(*send, std::make_exception_ptr(reason));
  }
  if (!tell_peer) return;
  const std::string_view text = error.what();
  outbox.notify({.kind = FrameKind::broken}, text.data(),
                std::min(text.size(), Outbox::kLongestNotice));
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
  lock.changed = !closed_ && advance(false);
  return roster_.abandonment(group, describe(call, group));
}

}  // namespace mesh
