#include "p2p/outbox.h"

#include <algorithm>

#include "p2p/direct_copy.h"

namespace mesh {

Outbox::Outbox(Peer& peer, const Tuning& tuning, Completions& completions, GpuLine gpu)
    : gpu(std::move(gpu)),
      peer_(peer),
      tuning_(tuning),
      completions_(completions),
      frame_bytes_(std::min<size_t>(tuning.frame_bytes, peer.out.largest_payload())),
      // An eager message must fit into the ring whole, so that it never has to be taken back.
      eager_bytes_(std::min<size_t>(
          {tuning.eager_bytes, peer.out.capacity() / 2, frame_bytes_ * Ring::kSlots / 2})) {}

void Outbox::send(Request& request) {
  if (!backlog_.empty() || !try_send(request)) return backlog_.push_back({&request, {}, {}, 0});
  peer_.wake();
  if (!leaving_.empty()) finish_departed();
}

void Outbox::notify(const FrameHeader& header, const void* payload, size_t bytes) {
  Queued queued{nullptr, header, {}, bytes};
  copy_bytes(queued.payload.data(), payload, bytes);
  backlog_.push_back(queued);
  if (flush_backlog()) peer_.wake();
}

bool Outbox::try_send(Request& request) {
  // The flag is only advice: what slips past it is bounded by the size of the ring.
  const bool throttled =
      !is_step(request.tag) && peer_.out.shared().throttled.load(std::memory_order_relaxed);
  if (throttled || request.side) return try_offer(request);
  if (try_bounce(request)) return true;
  return request.data.size() > eager_bytes_ ? try_offer(request) : try_send_eagerly(request);
}

bool Outbox::try_bounce(Request& request) {
  const Block data = request.data;
  if (data.size() <= frame_bytes_ / 4 || data.size() > peer_.bounce_buffers.bytes()) return false;
  // The peer can copy from a shared buffer by itself, and so only once.
  if (data.size() > eager_bytes_ && peer_.direct->locate(data).shared()) return false;
  if (!peer_.out.has_room(divide_up(data.size(), frame_bytes_), sizeof(BounceBuffers::Piece)))
    return false;
  const int buffer = peer_.bounce_buffers.take();
  if (buffer == BounceBuffers::kNone) return false;
  for (uint32_t offset = 0; offset < data.size();) {
    const Block part = clip(data, offset, frame_bytes_);
    peer_.bounce_buffers.fill(buffer, offset, part);
    const auto bytes = static_cast<uint32_t>(part.size());
    const BounceBuffers::Piece piece{BounceBuffers::translate(buffer), offset, bytes,
                                     offset + bytes == data.size()};
    peer_.out.push(request.header(FrameKind::bounced), &piece, sizeof piece);
    offset += bytes;
  }
  all_written(request);
  return true;
}

bool Outbox::try_send_eagerly(Request& request) {
  RingWriter& ring = peer_.out;
  const Block data = request.data;
  FrameHeader header = request.header(FrameKind::message);
  const size_t first = std::min(data.size(), frame_bytes_);
  if (!ring.has_room(first == data.size() ? 1 : divide_up(data.size(), first), first)) return false;
  ring.push(header, data.data(), first);
  // In several frames, so that the receiver copies out while we copy in.
  header.kind = FrameKind::more;
  for (size_t offset = first; offset < data.size(); offset += frame_bytes_) {
    const Block piece = clip(data, offset, frame_bytes_);
    ring.push(header, piece.data(), piece.size());
  }
  all_written(request);
  return true;
}

bool Outbox::try_discard(Request& request) {
  if (!request.side && try_bounce(request)) return true;
  if (request.data.size() > eager_bytes_) return false;
  if (request.side) {
    last_message_frame_ = ~uint64_t{0};
    return completions_.finish(request), true;
  }
  if (!try_send_eagerly(request)) return false;
  if (peer_.remote) cancel(request, nullptr);
  return true;
}

void Outbox::all_written(Request& request) {
  if (!is_step(request.tag)) last_message_frame_ = peer_.out.frames_written();
  if (peer_.remote) return leaving_.push_back({&request, peer_.out.frames_written()});
  completions_.finish(request);
}

bool Outbox::finish_departed() {
  const size_t before = leaving_.size();
  for (; !leaving_.empty() && leaving_.front().second <= peer_.out.frames_read();
       leaving_.pop_front()) {
    completions_.finish(*leaving_.front().first);
  }
  return leaving_.size() != before;
}

bool Outbox::try_offer(Request& request) {
  if (!peer_.out.has_room(1, sizeof(Offer))) return false;
  Offer offer{next_id_++, Offer::kNoTicket, {}};
  if (request.side) {
    offer.source.address = pipe_address_;
  } else if (peer_.direct && request.data.size() > eager_bytes_) {
    offer.source = peer_.direct->locate(request.data);
    if (peer_.direct->reaches(offer.source)) offer.ticket = take_ticket();
  }
  request.order = offer.id;
  offers_.emplace(offer.id, Offered{&request, offer.ticket});
  if (request.side) offer.ticket = Offer::kOnGpu;
  peer_.out.push(request.header(FrameKind::ready_to_send), &offer, sizeof offer);
  return true;
}

uint64_t Outbox::take_ticket() {
  for (size_t index = 0; index < Ring::kTickets; ++index) {
    if (tickets_in_use_[index]) continue;
    tickets_in_use_[index] = true;
    // Relaxed: the offer's frame publishes these.
    Ticket& ticket = peer_.out.shared().tickets[index];
    ticket.state.store(Ticket::open, std::memory_order_relaxed);
    ticket.claimed.store(0, std::memory_order_relaxed);
    ticket.pushed.store(0, std::memory_order_relaxed);
    return index;
  }
  return Offer::kNoTicket;
}

void Outbox::on_reply(const Frame& frame) {
  const uint64_t id = frame.header.count;
  const auto found = offers_.find(id);
  if (found == offers_.end()) return;  // Withdrawn while the reply was on its way.
  Offered& offered = found->second;
  const bool direct = offered.ticket != Offer::kNoTicket;
  if (frame.header.kind == FrameKind::clear_to_send && !direct) {
    offered.to_gpu = frame.header.tag == 1;
    (offered.request->side ? gpu_streams_ : streams_).push_back(id);
  } else if (frame.header.kind == FrameKind::help && direct && frame.bytes == sizeof(Location)) {
    std::memcpy(&offered.target, frame.payload, sizeof(Location));
    try {
      if (offered.request) peer_.direct->map(offered.target, offered.request->data.size());
      helping_.push_back(id);
    } catch (const Error&) {
      // There is no room to map the receiver's buffer, so the receiver copies all chunks itself.
    }
  } else if (frame.header.kind == FrameKind::finished) {
    const bool taken = direct && peer_.out.shared().tickets[offered.ticket].state.load(
                                     std::memory_order_acquire) == Ticket::taken;
    if (direct) tickets_in_use_[offered.ticket] = false;
    if (offered.request && taken) {
      completions_.finish(*offered.request);
    } else if (offered.request) {
      completions_.fail(
          *offered.request,
          Error(Failure::other,
                concat("rank ", offered.request->peer, " discarded ", offered.request->describe(),
                       ": it destroyed the group, its endpoint raised, or its copy failed")));
    }
    offers_.erase(found);
  } else {
    throw ProtocolError("a reply does not fit its offer");
  }
}

bool Outbox::progress() {
  const bool moved = flush_backlog() || (backlog_.empty() && (help() || stream()));
  if (moved) peer_.wake();
  return finish_departed() || moved;
}

bool Outbox::flush_backlog() {
  bool moved = false;
  for (; !backlog_.empty(); backlog_.pop_front(), moved = true) {
    const Queued& queued = backlog_.front();
    if (queued.request) {
      if (!try_send(*queued.request)) break;
    } else {
      if (!peer_.out.has_room(1, queued.bytes)) break;
      peer_.out.push(queued.header, queued.payload.data(), queued.bytes);
    }
  }
  return moved;
}

bool Outbox::stream() {
  bool moved = false;
  for (size_t sent = 0; !streams_.empty() && sent < peer_.out.capacity(); sent += frame_bytes_) {
    const auto found = offers_.find(streams_.front());
    if (found == offers_.end()) {
      streams_.pop_front();
      moved = true;
      continue;
    }
    Offered& offered = found->second;
    const Block piece = clip(offered.request->data, offered.moved, frame_bytes_);
    if (!peer_.out.has_room(1, piece.size())) break;
    peer_.out.push({.kind = FrameKind::data, .count = found->first}, piece.data(), piece.size());
    moved = true;
    offered.moved += piece.size();
    if (offered.moved == offered.request->data.size()) {
      all_written(*offered.request);
      offers_.erase(found);
    }
  }
  return moved;
}

bool Outbox::progress_on_gpu() {
  bool moved = gpu.made && gpu.made->progress();
  while (!gpu_streams_.empty() && backlog_.empty()) {
    const auto found = offers_.find(gpu_streams_.front());
    if (found != offers_.end()) {
      auto& [id, offered] = *found;
      if (!(offered.to_gpu ? push_piece(id, offered) : push_downloaded(id, offered))) break;
      moved = true;
      if (offered.moved != offered.request->data.size()) continue;
      all_written(*offered.request);
      offers_.erase(found);
    }
    gpu_streams_.pop_front();
  }
  if (moved) peer_.wake();
  return moved;
}

bool Outbox::push_piece(uint64_t id, Offered& offered) {
  const Block piece = clip(offered.request->data, offered.moved, tuning_.gpu_piece_bytes);
  if (!peer_.out.has_room(1, 0) || !gpu.pipe(*this).try_push(piece, *offered.request->side))
    return false;
  peer_.out.push({.kind = FrameKind::piece, .tag = static_cast<int32_t>(piece.size()), .count = id},
                 nullptr, 0);
  offered.moved += piece.size();
  return true;
}

bool Outbox::push_downloaded(uint64_t id, Offered& offered) {
  if (!download_) download_ = gpu.access.make_download();
  const Request& request = *offered.request;
  const Block piece =
      clip(download_->fetch(id, request.data, offered.moved, *request.side), 0, frame_bytes_);
  if (piece.empty() || !peer_.out.has_room(1, piece.size())) return false;
  peer_.out.push({.kind = FrameKind::data, .count = id}, piece.data(), piece.size());
  offered.moved += piece.size();
  return true;
}

bool Outbox::help() {
  if (helping_.empty()) return false;
  const auto found = offers_.find(helping_.front());
  if (found != offers_.end() && found->second.request) {
    Offered& offered = found->second;
    const Block data = offered.request->data;
    Ticket& ticket = peer_.out.shared().tickets[offered.ticket];
    const Chunks chunks(data.size(), tuning_);
    // Relaxed: the claim only divides the work. The receiver waits for every chunk claimed here.
    if (ticket.claimed.fetch_add(1, std::memory_order_relaxed) < chunks.count) {
      const size_t offset = (chunks.count - ++offered.moved) * chunks.bytes;
      const int code =
          peer_.direct->write(offered.target, offset, clip(data, offset, chunks.bytes));
      if (code == 0) {
        ticket.pushed.fetch_add(1, std::memory_order_release);
        return true;
      }
      // If the receiver is gone, the messenger will end the request with that news.
      if (code != ESRCH) {
        cancel(*offered.request,
               std::make_exception_ptr(direct_copy_error(offered.request->peer, code)));
      }
    }
  }
  helping_.pop_front();
  return true;
}

std::vector<Request*> Outbox::sends() const {
  std::vector<Request*> requests;
  for (const Queued& queued : backlog_) {
    if (queued.request) requests.push_back(queued.request);
  }
  for (const auto& [id, offered] : offers_) {
    if (offered.request) requests.push_back(offered.request);
  }
  for (const auto& [request, frame] : leaving_) requests.push_back(request);
  return requests;
}

void Outbox::cancel(Request& request, std::exception_ptr reason) {
  if (std::erase_if(leaving_, [&](const auto& entry) { return entry.first == &request; }) != 0) {
    return completions_.finish(request);
  }
  const auto found = offers_.find(request.order);
  if (found == offers_.end() || found->second.request != &request) {
    const auto queued = std::ranges::find(backlog_, &request, &Queued::request);
    if (queued != backlog_.end()) backlog_.erase(queued);
    return completions_.finish(request, std::move(reason));
  }
  const uint64_t id = found->first;
  if (const uint64_t ticket = found->second.ticket; ticket == Offer::kNoTicket) {
    offers_.erase(found);
  } else {
    found->second.request = nullptr;
    // Acquire: if the receiver won, its reads of the buffer are over. If we win, it discards them.
    auto state = Ticket::open;
    if (!peer_.out.shared().tickets[ticket].state.compare_exchange_strong(
            state, Ticket::withdrawn, std::memory_order_acq_rel)) {
      return completions_.finish(request);
    }
  }
  completions_.finish(request, std::move(reason));
  // Only queued: flushing here could finish other sends that our caller is about to cancel.
  backlog_.push_back({nullptr, {.kind = FrameKind::withdraw, .count = id}, {}, 0});
}

void Outbox::clear() {
  backlog_.clear();
  offers_.clear();
  streams_.clear();
  helping_.clear();
  gpu_streams_.clear();
  download_.reset();
  gpu.made.reset();
}

}  // namespace mesh
