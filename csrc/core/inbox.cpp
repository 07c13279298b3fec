#include "core/inbox.h"

#include <algorithm>
#include <utility>

#include "core/direct_copy.h"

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

Error lost_message(const Request& request, int source) {
  return Error(Failure::peer_died,
               concat(request.describe(), " failed: rank ", source,
                      " left or died half-way through sending its message"),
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
             const Settings& settings, Completions& completions)
    : peers_(peers),
      outboxes_(outboxes),
      settings_(settings),
      completions_(completions),
      sources_(peers.size()) {}

void Inbox::receive(Request& request) {
  request.order = next_order_++;
  if (unexpected_.empty()) return posted_.push_back(&request);
  match(request);
}

// Otherwise a receive could fail to match a message that its sender had long taken back.
bool Inbox::is_withdrawn(const Arrival& arrival) const {
  return arrival.stage < Arrival::Stage::complete && arrival.offer.id != kEagerId &&
         peers_[arrival.source]->in.holds(FrameKind::withdraw, arrival.offer.id);
}

void Inbox::put_back(Request& receive) {
  const bool is_object = receive.dtype == DType::object;
  FrameHeader header = receive.header(FrameKind::message);
  if (is_object) header.count = receive.object.size();
  const ArrivalPtr arrival = make_arrival(receive.source, header);
  arrival->order = next_front_order_--;
  arrival->stage = Arrival::Stage::complete;
  arrival->received = arrival->bytes;
  arrival->storage = std::move(receive.object);
  arrival->target = is_object ? arrival->storage.block() : receive.data;
  buffer(*arrival);
  unexpected_.emplace(arrival->key(), arrival);
  if (Request* next = take_posted(arrival->source, header)) bind(arrival, *next);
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
    completions_.fail(request, lost_message(request, arrival->source));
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
    case FrameKind::offer: return on_offer(source, frame);
    case FrameKind::data: return on_data(source, frame.header.count, frame);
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
  on_message(send.peer, send.header(FrameKind::message), send.data.data(), send.data.size());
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
  if (request && whole && header.dtype != DType::object) {
    copy_bytes(request->data.data(), payload, bytes);
    request->source = source;
    return completions_.finish(*request);
  }
  const ArrivalPtr arrival = make_arrival(source, header);
  arrival->storage = std::move(storage);
  arrival->target = arrival->storage.block();
  if (request) {
    bind(arrival, *request);
  } else {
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
  if (bad_ticket || !sources_[source].incomplete.emplace(arrival->offer.id, arrival).second) {
    throw ProtocolError("an offer has an impossible ticket or id");
  }
  arrival->stage = Arrival::Stage::held;
  ++held_count_;
  if (is_withdrawn(*arrival)) return;
  if (Request* request = take_posted(source, frame.header)) return bind(arrival, *request);
  unexpected_.emplace(arrival->key(), arrival);
  // A collective's message needs no taking in: its receive is about to be posted.
  if (frame.header.tag < 0) return;
  auto& held = sources_[source].held;
  while (!held.empty() && held.front()->stage != Arrival::Stage::held) held.pop_front();
  held.push_back(arrival);
}

void Inbox::on_data(int source, uint64_t id, const Frame& frame) {
  const auto found = sources_[source].incomplete.find(id);
  if (found == sources_[source].incomplete.end()) return;  // Its group was destroyed.
  Arrival& arrival = *found->second;
  if (arrival.stage != Arrival::Stage::moving || arrival.direct() ||
      frame.bytes > arrival.bytes - arrival.received) {
    throw ProtocolError("data does not fit its message");
  }
  copy_piece(arrival.target.data() + arrival.received, frame.payload, frame.bytes, arrival.bytes);
  arrival.received += frame.bytes;
  if (arrival.received == arrival.bytes) complete(ArrivalPtr(found->second));
}

void Inbox::bind(const ArrivalPtr& arrival, Request& request) {
  if (request.dtype != DType::object) {
    // What was buffered so far moves over, and the rest goes straight to the receiver.
    copy_bytes(request.data.data(), arrival->target.data(), arrival->received);
    arrival->target = request.data;
    arrival->storage = {};
  } else if (arrival->storage.size() != arrival->bytes) {
    try {
      arrival->storage = Bytes(arrival->bytes);
    } catch (const Error& error) {
      unexpected_.emplace(arrival->key(), arrival);
      return completions_.fail(request, error);
    }
    arrival->target = arrival->storage.block();
  }
  unexpected_.erase(arrival->key());
  refund(*arrival);
  arrival->receive = &request;
  if (arrival->stage == Arrival::Stage::held) start(arrival);
  if (arrival->stage == Arrival::Stage::complete) hand_over(*arrival);
}

void Inbox::buffer(Arrival& arrival) {
  if (arrival.storage.size() != arrival.bytes) {
    arrival.storage = Bytes(arrival.bytes);
    copy_bytes(arrival.storage.data(), arrival.target.data(), arrival.received);
    arrival.target = arrival.storage.block();
  }
  charge(arrival);
}

void Inbox::start(const ArrivalPtr& arrival) {
  arrival->stage = Arrival::Stage::moving;
  --held_count_;
  Outbox& outbox = *outboxes_[arrival->source];
  if (!arrival->direct())
    return outbox.notify({.kind = FrameKind::request, .count = arrival->offer.id});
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
    outboxes_[arrival.source]->notify({.kind = FrameKind::done, .count = arrival.offer.id});
  }
}

void Inbox::complete(const ArrivalPtr& arrival) {
  end_transfer(*arrival, Arrival::Stage::complete);
  if (arrival->receive) hand_over(*arrival);
}

void Inbox::hand_over(Arrival& arrival) {
  Request& request = *std::exchange(arrival.receive, nullptr);
  request.source = arrival.source;
  request.object = std::move(arrival.storage);
  completions_.finish(request);
}

void Inbox::drop(ArrivalPtr arrival) {
  end_transfer(*arrival, Arrival::Stage::dropped);
  unexpected_.erase(arrival->key());
  refund(*arrival);
  arrival->storage = {};
  if (Request* request = std::exchange(arrival->receive, nullptr)) match(*request);
}

bool Inbox::cancel(Request& request, std::exception_ptr reason) {
  if (std::erase(posted_, &request) != 0)
    return completions_.finish(request, std::move(reason)), true;
  for (Source& source : sources_) {
    for (const auto& entry : source.incomplete) {
      if (entry.second->receive != &request) continue;
      const ArrivalPtr arrival = entry.second;
      if (arrival->direct()) return false;
      arrival->receive = nullptr;
      try {
        buffer(*arrival);
      } catch (const Error& error) {
        drop(arrival);
        completions_.fail(request,
                          Error(error.failure, concat(error.what(), "; the message is lost")));
        return true;
      }
      completions_.finish(request, std::move(reason));
      unexpected_.emplace(arrival->key(), arrival);
      if (Request* next = take_posted(arrival->source, arrival->header)) bind(arrival, *next);
      return true;
    }
  }
  return true;
}

std::vector<Request*> Inbox::receives() const {
  std::vector<Request*> requests = posted_;
  for (const Source& source : sources_) {
    for (const auto& [id, arrival] : source.incomplete) {
      if (arrival->receive) requests.push_back(arrival->receive);
    }
  }
  return requests;
}

void Inbox::drop_incomplete_from(int source) {
  auto& incomplete = sources_[source].incomplete;
  while (!incomplete.empty()) {
    const ArrivalPtr arrival = incomplete.begin()->second;
    const auto next = unexpected_.upper_bound(arrival->key());
    const auto same_line = [&](const Arrival& other) {
      return other.source == source && other.header.tag == arrival->header.tag &&
             other.header.context == arrival->header.context;
    };
    if (next == unexpected_.end() || !same_line(*next->second)) {
      drop(arrival);
      continue;
    }
    // It keeps its place, so that a later message cannot pass for it.
    end_transfer(*arrival, Arrival::Stage::dropped);
    refund(*arrival);
    if (Request* request = std::exchange(arrival->receive, nullptr))
      completions_.fail(*request, lost_message(*request, source));
  }
}

void Inbox::drop_unreceived(uint64_t context) {
  for (;;) {
    const auto found = unexpected_.lower_bound({context, INT32_MIN, 0, 0});
    if (found == unexpected_.end() || found->second->header.context != context) return;
    drop(found->second);
  }
}

std::map<int, size_t> Inbox::unreceived() const {
  std::map<int, size_t> counts;
  for (const auto& [key, arrival] : unexpected_) {
    if (arrival->header.tag >= 0 && arrival->stage != Arrival::Stage::dropped)
      ++counts[arrival->source];
  }
  return counts;
}

void Inbox::charge(Arrival& arrival) {
  if (arrival.header.tag < 0) return;
  constexpr size_t kBookkeeping = 256;  // So that empty messages count too.
  Source& source = sources_[arrival.source];
  arrival.charged = arrival.bytes + kBookkeeping;
  buffered_bytes_ += arrival.charged;
  ++source.buffered_messages;
  if (buffered_bytes_ > settings_.buffer_limit && !source.throttled && peers_[arrival.source]) {
    source.throttled = throttling_ = true;
    peers_[arrival.source]->throttle(true);
  }
}

void Inbox::refund(Arrival& arrival) {
  if (arrival.charged == 0) return;
  buffered_bytes_ -= std::exchange(arrival.charged, 0);
  --sources_[arrival.source].buffered_messages;
  if (!throttling_ || buffered_bytes_ > settings_.buffer_limit) return;
  throttling_ = false;
  for (size_t rank = 0; rank < sources_.size(); ++rank) {
    if (std::exchange(sources_[rank].throttled, false)) peers_[rank]->throttle(false);
  }
}

}  // namespace mesh
