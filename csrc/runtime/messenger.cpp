#include "runtime/messenger.h"

#include <algorithm>
#include <utility>

#include "memory/huge_pages.h"

namespace mesh {

using Lock = Progress::Lock;
using QuietLock = Progress::QuietLock;

void Messenger::fail_inherited() {
  fail(Failure::other,
       "a forked child, such as a DataLoader worker, cannot use its parent's mesh connections. "
       "Communicate from the process that called init()");
}

inline void Messenger::count_transfer(Caller& caller, const Request& request, bool blocks) const {
  if (request.bytes() < kLeastForHugePages || request.side) [[likely]]
    return;
  const bool is_local =
      request.peer == kAnySource || progress_.peers().world().is_local(request.peer);
  if (is_local && progress_.settings().direct_copy)
    note_transfer(caller, request.main_buffer(), blocks);
}

void Messenger::run(Caller& caller, Request& request, Request* second) {
  caller.before_copy(request.bytes() + (second ? second->data.size() : 0));
  count_transfer(caller, request, true);
  if (second) count_transfer(caller, *second, true);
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
  try {
    {
      const Lock lock(progress_, &caller);
      post(lock, caller, request);
      if (second) post(lock, caller, *second);
    }
    if (!ended() && !await(caller, request, second)) {
      const Request& late = second && request.done() ? *second : request;
      cancel_both(std::make_exception_ptr(progress_.timeout_error(late, caller.timeout())));
    }
    request.rethrow();
    if (second) second->rethrow();
  } catch (const Error& error) {
    abandon();
    if (request.peer != kAnySource && (!second || second->peer != kAnySource))
      Lock(progress_)->pass_on(error);
    if (!second || !request.done() || request.error()) throw;
    throw error.followed_by(
        concat(". The send to rank ", request.peer, " went through; do not repeat it"));
  } catch (...) {
    abandon();
    throw;
  }
}

void Messenger::start(Caller& caller, const std::shared_ptr<Request>& request) {
  if (request->peer == rank_ || !request->is_send()) caller.before_copy(request->data.size());
  count_transfer(caller, *request, false);
  {
    const Lock lock(progress_, &caller);
    Completions& completions = lock->protocol.completions;
    if (completions.pending >= kMostPending) {
      fail(Failure::other, "rank ", rank_, " has ", kMostPending,
           " isend and irecv calls under way, which is the limit. Wait for some of them first");
    }
    request->self = request;
    ++completions.pending;
    post(lock, caller, *request);
    if (!request->done() && caller.has_timeout()) {
      request->timeout = caller.timeout();
      request->deadline = completions.deadlines.emplace_hint(
          completions.deadlines.end(), deadline_after(caller.timeout(), Clock::now()),
          request.get());
    }
    // Most small sends end here, and then need no other thread.
    if (request->done() && completions.unsettled.back() == request)
      completions.unsettled.pop_back();
  }
  if (request->done()) request->settle();
}

void Messenger::post(const Lock& lock, Caller& caller, Request& request) {
  request.has_timeout = caller.has_timeout();
  note_route(caller, request);
  if (is_step(request.tag)) {
    request.generation = static_cast<uint16_t>(request.group->generation);
  } else {
    request.scope = caller.scope_id();
    progress_.monitor().own().note_call(
        request.is_send() ? RankStatus::kSend : RankStatus::kReceive, request.peer,
        request.bytes());
  }
  try {
    if (lock->closed) fail(Failure::other, "mesh has been shut down");
    if (request.group->left) fail(Failure::other, "this group has been destroyed");
    request.is_send() ? post_send(lock, request) : post_receive(lock, request);
  } catch (const Error& error) {
    // Whatever throws an Error does so before the request has been handed to the protocols.
    lock->protocol.completions.fail(request, error);
  }
}

inline void Messenger::note_route(Caller& caller, const Request& request) const {
  const PeerTable& peers = progress_.peers();
  if (peers.has_network() && (request.peer == kAnySource || !peers.world().is_local(request.peer)))
    caller.uses_network = true;
}

inline void Messenger::post_receive(const Lock& lock, Request& request) {
  // With a connection of its own, the receiver sees the sender's death, and what it is doing.
  if (request.peer != kAnySource && request.peer != rank_) lock->connect(request.peer);
  if (request.scope != 0 && lock->cancellation.is_in_use()) {
    if (const auto error = lock->cancellation.refusal(request)) throw *error;
  }
  lock->protocol.inbox.receive(request);
  if (lock->membership.has_absences() && request.is_listed)
    lock->membership.fail_if_unmatchable(request);
}

inline void Messenger::post_send(const Lock& lock, Request& request) {
  const bool may_be_cancelled = request.scope != 0 && lock->cancellation.is_in_use();
  const auto cancellation = [&](size_t ranks) {
    return lock->cancellation.failure(request.scope, {&request.peer, ranks},
                                      [&] { return request.describe(); });
  };
  if (const auto error = may_be_cancelled ? cancellation(0) : std::nullopt) throw *error;
  if (request.peer == rank_) {
    lock->protocol.inbox.deliver_own(request);
    return lock->protocol.completions.finish(request);
  }
  Peer* peer = lock->connect(request.peer);
  if (!peer || (lock->membership.has_absences() &&
                lock->membership.is_absent(request.group->context, request.peer))) [[unlikely]]
    return refuse_send(lock, request);
  lock->protocol.send(request, *peer);
  // A send to a rank that has left the scope fails only if it would have to wait for that rank.
  if (const auto error = may_be_cancelled && !request.done() ? cancellation(1) : std::nullopt)
    lock->protocol.cancel(request, *error);
}

void Messenger::refuse_send(const Lock& lock, Request& request) {
  // Whether the peer's orderly exit has been noticed yet is chance, so it must not decide whether a
  // send raises. One that would have fitted into the ring is dropped, with a warning at shutdown.
  const PeerState state = lock->membership.state(request.peer);
  const Tuning& tuning = progress_.settings().tuning;
  const size_t bytes = request.bytes(), capacity = ring_capacity(tuning, 1);
  const bool is_local = lock->peers.world().is_local(request.peer);
  const bool may_bounce = is_local && !request.side && !is_step(request.tag);
  const size_t largest = std::max(eager_limit(tuning, capacity, !is_local),
                                  may_bounce ? BounceBuffers::largest_message(capacity) : 0);
  if (state != PeerState::alive && !is_death(state) && bytes <= largest) {
    if (is_step(request.tag)) return lock->protocol.completions.finish(request);
    Discarded& discarded = discarded_[request.peer];
    if (discarded.messages < Ring::kSlots && discarded.bytes + bytes <= capacity) {
      ++discarded.messages, discarded.bytes += bytes;
      return lock->protocol.completions.finish(request);
    }
  }
  if (request.self)
    request.counts_as_undelivered = true, ++lock->protocol.undelivered[request.peer];
  throw lock->membership.absence(*request.group, request.peer, request.describe());
}

bool Messenger::await(Caller& caller, const Request& request, const Request* second) {
  const auto describe = [&] {
    const Request& late = second && request.done() ? *second : request;
    Awaiting awaiting{.call = late.describe(), .ranks = {late.peer}, .timeout = late.timeout};
    if (late.peer != kAnySource) return awaiting;
    const QuietLock lock(progress_);
    awaiting.ranks = late.group->ranks;
    awaiting.needs = Awaiting::any;
    std::erase_if(awaiting.ranks, [&](int rank) {
      return rank == rank_ || lock->membership.is_absent(late.group->context, rank);
    });
    return awaiting;
  };
  if (caller.uses_network && !second && !request.is_send() && request.peer != kAnySource)
    caller.only_source = request.peer;
  return progress_.wait(
      caller, [&] { return request.done() && (!second || second->done()); }, [] {}, describe);
}

void Messenger::wait(Caller& caller, Request& request) {
  require_own_process();
  UserThreads::note_this_thread();
  note_route(caller, request);
  if (!await(caller, request, nullptr)) throw progress_.timeout_error(request, caller.timeout());
}

void Messenger::poll(Caller& caller) {
  require_own_process();
  progress_.poll(caller);
}

void Messenger::put_back(Request& receive) try {
  const Lock lock(progress_);
  lock->protocol.inbox.put_back(receive, lock->protocol.find(receive.source));
} catch (const Error& error) {
  throw error.followed_by(concat("; the message of ", receive.describe(), " is lost"));
}

void Messenger::note_reported(Request& request, const Error* error) {
  if (inherited()) return;
  const Lock lock(progress_);
  if (std::exchange(request.counts_as_undelivered, false))
    --lock->protocol.undelivered[request.peer];
  if (error && request.peer != kAnySource) lock->pass_on(*error);
}

void Messenger::cancel(Request& request, std::exception_ptr reason) {
  progress_.cancel([&](Runtime&) { return std::vector{&request}; },
                   [&](const Request&) { return reason; });
}

void Messenger::cancel_all(const std::function<bool(const Request&)>& is_chosen, Failure failure,
                           const std::string& why) {
  progress_.cancel(
      [&](Runtime& runtime) {
        std::vector<Request*> requests = runtime.protocol.requests();
        std::erase_if(requests, [&](const Request* request) { return !is_chosen(*request); });
        return requests;
      },
      [&](const Request& request) {
        return std::make_exception_ptr(
            Error(failure, concat(request.describe(), " did not finish: ", why)));
      });
}

int Messenger::probe(Caller& caller, const Group& group, int source, int tag) {
  poll(caller);
  const QuietLock lock(progress_, &caller);
  const ArrivalPtr arrival = lock->protocol.inbox.unexpected().find(group.context, tag, 0, source);
  if (arrival) return arrival->source;
  if (source == kAnySource) return -1;
  // A loop that polls for the message of a rank that has failed would never end.
  const auto call = [&] { return concat("probe(src=", source, ", tag=", tag, ")"); };
  if (is_death(lock->membership.state(source)))
    throw lock->membership.absence(group, source, call());
  if (const auto error = lock->cancellation.failure(caller.scope_id(), {&source, 1}, call))
    throw *error;
  return -1;
}

void Messenger::flush(Caller& caller, const Group* group) {
  progress_.wait(caller, [&] {
    const QuietLock lock(progress_, &caller);
    return std::ranges::all_of(lock->protocol.peers(), [&](const Peer* peer) {
      return group ? !peer->outbox.has_sends_in(group->context) : peer->outbox.is_flushed();
    });
  });
}

std::vector<std::string> Messenger::close(PeerState own_state) {
  progress_.peers().poll(false);
  {
    const Lock lock(progress_);
    if (std::exchange(lock->closed, true)) return {};
    lock->drain_all();  // A message that has come for a pending receive is still delivered.
  }
  cancel_all([](const Request&) { return true; }, Failure::other, "mesh has been shut down");
  progress_.stop_thread();

  std::set<int> stranded;  // Messages to these are still in this process.
  {
    const Lock lock(progress_);
    for (const Peer* peer : lock->protocol.peers()) {
      const Outbox& outbox = peer->outbox;
      if ((peer->connection->is_remote() && outbox.has_unread_messages()) ||
          (outbox.gpu.made && !outbox.gpu.made->flushed()))
        stranded.insert(peer->rank);
    }
  }
  // Closing first means that a late message is seen either here or by its sender.
  progress_.peers().close(own_state);
  std::vector<std::string> warnings;
  std::vector<std::shared_ptr<Work>> unsettled;
  {
    const Lock lock(progress_);
    lock->drain_all();
    warnings = list_dropped(lock, stranded);
    lock->protocol.gpu_messages.close(Error(Failure::other, "mesh has been shut down"));
    unsettled = std::exchange(lock->protocol.completions.unsettled, {});
  }
  for (const auto& work : unsettled) work->settle();
  return warnings;
}

std::vector<std::string> Messenger::list_dropped(const Lock& lock, const std::set<int>& stranded) {
  std::map<int, std::string> sent;  // A later reason for the same rank replaces an earlier one.
  const auto dropped_last = [&](int rank, const char* why) {
    sent[rank] = concat("what it last sent to rank ", rank, ", which ", why);
  };
  for (const int rank : stranded) dropped_last(rank, "did not take it in time");
  for (const auto& [rank, discarded] : discarded_) dropped_last(rank, "had shut down or died");
  for (const Peer* peer : lock->protocol.peers()) {
    if (peer->connection->state() != PeerState::alive && peer->outbox.has_unread_messages())
      dropped_last(peer->rank, "had shut down or died");
  }
  for (const auto& [rank, count] : lock->protocol.undelivered) {
    if (count != 0) sent[rank] = concat(count, " message(s) that rank ", rank, " never took");
  }
  std::map<int, size_t> unreceived;
  for (const ArrivalPtr& arrival : lock->protocol.inbox.unexpected().all()) {
    if (!is_step(arrival->header.tag) && arrival->stage != Arrival::Stage::dropped &&
        !arrival->is_withdrawn())
      ++unreceived[arrival->source];
  }
  std::vector<std::string> warnings;
  for (const auto& [rank, what] : sent)
    warnings.push_back(concat("rank ", rank_, " dropped ", what));
  for (const auto& [rank, count] : unreceived) {
    warnings.push_back(concat("rank ", rank_, " dropped ", count, " message(s) from rank ", rank,
                              " that it never received"));
  }
  return warnings;
}

}  // namespace mesh
