// Ends waits for a rank that is alive, but whose own call has failed: because it waited for a dead
// rank, or because its actor's endpoint raised.

#include <algorithm>
#include <utility>

#include "runtime/messenger_lock.h"

namespace mesh {

void Messenger::pass_on(const Error& error) {
  const int culprit = error.rank;
  if (error.failure != Failure::peer_died || culprit < 0 || culprit >= std::ssize(peers_) ||
      culprit == rank_ || inherited())
    return;
  const Lock lock(*this);
  if (closed_ || !passed_on_.insert(culprit).second) return;
  membership_.note_told(culprit);
  // A program may take an orderly exit for the end of a stream, and go on to serve the others.
  const bool died = peers_[culprit]->state() != PeerState::shut_down;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank] && rank != culprit && membership_.state(rank) == PeerState::alive)
      outboxes_[rank]->notify({.kind = FrameKind::blame, .tag = culprit, .count = died});
  }
}

void Messenger::on_blame(int source, const FrameHeader& header) {
  if (header.tag < 0 || header.tag >= std::ssize(peers_))
    throw ProtocolError("a frame blames a rank that does not exist");
  membership_.note_blame(source, header.tag, header.count != 0);
  const auto is_repeat = [&](const Blame& b) {
    return b.rank == source && b.culprit == header.tag;
  };
  if (header.count == 0 || std::ranges::any_of(blames_, is_repeat)) return;
  blames_.push_back({source, header.tag, Clock::now()});
  has_setbacks_.store(true, std::memory_order_relaxed);
}

void Messenger::throw_if_set_back(const Awaiting& awaiting, Instant started) {
  Lock lock(*this);
  lock.changed = false;
  const auto stuck = [&](int rank) {
    return concat("rank ", rank_, " cannot finish ", awaiting.call, ": rank ", rank, " ");
  };
  for (const int rank : awaiting.ranks) {
    if (const auto excuse = excuses_.find({current_call(), rank}); excuse != excuses_.end()) {
      Error error(Failure::other, stuck(rank) + excuse->second, rank);
      error.is_setback = true;
      throw error;
    }
  }
  if (awaiting.needs != Awaiting::all) return;
  // A wait that began after the other rank had raised, or after this one had, is the survivors'.
  for (const Blame& blame : blames_) {
    if (blame.heard > started && !membership_.was_told(blame.culprit) &&
        std::ranges::count(awaiting.ranks, blame.rank) != 0) {
      throw Error(Failure::peer_died,
                  concat(stuck(blame.rank), "was waiting for rank ", blame.culprit, ", which died"),
                  blame.culprit);
    }
  }
}

void Messenger::excuse(Excuses reasons) {
  const Lock lock(*this);
  excuses_ = std::move(reasons);
  has_setbacks_.store(!excuses_.empty() || !blames_.empty(), std::memory_order_relaxed);
}

void Messenger::cancel_call(uint16_t call) {
  cancel_all([&](const Request& request) { return request.call == call && !is_step(request.tag); },
             "the endpoint that started it failed");
}

void Messenger::forget_call(uint16_t call, std::span<const Group* const> renewed) {
  const Lock lock(*this);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank] && !closed_ && membership_.state(rank) == PeerState::alive)
      drain(rank, Drain::all);
  }
  inbox_.drop_unreceived([&](const FrameHeader& h) { return !is_step(h.tag) && h.call == call; });
  for (const Group* group : renewed) {
    // By their number, since a member that was quicker may have sent the first new step already.
    inbox_.drop_unreceived([&](const FrameHeader& h) {
      return is_step(h.tag) && h.context == group->context && h.call == group->renewals;
    });
    ++group->renewals;
    membership_.forget_abandonment(group->context);
  }
}

}  // namespace mesh
