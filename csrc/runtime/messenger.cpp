#include "runtime/messenger.h"

#include <algorithm>
#include <utility>

#include "runtime/messenger_lock.h"

namespace mesh {

Messenger::Messenger(int rank, Peers peers, std::shared_ptr<Doorbell> doorbell,
                     std::map<int, RankStatus*> statuses, const Settings& settings,
                     std::shared_ptr<GpuAccess> gpu)
    : rank_(rank),
      settings_(settings),
      peers_(std::move(peers)),
      doorbell_(std::move(doorbell)),
      gpu_(std::move(gpu)),
      monitor_(rank, std::move(statuses), settings.warn_after),
      outboxes_(peers_.size()),
      inbox_(peers_, outboxes_, settings_, completions_, *gpu_),
      membership_(peers_.size()),
      undelivered_(peers_.size()),
      progress_thread_([this] { return background_step(); }) {
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    if (peers_[peer])
      outboxes_[peer] = std::make_unique<Outbox>(*peers_[peer], settings_.tuning, completions_,
                                                 GpuLine(*gpu_, static_cast<int>(peer)));
  }
}

void Messenger::fail_inherited() {
  fail(Failure::other,
       "a forked child, such as a DataLoader worker, cannot use its parent's mesh connections. "
       "Communicate from the process that called init()");
}

void Messenger::run(Caller& caller, Request& request, Request* second) {
  caller.before_copy(request.data.size() + (second ? second->data.size() : 0));
  const auto ended = [&] { return request.done() && (!second || second->done()); };
  const auto cancel_both = [&](std::exception_ptr reason) {
    caller.release();
    cancel(request, reason);
    if (second) cancel(*second, reason);
  };
  const auto abandon = [&] {
    cancel_both(std::current_exception());
    // A caller that gets an error will never learn that its receive went through.
    Request& last = second ? *second : request;
    if (!last.is_send() && last.done() && !last.error()) put_back(last);
  };
  request.has_timeout = caller.has_timeout();
  if (second) second->has_timeout = caller.has_timeout();
  try {
    {
      const Lock lock(*this, &caller);
      post(request);
      if (second) post(*second);
    }
    if (!ended() && !wait(caller, request, second)) {
      const Request& late = second && request.done() ? *second : request;
      cancel_both(std::make_exception_ptr(timeout_error(late, caller.timeout())));
    }
    request.rethrow();
    if (second) second->rethrow();
  } catch (const Error& error) {
    abandon();
    if (request.peer != kAnySource && (!second || second->peer != kAnySource)) pass_on(error);
    if (!second || !request.done() || request.error()) throw;
    Error half_done = error;
    static_cast<std::runtime_error&>(half_done) = std::runtime_error(concat(
        error.what(), ". The send to rank ", request.peer, " went through; do not repeat it"));
    throw half_done;
  } catch (...) {
    abandon();
    throw;
  }
}

void Messenger::put_back(Request& receive) try {
  const Lock lock(*this);
  inbox_.put_back(receive);
} catch (const Error& error) {
  fail(error.failure, error.what(), "; the message of ", receive.describe(), " is lost");
}

void Messenger::count_undelivered(Request& send) {
  send.counts_as_undelivered = true;
  ++undelivered_[send.peer];
}

void Messenger::note_reported(Request& send) {
  const Lock lock(*this);
  if (std::exchange(send.counts_as_undelivered, false)) --undelivered_[send.peer];
}

bool Messenger::wait(Caller& caller, const Request& request, const Request* second) {
  const auto describe = [&] {
    const Request& late = second && request.done() ? *second : request;
    if (late.peer != kAnySource) return Awaiting{late.describe(), {late.peer}};
    Awaiting awaiting{late.describe(), late.group->ranks, Awaiting::any};
    std::erase_if(awaiting.ranks,
                  [&](int rank) { return rank == rank_ || is_absent(*late.group, rank); });
    return awaiting;
  };
  return wait(
      caller, [&] { return request.done() && (!second || second->done()); }, [] {}, describe);
}

Error Messenger::timeout_error(const Request& request, Duration timeout) const {
  const int peer = request.peer;
  return Error(
      Failure::timeout,
      concat("rank ", rank_, " timed out after ", to_seconds(timeout), " s in ", request.describe(),
             ", waiting for ", peer == kAnySource ? "any rank" : concat("rank ", peer),
             request.is_send() ? " to receive" : " to send",
             ". Check that it makes the matching call, with the same group and tag, or raise the "
             "timeout",
             monitor_.describe({&peer, 1})),
      peer);
}

void Messenger::start(Caller& caller, const std::shared_ptr<Request>& request,
                      std::shared_ptr<const Group> group) {
  if (request->peer == rank_ || !request->is_send()) caller.before_copy(request->data.size());
  request->held_group = std::move(group);
  request->messenger = weak_from_this();
  if (caller.has_timeout()) {
    request->has_timeout = true;
    request->timeout = caller.timeout();
    request->deadline = deadline_after(caller.timeout(), Clock::now());
  }
  {
    const Lock lock(*this, &caller);
    if (completions_.pending >= kMostPending) {
      fail(Failure::other, "rank ", rank_, " has ", kMostPending,
           " isend and irecv calls under way, which is the limit. Wait for some of them first");
    }
    has_deadlines_ |= caller.has_timeout();
    request->self = request;
    ++completions_.pending;
    post(*request);
    // Most small sends end here, and then need no other thread.
    if (request->done()) std::erase(completions_.unsettled, request);
  }
  if (request->done()) request->settle();
}

void Messenger::post(Request& request) {
  request.call = is_step(request.tag) ? request.group->renewals : current_call();
  if (!is_step(request.tag))
    monitor_.own().note_call(request.is_send() ? RankStatus::kSend : RankStatus::kReceive,
                             request.peer, request.data.size());
  if (closed_) return completions_.fail(request, Error(Failure::other, "mesh has been shut down"));
  if (request.group->left)
    return completions_.fail(request, Error(Failure::other, "this group has been destroyed"));
  if (!request.is_send()) {
    inbox_.receive(request);
    if (!membership_.complete()) fail_hopeless_receives();
    return;
  }
  if (request.peer == rank_) {
    try {
      inbox_.deliver_own(request);
    } catch (const Error& error) {
      return completions_.fail(request, error);
    }
    return completions_.finish(request);
  }
  Outbox& outbox = *outboxes_[request.peer];
  if (!membership_.complete() && membership_.is_absent(request.group->context, request.peer)) {
    // Whether the peer's orderly exit has been noticed yet is chance, so it must not decide whether
    // a send raises. One that would not have waited is dropped, with a warning at shutdown.
    if (membership_.state(request.peer) == PeerState::shut_down && outbox.try_discard(request))
      return;
    if (request.self) count_undelivered(request);
    return completions_.fail(
        request, *membership_.absence(*request.group, request.peer, request.describe()));
  }
  request.side ? send_from_gpu(request, outbox) : outbox.send(request);
}

bool Messenger::cancel_locked(Request& request, std::exception_ptr reason) {
  if (request.done()) return true;
  if (!request.is_send()) return inbox_.cancel(request, std::move(reason));
  const int peer = request.peer;
  const std::shared_ptr<Request> asynchronous = request.self;
  if (peer == rank_) return completions_.finish(request, std::move(reason)), true;
  outboxes_[peer]->cancel(request, std::move(reason));
  if (asynchronous && asynchronous->error()) count_undelivered(*asynchronous);
  return true;
}

void Messenger::repeat_until_cancelled(FunctionRef<bool> cancel_step) {
  Caller patient;
  for (;;) {
    {
      const Lock lock(*this);
      if (cancel_step()) return;
      // What is left is in a direct copy, which ends with the sender's chunk or with its death.
      if (inbox_.progress()) continue;
    }
    tick(patient, Clock::now());
    std::this_thread::sleep_for(50us);
  }
}

void Messenger::cancel(Request& request, std::exception_ptr reason) {
  repeat_until_cancelled([&] { return cancel_locked(request, reason); });
}

std::vector<Request*> Messenger::requests() const {
  std::vector<Request*> all = inbox_.receives();
  for (const auto& outbox : outboxes_) {
    if (!outbox) continue;
    const std::vector<Request*> sends = outbox->sends();
    all.insert(all.end(), sends.begin(), sends.end());
  }
  return all;
}

void Messenger::cancel_all(const std::function<bool(const Request&)>& chosen,
                           const std::string& why) {
  repeat_until_cancelled([&] {
    bool all_ended = true;
    // Posted receives come first in the list, so that no cancelled message passes to another.
    for (Request* request : requests()) {
      if (!chosen(*request)) continue;
      const Error error(Failure::other, concat(request->describe(), " did not finish: ", why));
      all_ended &= cancel_locked(*request, std::make_exception_ptr(error));
    }
    return all_ended;
  });
}

int Messenger::probe(Caller& caller, const Group& group, int source, int tag) {
  poll(caller);
  const Lock lock(*this, &caller);
  const int found = inbox_.probe(group.context, tag, source);
  if (found < 0 && source != kAnySource) {
    // A loop that polls for a dead rank's message would never end.
    if (is_death(membership_.state(source))) {
      throw *membership_.absence(group, source, concat("probe(src=", source, ", tag=", tag, ")"));
    }
  }
  return found;
}

void Messenger::lose(int rank, PeerState fate) {
  membership_.note_gone(rank, fate);
  peers_[rank]->cut_off.store(true, std::memory_order_relaxed);
  inbox_.drop_incomplete_from(rank);
  for (Request* send : outboxes_[rank]->sends()) {
    cancel_locked(
        *send, std::make_exception_ptr(*membership_.absence(*send->group, rank, send->describe())));
  }
  outboxes_[rank]->clear();
  forget_dissolved_groups();
}

void Messenger::fail_hopeless_receives() {
  for (size_t i = 0; i < inbox_.posted().size();) {
    Request& receive = *inbox_.posted()[i];
    if (const auto error = membership_.hopeless(receive)) {
      inbox_.cancel(receive, std::make_exception_ptr(*error));
    } else {
      ++i;
    }
  }
}

void Messenger::settle_later(std::shared_ptr<Work> work) {
  const Lock lock(*this);
  completions_.unsettled.push_back(std::move(work));
}

void Messenger::flush(Caller& caller, const Group* group) {
  const auto handed_over = [&] {
    Lock lock(*this, &caller);
    lock.changed = false;
    return std::ranges::all_of(outboxes_, [&](const auto& outbox) {
      if (!outbox) return true;
      if (!group) return outbox->flushed();
      return std::ranges::none_of(
          outbox->sends(), [&](Request* send) { return send->group->context == group->context; });
    });
  };
  wait(caller, handed_over, [] {}, [] { return Awaiting{}; });
}

std::vector<std::string> Messenger::close(PeerState own_state) {
  {
    const Lock lock(*this);
    if (std::exchange(closed_, true)) return {};
    // A message that has come for a pending receive is still delivered.
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (peers_[rank] && membership_.state(rank) == PeerState::alive) drain(rank, Drain::all);
    }
  }
  cancel_all([](const Request&) { return true; }, "mesh has been shut down");
  stopping_.store(true);
  doorbell_->ring();
  progress_thread_.stop();

  std::vector<std::string> warnings;
  std::vector<std::shared_ptr<Work>> unsettled;
  {
    const Lock lock(*this);
    std::vector<bool> stranded;  // Still in this process, on their way to another host or GPU.
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      const auto& outbox = outboxes_[rank];
      stranded.push_back(outbox && ((peers_[rank]->remote && outbox->has_unread_messages()) ||
                                    (outbox->gpu.made && !outbox->gpu.made->flushed())));
    }
    // Hanging up first means that a late message is seen either here or by its sender.
    for (const auto& peer : peers_) {
      if (peer) peer->hang_up(own_state);
    }
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (!peers_[rank]) continue;
      const bool gone = peers_[rank]->state() != PeerState::alive;
      if (undelivered_[rank] != 0) {
        warnings.push_back(concat("rank ", rank_, " dropped ", undelivered_[rank],
                                  " message(s) that rank ", rank, " never took"));
      } else if (gone && outboxes_[rank]->has_unread_messages()) {
        warnings.push_back(concat("rank ", rank_, " dropped what it last sent to rank ", rank,
                                  ", which had shut down or died"));
      } else if (stranded[rank]) {
        warnings.push_back(concat("rank ", rank_, " dropped what it last sent to rank ", rank,
                                  ", which did not take it in time"));
      }
      if (membership_.state(rank) == PeerState::alive) drain(rank, Drain::all);
    }
    for (const auto& [rank, count] : inbox_.unreceived()) {
      warnings.push_back(concat("rank ", rank_, " dropped ", count, " message(s) from rank ", rank,
                                " that it never received"));
    }
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (peers_[rank] && outboxes_[rank]->gpu.made)
        break_pipe(rank, Error(Failure::other, "mesh has been shut down"), false);
    }
    unsettled = std::exchange(completions_.unsettled, {});
  }
  for (const auto& work : unsettled) work->settle();
  return warnings;
}

}  // namespace mesh
