#include "p2p/inbox.h"

#include <algorithm>
#include <utility>

#include "p2p/direct_copy.h"

namespace mesh {
namespace {

bool agrees(const Request& request, const FrameHeader& header) {
  return request.dtype == header.dtype &&
         (header.dtype == DType::object || request.count() == header.count);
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

}  // namespace

Inbox::Inbox(const Peers& peers, std::span<std::unique_ptr<Outbox>> outboxes,
             const Settings& settings, Completions& completions, GpuAccess& gpu)
    : peers_(peers),
      outboxes_(outboxes),
      settings_(settings),
      completions_(completions),
      gpu_(gpu),
      sources_(peers.size()) {}

void Inbox::receive(Request& request) {
  request.order = next_order_++;
  if (unexpected_.empty()) return posted_.push_back(&request);
  match(request);
}

// Otherwise a receive could fail to match a message that its sender had long taken back.
bool Inbox::is_withdrawn(const Arrival& arrival) const {
  if (arrival.stage >= Arrival::Stage::complete || arrival.offer.id == kEagerId) return false;
  const RingReader& ring = peers_[arrival.source]->in;
  if (!arrival.direct()) return ring.holds(FrameKind::withdraw, arrival.offer.id);
  // The ticket tells at once, while the frame may still wait in the sender's backlog.
  const Ticket& ticket = ring.shared().tickets[arrival.offer.ticket];
  return ticket.state.load(std::memory_order_acquire) == Ticket::withdrawn;
}

void Inbox::put_back(Request& receive) {
  const bool is_object = receive.dtype == DType::object;
  FrameHeader header = receive.header(FrameKind::message);
  if (is_object) header.count = receive.object.size();
  const ArrivalPtr arrival = make_arrival(receive.source, header);
  arrival->order = next_front_order_--;
  arrival->storage = std::move(receive.object);
  keep_whole(arrival, receive);
}

// Files a copy of the message that lies in the buffer of `holder`.
void Inbox::keep_whole(const ArrivalPtr& arrival, const Request& holder) {
  arrival->stage = Arrival::Stage::complete;
  arrival->received = arrival->bytes;
  arrival->target = holder.dtype == DType::object ? arrival->storage.block() : holder.data;
  arrival->on_gpu = holder.side.has_value();
  arrival->stream = holder.side.value_or(nullptr);
  buffer(*arrival);
  unexpected_.emplace(arrival->key(), arrival);
  if (Request* next = take_posted(arrival->source, arrival->header)) bind(arrival, *next);
}

void Inbox::match(Request& request) {
  ArrivalPtr arrival;
  while ((arrival = find_unexpected(request.group->context, request.tag, request.peer)) &&
         is_withdrawn(*arrival))
    drop(arrival);
  if (!arrival) {
    // By order: a receive whose message was withdrawn gets its old place back.
    posted_.insert(std::ranges::upper_bound(posted_, request.order, {}, &Request::order), &request);
  } else if (arrival->stage == Arrival::Stage::dropped) {
    unexpected_.erase(arrival->key());
    fail_lost(request, *arrival);
  } else if (agrees(request, arrival->header)) {
    bind(arrival, request);
  } else {
    completions_.fail(request, mismatch(request, arrival->source, arrival->header));
  }
}

Inbox::ArrivalPtr Inbox::find_unexpected(uint64_t context, int tag, int source) {
  ArrivalPtr oldest;
  // Hops from each source's first message to the next source's.
  for (int from = std::max(source, 0);;) {
    const auto found = unexpected_.lower_bound({context, tag, from, 0});
    if (found == unexpected_.end()) break;
    const ArrivalPtr& arrival = found->second;
    if (arrival->header.context != context || arrival->header.tag != tag) break;
    if (source != kAnySource) return arrival->source == source ? arrival : nullptr;
    if (!oldest || arrival->order < oldest->order) oldest = arrival;
    from = arrival->source + 1;
  }
  return oldest;
}

int Inbox::probe(uint64_t context, int tag, int source) {
  const ArrivalPtr arrival = find_unexpected(context, tag, source);
  return arrival ? arrival->source : -1;
}

Request* Inbox::take_posted(int source, const FrameHeader& header) {
  for (auto it = posted_.begin(); it != posted_.end();) {
    Request& request = **it;
    if (request.tag != header.tag || request.group->context != header.context ||
        (request.peer != source && request.peer != kAnySource)) {
      ++it;
      continue;
    }
    it = posted_.erase(it);
    if (agrees(request, header)) return &request;
    completions_.fail(request, mismatch(request, source, header));
  }
  return nullptr;
}

void Inbox::on_frame(int source, const Frame& frame) {
  switch (frame.header.kind) {
    case FrameKind::message: return on_message(source, frame.header, frame.payload, frame.bytes);
    case FrameKind::more: return on_data(source, kEagerId, frame);
    case FrameKind::ready_to_send: return on_offer(source, frame);
    case FrameKind::data: return on_data(source, frame.header.count, frame);
    case FrameKind::piece: return on_piece(source, frame.header);
    case FrameKind::withdraw: {
      const auto& incomplete = sources_[source].incomplete;
      const auto found = incomplete.find(frame.header.count);
      if (found != incomplete.end()) drop(found->second);
      return;
    }
    default: throw ProtocolError("a frame has an unknown kind");
  }
}

void Inbox::deliver_own(const Request& send) {
  const FrameHeader header = send.header(FrameKind::message);
  if (send.side) return keep_whole(make_arrival(send.peer, header), send);
  on_message(send.peer, header, send.data.data(), send.data.size());
}

Inbox::ArrivalPtr Inbox::make_arrival(int source, const FrameHeader& header) {
  const size_t bytes = header.count * size_of(header.dtype);
  return std::make_shared<Arrival>(Arrival{source, header, next_order_++, bytes});
}

void Inbox::on_message(int source, const FrameHeader& header, const std::byte* payload,
                       size_t bytes) {
  check_envelope(header);
  const size_t total = header.count * size_of(header.dtype);
  const bool whole = bytes == total;
  if (!whole && (bytes > total || total > peers_[source]->in.capacity() ||
                 sources_[source].incomplete.contains(kEagerId))) {
    throw ProtocolError("a message's frames do not add up");
  }
  // Before anything changes, since it may throw.
  Bytes storage(header.dtype == DType::object ? total : 0);
  Request* request = take_posted(source, header);
  if (request && whole && header.dtype != DType::object && !request->side) {
    copy_bytes(request->data.data(), payload, bytes);
    request->source = source;
    return completions_.finish(*request);
  }
  const ArrivalPtr arrival = make_arrival(source, header);
  arrival->storage = std::move(storage);
  arrival->target = arrival->storage.block();
  if (request) bind(arrival, *request);
  if (!arrival->receive) {
    buffer(*arrival);
    unexpected_.emplace(arrival->key(), arrival);
  }
  if (!whole) sources_[source].incomplete.emplace(kEagerId, arrival);
  copy_bytes(arrival->target.data(), payload, bytes);
  arrival->received = bytes;
  if (whole) complete(arrival);
}

void Inbox::on_offer(int source, const Frame& frame) {
  check_envelope(frame.header);
  const ArrivalPtr arrival = make_arrival(source, frame.header);
  if (frame.bytes != sizeof(Offer)) throw ProtocolError("an offer has the wrong length");
  std::memcpy(&arrival->offer, frame.payload, sizeof(Offer));
  const bool bad_ticket =
      arrival->direct() && (arrival->offer.ticket >= Ring::kTickets || !peers_[source]->direct);
  if (bad_ticket || arrival->offer.id == kEagerId ||
      !sources_[source].incomplete.emplace(arrival->offer.id, arrival).second) {
    throw ProtocolError("an offer has an impossible ticket or id");
  }
  arrival->stage = Arrival::Stage::held;
  ++held_count_;
  if (is_withdrawn(*arrival)) return;
  if (Request* request = take_posted(source, frame.header)) return bind(arrival, *request);
  unexpected_.emplace(arrival->key(), arrival);
  // A collective's message needs no taking in: its receive is about to be posted.
  if (is_step(frame.header.tag)) return;
  auto& held = sources_[source].held;
  while (!held.empty() && held.front()->stage != Arrival::Stage::held) held.pop_front();
  held.push_back(arrival);
}

void Inbox::on_data(int source, uint64_t id, const Frame& frame) {
  const auto found = sources_[source].incomplete.find(id);
  if (found == sources_[source].incomplete.end()) return;  // Its group was destroyed.
  Arrival& arrival = *found->second;
  if (arrival.stage != Arrival::Stage::moving || arrival.direct() || arrival.on_gpu ||
      frame.bytes > arrival.bytes - arrival.received) {
    throw ProtocolError("data does not fit its message");
  }
  copy_piece(arrival.target.data() + arrival.received, frame.payload, frame.bytes, arrival.bytes);
  arrival.received += frame.bytes;
  if (arrival.received == arrival.bytes) complete(ArrivalPtr(found->second));
}

void Inbox::bind(const ArrivalPtr& arrival, Request& request) {
  try {
    map_source(*arrival);
    if (arrival->gpu_storage) {
      // It ends its way there, and is then copied.
    } else if (request.side && arrival->stage == Arrival::Stage::held &&
               arrival->offer.ticket == Offer::kOnGpu) {
      choose_pipe(*arrival);
      arrival->target = request.data;
      arrival->stream = *request.side;
    } else if (request.dtype != DType::object && !request.side) {
      // What was buffered so far moves over, and the rest goes straight to the receiver.
      copy_bytes(request.data.data(), arrival->target.data(), arrival->received);
      arrival->target = request.data;
      arrival->storage = {};
    } else if (arrival->storage.size() != arrival->bytes) {
      arrival->storage = Bytes(arrival->bytes);
      arrival->target = arrival->storage.block();
    }
  } catch (const Error& error) {
    unexpected_.emplace(arrival->key(), arrival);
    if (arrival->stage == Arrival::Stage::held) sources_[arrival->source].held.push_back(arrival);
    completions_.fail(request, error);
    if (Request* next = take_posted(arrival->source, arrival->header)) bind(arrival, *next);
    return;
  }
  unexpected_.erase(arrival->key());
  refund(*arrival);
  arrival->receive = &request;
  if (arrival->stage == Arrival::Stage::held) start(arrival);
  if (arrival->stage == Arrival::Stage::complete) hand_over(arrival);
}

void Inbox::buffer(Arrival& arrival) {
  if (arrival.on_gpu) {
    buffer_on_gpu(arrival);
  } else if (arrival.storage.size() != arrival.bytes) {
    arrival.storage = Bytes(arrival.bytes);
    copy_bytes(arrival.storage.data(), arrival.target.data(), arrival.received);
    arrival.target = arrival.storage.block();
  }
  charge(arrival);
}

// A copy that has begun cannot be taken back, so a lack of address space must show before that.
void Inbox::map_source(const Arrival& arrival) {
  if (arrival.stage == Arrival::Stage::held && arrival.direct())
    peers_[arrival.source]->direct->map(arrival.offer.source, arrival.bytes);
}

void Inbox::start(const ArrivalPtr& arrival) {
  arrival->stage = Arrival::Stage::moving;
  --held_count_;
  Outbox& outbox = *outboxes_[arrival->source];
  if (!arrival->direct()) {
    return outbox.notify(
        {.kind = FrameKind::clear_to_send, .tag = arrival->on_gpu, .count = arrival->offer.id});
  }
  pulling_.push_back(arrival);
  // A buffered message gets no help, because a receive may redirect it at any moment.
  if (!arrival->receive || arrival->receive->has_timeout) return;
  const DirectAccess& access = *peers_[arrival->source]->direct;
  const Location target = access.locate(arrival->target);
  if (access.reaches(target)) {
    outbox.notify({.kind = FrameKind::help, .count = arrival->offer.id}, &target, sizeof target);
  }
}

bool Inbox::take_in() {
  bool moved = false;
  for (Source& source : sources_) {
    for (; !source.held.empty(); source.held.pop_front()) {
      const ArrivalPtr& arrival = source.held.front();
      if (arrival->stage != Arrival::Stage::held) continue;
      const bool within_limit = buffered_bytes_ + arrival->bytes <= settings_.buffer_limit;
      if (!within_limit && source.buffered_messages != 0) break;
      if (arrival->offer.ticket == Offer::kOnGpu) try_buffering_on_gpu(*arrival);
      map_source(*arrival);
      buffer(*arrival);
      arrival->taken_in = true;
      ++taking_in_;
      start(arrival);
      moved = true;
    }
  }
  return moved;
}

bool Inbox::progress() {
  if (pulling_.empty()) return false;
  bool moved = false;
  // Oldest first, one chunk a call. Pulling may append to the list, so no iterator is kept.
  for (size_t i = 0; i < pulling_.size() && !moved; ++i) moved = pull(ArrivalPtr(pulling_[i]));
  return moved;
}

bool Inbox::pull(const ArrivalPtr& arrival) {
  Peer& peer = *peers_[arrival->source];
  Ticket& ticket = peer.in.shared().tickets[arrival->offer.ticket];
  const Chunks chunks(arrival->bytes, settings_.tuning);
  if (ticket.state.load(std::memory_order_acquire) != Ticket::open) return drop(arrival), true;

  if (!arrival->all_claimed) {
    if (ticket.claimed.fetch_add(1, std::memory_order_relaxed) < chunks.count) {
      const Block piece = clip(arrival->target, arrival->received, chunks.bytes);
      arrival->copy_error = peer.direct->read(arrival->offer.source, arrival->received, piece);
      arrival->received += piece.size();
      ++arrival->pulled;
      if (arrival->copy_error == 0) return true;
      // Claim the rest, so that the sender stops writing before we give up.
      const uint64_t claimed = ticket.claimed.fetch_add(chunks.count, std::memory_order_relaxed);
      arrival->pulled += chunks.count - std::min(claimed, chunks.count);
    }
    arrival->all_claimed = true;
  }
  // Acquire: the sender's chunks are in our buffer.
  if (arrival->pulled + ticket.pushed.load(std::memory_order_acquire) < chunks.count) return false;

  if (const int code = arrival->copy_error) {
    if (code == ESRCH) return false;  // The messenger is about to hear of the sender's death.
    // A withdrawal is no fault of this receive, which goes back to waiting.
    const bool withdrawn = ticket.state.load(std::memory_order_acquire) != Ticket::open;
    if (!withdrawn && arrival->receive) {
      completions_.fail(*std::exchange(arrival->receive, nullptr),
                        direct_copy_error(arrival->source, code));
    }
    return drop(arrival), true;
  }
  // Release: our reads are over before the sender can see `taken` and reuse its buffer.
  auto state = Ticket::open;
  if (ticket.state.compare_exchange_strong(state, Ticket::taken, std::memory_order_acq_rel)) {
    arrival->received = arrival->bytes;
    complete(arrival);
  } else {
    drop(arrival);
  }
  return true;
}

void Inbox::end_transfer(Arrival& arrival, Arrival::Stage stage) {
  const Arrival::Stage before = std::exchange(arrival.stage, stage);
  if (before >= Arrival::Stage::complete) return;
  if (before == Arrival::Stage::held) --held_count_;
  if (arrival.taken_in) --taking_in_;
  auto& incomplete = sources_[arrival.source].incomplete;
  const auto found = incomplete.find(arrival.offer.id);
  if (found != incomplete.end() && found->second.get() == &arrival) incomplete.erase(found);
  if (arrival.direct()) {
    std::erase_if(pulling_, [&](const ArrivalPtr& other) { return other.get() == &arrival; });
    outboxes_[arrival.source]->notify({.kind = FrameKind::finished, .count = arrival.offer.id});
  }
}

void Inbox::complete(const ArrivalPtr& arrival) {
  end_transfer(*arrival, Arrival::Stage::complete);
  if (arrival->receive) hand_over(arrival);
}

void Inbox::hand_over(const ArrivalPtr& arrival) {
  Request& request = *std::exchange(arrival->receive, nullptr);
  try {
    if (arrival->gpu_storage || (request.side && !arrival->on_gpu)) copy_across(*arrival, request);
  } catch (const Error& error) {
    charge(*arrival);
    unexpected_.emplace(arrival->key(), arrival);
    completions_.fail(request, error);
    if (Request* next = take_posted(arrival->source, arrival->header)) bind(arrival, *next);
    return;
  }
  request.source = arrival->source;
  if (request.dtype == DType::object) request.object = std::move(arrival->storage);
  arrival->storage = {};
  arrival->gpu_storage.reset();
  completions_.finish(request);
}

void Inbox::charge(Arrival& arrival) {
  if (is_step(arrival.header.tag)) return;
  constexpr size_t kBookkeeping = 256;  // So that empty messages count too.
  Source& source = sources_[arrival.source];
  arrival.charged = arrival.bytes + kBookkeeping;
  buffered_bytes_ += arrival.charged;
  source.buffered_messages += arrival.header.tag >= 0;  // An object and its GPU tensors are one.
  if (buffered_bytes_ > settings_.buffer_limit && !source.throttled && peers_[arrival.source]) {
    source.throttled = throttling_ = true;
    peers_[arrival.source]->throttle(true);
  }
}

void Inbox::refund(Arrival& arrival) {
  if (arrival.charged == 0) return;
  buffered_bytes_ -= std::exchange(arrival.charged, 0);
  sources_[arrival.source].buffered_messages -= arrival.header.tag >= 0;
  if (!throttling_ || buffered_bytes_ > settings_.buffer_limit) return;
  throttling_ = false;
  for (size_t rank = 0; rank < sources_.size(); ++rank) {
    if (std::exchange(sources_[rank].throttled, false)) peers_[rank]->throttle(false);
  }
}

}  // namespace mesh
