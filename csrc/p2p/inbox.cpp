#include "p2p/inbox.h"

#include <algorithm>

#include "memory/huge_pages.h"
#include "p2p/direct_copy.h"
#include "transport/shm/shm_connection.h"

namespace mesh {
namespace {

using Stage = Arrival::Stage;

bool agrees(const Request& request, const FrameHeader& header) {
  return request.dtype == header.dtype &&
         (header.dtype == DType::object || request.count() == header.count ||
          (request.accepts_shorter && header.count < request.count()));
}

Error mismatch(const Request& request, int source, const FrameHeader& header) {
  const int me = request.group->ranks[request.group->me];
  return Error(Failure::mismatch,
               concat("rank ", me, " called ", request.describe(), ", but rank ", source,
                      " called send(", describe(header.dtype, header.count), ", dst=", me,
                      ", tag=", header.tag, "). The message is still waiting: receive it ",
                      header.dtype == DType::object ? "with recv_object"
                                                    : "into a tensor of that dtype and size"),
               source);
}

void check_envelope(const FrameHeader& header) {
  constexpr uint64_t kMostElements = uint64_t{1} << 48;
  if (!is_valid(header.dtype) || header.count > kMostElements) {
    throw ProtocolError("a message has an impossible dtype or size");
  }
}

// Steps are told apart by their generation, and belong to no scope.
uint64_t scope_of(const Peer& peer, const FrameHeader& header) {
  return is_step(header.tag) ? 0 : peer.scope;
}

}  // namespace

void Inbox::match(Request& request) {
  ArrivalPtr arrival;
  while ((arrival = unexpected_.find(request.group->context, request.tag, request.generation,
                                     request.peer)) &&
         arrival->is_withdrawn())
    drop(arrival);
  if (!arrival) {
    posted_.add(request);
  } else if (arrival->stage == Stage::dropped) {
    unexpected_.remove(*arrival);
    fail_lost(request, *arrival);
  } else if (agrees(request, arrival->header)) {
    bind(arrival, request);
  } else {
    completions_.fail(request, mismatch(request, arrival->source, arrival->header));
  }
}

Request* Inbox::take_posted(int source, const FrameHeader& header) {
  while (Request* request = posted_.find(source, header)) {
    posted_.remove(*request);
    if (agrees(*request, header)) return request;
    completions_.fail(*request, mismatch(*request, source, header));
  }
  return nullptr;
}

void Inbox::on_frame(Peer& peer, const Frame& frame) {
  switch (frame.header.kind) {
    case FrameKind::message:
      return on_message(peer.rank, &peer, scope_of(peer, frame.header), frame);
    case FrameKind::more: return on_data(peer, kEagerId, frame);
    case FrameKind::ready_to_send: return on_ready_to_send(peer, frame);
    case FrameKind::data: return on_data(peer, frame.header.count, frame);
    case FrameKind::placed: return on_placed(peer, frame.header);
    case FrameKind::withdraw: {
      const auto found = peer.incomplete.find(frame.header.count);
      if (found != peer.incomplete.end()) drop(found->second);
      return;
    }
    default: throw ProtocolError("a frame has an unknown kind");
  }
}

ArrivalPtr Inbox::make_arrival(int source, Peer* peer, const FrameHeader& header, uint64_t scope) {
  return std::make_shared<Arrival>(source, peer, header, scope, next_order_++);
}

void Inbox::on_message(int source, Peer* peer, uint64_t scope, const Frame& frame) {
  const FrameHeader& header = frame.header;
  check_envelope(header);
  const size_t total = header.count * size_of(header.dtype);
  const bool whole = frame.bytes == total;
  if (!whole && (frame.bytes > total || total > peer->connection->in.capacity() ||
                 peer->incomplete.contains(kEagerId))) {
    throw ProtocolError("a message's frames do not add up");
  }
  if (is_discarded(scope)) return;
  // This may throw, so it comes before anything changes.
  Bytes storage(header.dtype == DType::object ? total : 0);
  Request* request = take_posted(source, header);
  if (request && whole && header.dtype != DType::object && !request->side) {
    copy_bytes(request->data.data(), frame.payload, frame.bytes);
    request->source = source;
    return completions_.finish(*request);
  }
  const ArrivalPtr arrival = make_arrival(source, peer, header, scope);
  arrival->storage = std::move(storage);
  arrival->target = arrival->storage.block();
  if (request) bind(arrival, *request);
  if (!arrival->receive) {
    arrival->buffer(gpu_);
    flow_control_.charge(*arrival);
    unexpected_.add(arrival);
  }
  if (!whole) peer->incomplete.emplace(kEagerId, arrival);
  copy_bytes(arrival->target.data(), frame.payload, frame.bytes);
  arrival->received = frame.bytes;
  if (whole) complete(arrival);
}

void Inbox::on_ready_to_send(Peer& peer, const Frame& frame) {
  check_envelope(frame.header);
  const ArrivalPtr arrival =
      make_arrival(peer.rank, &peer, frame.header, scope_of(peer, frame.header));
  const ReadyToSend& rendezvous = arrival->rendezvous = frame.payload_as<ReadyToSend>();
  const bool bad_copy =
      rendezvous.is_direct() && (rendezvous.copy >= Ring::kCopies || peer.connection->is_remote() ||
                                 rendezvous.gathered > arrival->bytes);
  if (bad_copy || rendezvous.id == kEagerId ||
      !peer.incomplete.emplace(rendezvous.id, arrival).second) {
    throw ProtocolError("a rendezvous has an impossible id or copy state");
  }
  arrival->stage = Stage::announced;
  if (is_discarded(arrival->scope)) return discard(arrival);
  if (arrival->is_withdrawn()) return;
  if (Request* request = take_posted(peer.rank, frame.header)) return bind(arrival, *request);
  unexpected_.add(arrival);
  list_announced(arrival);
}

void Inbox::list_announced(const ArrivalPtr& arrival) {
  // A collective's message needs no taking in, since its receive is about to be posted.
  if (is_step(arrival->header.tag)) return;
  std::deque<ArrivalPtr>& announced = arrival->peer->announced;
  if (announced.empty()) announcing_peers_.push_back(arrival->peer);
  while (!announced.empty() && announced.front()->stage != Stage::announced) announced.pop_front();
  announced.push_back(arrival);
}

void Inbox::on_data(Peer& peer, uint64_t id, const Frame& frame) {
  const auto found = peer.incomplete.find(id);
  if (found == peer.incomplete.end()) return;  // The message has been discarded.
  Arrival& arrival = *found->second;
  if (arrival.stage != Stage::moving || arrival.is_direct() || arrival.on_gpu ||
      frame.bytes > arrival.bytes - arrival.received) {
    throw ProtocolError("data does not fit its message");
  }
  copy_piece(arrival.target.data() + arrival.received, frame.payload, frame.bytes, arrival.bytes);
  arrival.received += frame.bytes;
  if (arrival.received == arrival.bytes) complete(ArrivalPtr(found->second));
}

void Inbox::on_placed(Peer& peer, const FrameHeader& header) {
  // Between hosts, only this process's own connection writes such a frame.
  if (!peer.connection->is_remote()) throw ProtocolError("a frame has an unknown kind");
  const auto found = peer.incomplete.find(header.count);
  if (found == peer.incomplete.end()) return;  // The message has been discarded.
  Arrival& arrival = *found->second;
  if (arrival.stage != Stage::moving || header.context > arrival.bytes)
    throw ProtocolError("data does not fit its message");
  arrival.received = std::max<size_t>(arrival.received, header.context);
  if (header.context == arrival.bytes) complete(ArrivalPtr(found->second));
}

void Inbox::deliver_own(const Request& send) {
  const FrameHeader header = send.header(FrameKind::message);
  if (send.side) return keep_copy(make_arrival(send.peer, nullptr, header, send.scope), send);
  if (!send.gathered)
    return on_message(send.peer, nullptr, send.scope, {header, send.data.data(), send.data.size()});
  const Bytes whole(send.bytes());
  send.gathered->for_each(0, whole.size(), [&](size_t offset, Block part) {
    return copy_bytes(whole.data() + offset, part.data(), part.size()), 0;
  });
  on_message(send.peer, nullptr, send.scope, {header, whole.data(), whole.size()});
}

void Inbox::put_back(Request& receive, Peer* sender) {
  if (is_discarded(receive.scope)) return;
  FrameHeader header = receive.header(FrameKind::message);
  if (receive.dtype == DType::object) header.count = receive.object.size();
  const ArrivalPtr arrival = make_arrival(receive.source, sender, header, receive.scope);
  arrival->order = next_front_order_--;
  arrival->storage = std::move(receive.object);
  keep_copy(arrival, receive);
}

// Files a copy of the message that lies in the buffer of `holder`.
void Inbox::keep_copy(const ArrivalPtr& arrival, const Request& holder) {
  arrival->stage = Stage::complete;
  arrival->received = arrival->bytes;
  arrival->target = holder.dtype == DType::object ? arrival->storage.block() : holder.data;
  arrival->on_gpu = holder.side.has_value();
  arrival->stream = holder.side.value_or(nullptr);
  arrival->buffer(gpu_);
  flow_control_.charge(*arrival);
  offer_to_next_receive(arrival);
}

void Inbox::offer_to_next_receive(const ArrivalPtr& arrival) {
  unexpected_.add(arrival);
  if (Request* next = take_posted(arrival->source, arrival->header)) bind(arrival, *next);
}

void Inbox::bind(const ArrivalPtr& arrival, Request& request) {
  try {
    arrival->aim_at(request);
  } catch (const Error& error) {
    if (arrival->stage == Stage::announced) list_announced(arrival);
    completions_.fail(request, error);
    return offer_to_next_receive(arrival);
  }
  unexpected_.remove(*arrival);
  flow_control_.refund(*arrival);
  arrival->receive = &request;
  request.arrival = arrival.get();
  if (arrival->stage == Stage::announced) start(arrival);
  if (arrival->stage == Stage::complete) hand_over(arrival);
}

Request* Inbox::unbind(Arrival& arrival) {
  Request* request = std::exchange(arrival.receive, nullptr);
  if (request) request->arrival = nullptr;
  return request;
}

void Inbox::start(const ArrivalPtr& arrival) {
  arrival->stage = Stage::moving;
  Peer& peer = *arrival->peer;
  const uint64_t id = arrival->rendezvous.id;
  if (!arrival->is_direct()) {
    arrival->start_placing();
    return peer.outbox.notify(
        {.kind = FrameKind::clear_to_send, .tag = arrival->on_gpu, .count = id});
  }
  pulling_.push_back(arrival);
  // A buffered message gets no help, because a receive may redirect it at any moment.
  if (!arrival->receive || arrival->receive->has_timeout) return;
  const ShmConnection& local = *peer.connection->local();
  const Location target = local.locate(arrival->target);
  if (!local.reaches(target)) return;
  const bool suits = target.shared() || suits_direct_copy(arrival->target);
  peer.outbox.notify({.kind = FrameKind::help, .tag = suits, .count = id}, &target, sizeof target);
}

bool Inbox::take_in() {
  bool moved = false;
  for (size_t i = announcing_peers_.size(); i-- > 0;) {
    std::deque<ArrivalPtr>& announced = announcing_peers_[i]->announced;
    for (; !announced.empty(); announced.pop_front()) {
      const ArrivalPtr& arrival = announced.front();
      if (arrival->stage != Stage::announced) continue;
      if (!flow_control_.admits(*arrival)) break;
      arrival->buffer_announced(gpu_);
      flow_control_.charge(*arrival);
      arrival->taken_in = true;
      ++taking_in_;
      start(arrival);
      moved = true;
    }
    if (announced.empty()) announcing_peers_.erase(announcing_peers_.begin() + i);
  }
  return moved;
}

bool Inbox::pull() {
  for (ArrivalPtr arrival : pulling_) {
    switch (pull_chunk(*arrival, tuning_)) {
      case Pull::waiting: continue;
      case Pull::moved: break;
      case Pull::complete: complete(arrival); break;
      case Pull::failed:
        if (Request* request = unbind(*arrival))
          completions_.fail(*request, direct_copy_error(arrival->source, arrival->copy_error));
        [[fallthrough]];
      case Pull::withdrawn: drop(arrival);
    }
    return true;  // The list may have changed, so the loop cannot go on.
  }
  return false;
}

void Inbox::end_transfer(Arrival& arrival, Stage stage) {
  arrival.stop_placing();
  if (std::exchange(arrival.stage, stage) >= Stage::complete || !arrival.peer) return;
  if (arrival.taken_in) --taking_in_;
  auto& incomplete = arrival.peer->incomplete;
  const auto found = incomplete.find(arrival.rendezvous.id);
  if (found != incomplete.end() && found->second.get() == &arrival) incomplete.erase(found);
  if (arrival.is_direct()) {
    std::erase_if(pulling_, [&](const ArrivalPtr& other) { return other.get() == &arrival; });
    arrival.peer->outbox.notify({.kind = FrameKind::finished, .count = arrival.rendezvous.id});
  }
}

void Inbox::complete(const ArrivalPtr& arrival) {
  end_transfer(*arrival, Stage::complete);
  if (arrival->receive) hand_over(arrival);
}

void Inbox::hand_over(const ArrivalPtr& arrival) {
  Request& request = *unbind(*arrival);
  try {
    arrival->copy_across(request, gpu_);
  } catch (const Error& error) {
    flow_control_.charge(*arrival);
    completions_.fail(request, error);
    return offer_to_next_receive(arrival);
  }
  request.source = arrival->source;
  if (request.dtype == DType::object) request.object = std::move(arrival->storage);
  arrival->storage = {};
  arrival->gpu_storage.reset();
  completions_.finish(request);
}

bool Inbox::cancel(Request& request, std::exception_ptr reason) {
  if (!request.arrival) {
    if (request.is_listed) posted_.remove(request);
    return completions_.finish(request, std::move(reason)), true;
  }
  if (request.arrival->is_direct()) return false;
  const ArrivalPtr arrival = request.arrival->shared_from_this();
  unbind(*arrival);
  if (is_discarded(arrival->scope))
    return drop(arrival), completions_.finish(request, std::move(reason)), true;
  try {
    arrival->buffer(gpu_);
  } catch (const Error& error) {
    drop(arrival);
    return completions_.fail(request, error.followed_by("; the message is lost")), true;
  }
  flow_control_.charge(*arrival);
  completions_.finish(request, std::move(reason));
  offer_to_next_receive(arrival);
  return true;
}

// A receive that had matched the message goes back to waiting, unless its scope has been cancelled.
void Inbox::drop(ArrivalPtr arrival) {
  end_transfer(*arrival, Stage::dropped);
  unexpected_.remove(*arrival);
  flow_control_.refund(*arrival);
  arrival->storage = {};
  arrival->gpu_storage.reset();
  Request* request = unbind(*arrival);
  if (!request) return;
  const auto error = refusal ? refusal(*request) : std::nullopt;
  error ? completions_.fail(*request, *error) : match(*request);
}

void Inbox::discard(const ArrivalPtr& arrival) {
  if (arrival->stage == Stage::announced && !arrival->is_direct())
    arrival->peer->outbox.notify({.kind = FrameKind::finished, .count = arrival->rendezvous.id});
  drop(arrival);
}

void Inbox::discard_scope(uint64_t scope) {
  discarded_scopes_.insert(scope);
  for (const ArrivalPtr& arrival : unexpected_.all()) {
    if (arrival->scope == scope) discard(arrival);
  }
}

void Inbox::drop_incomplete(Peer& peer) {
  peer.pieces.clear();
  while (!peer.incomplete.empty()) {
    const ArrivalPtr arrival = peer.incomplete.begin()->second;
    unexpected_.has_successor(*arrival) ? mark_lost(*arrival) : drop(arrival);
  }
}

// The message keeps its place, so that a later one cannot pass for it.
void Inbox::mark_lost(Arrival& arrival) {
  end_transfer(arrival, Stage::dropped);
  flow_control_.refund(arrival);
  arrival.gpu_storage.reset();
  if (Request* request = unbind(arrival)) fail_lost(*request, arrival);
}

void Inbox::fail_lost(Request& request, const Arrival& arrival) {
  if (arrival.loss) return completions_.finish(request, arrival.loss);
  completions_.fail(request, Error(Failure::peer_died,
                                   concat(request.describe(), " failed: rank ", arrival.source,
                                          " left or died half-way through sending its message"),
                                   arrival.source));
}

}  // namespace mesh
