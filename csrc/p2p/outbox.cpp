#include "p2p/outbox.h"

#include <algorithm>

#include "memory/huge_pages.h"
#include "p2p/direct_copy.h"
#include "transport/shm/shm_connection.h"

namespace mesh {
namespace {

// Between hosts, each frame is a system call and each rendezvous a round trip, so both are larger.
constexpr size_t kNetworkScale = 8;

// A first send to another host waits for the handshake, since until then the message would be lost
// with this process. A stopped peer cannot answer, and holds up an eager send for only this long.
constexpr Duration kAnswerWithin = 500ms;

// Small frames let a local receiver copy out while we copy in.
size_t frame_bytes_for(const Tuning& tuning, size_t ring_capacity, bool is_remote) {
  return std::min<size_t>(tuning.frame_bytes * (is_remote ? kNetworkScale : 1), ring_capacity / 4);
}

// A message without a main buffer is taken to lie on small pages.
bool source_suits_direct_copy(const Request& send) {
  const Block buffer = send.main_buffer();
  return buffer.empty() ? !is_amd() : suits_direct_copy(buffer);
}

}  // namespace

// An eager message must fit into the ring whole, so that it never has to be taken back.
size_t eager_limit(const Tuning& tuning, size_t ring_capacity, bool is_remote) {
  return std::min<size_t>({tuning.eager_bytes * (is_remote ? kNetworkScale : 1), ring_capacity / 2,
                           frame_bytes_for(tuning, ring_capacity, is_remote) * Ring::kSlots / 2});
}

Outbox::Outbox(int rank, Connection& connection, const Context& context)
    : gpu(context.gpu, rank),
      connection_(connection),
      tuning_(context.settings.tuning),
      completions_(context.completions),
      busy_(context.busy),
      is_crowded_(context.settings.crowded),
      frame_bytes_(frame_bytes_for(tuning_, connection.out.capacity(), connection.is_remote())),
      eager_bytes_(eager_limit(tuning_, connection.out.capacity(), connection.is_remote())) {}

void Outbox::list_if_busy() {
  if (!is_listed && busy()) is_listed = true, busy_.push_back(this);
}

void Outbox::send(Request& request) {
  if (owes_frames() || !try_send(request)) {
    queued_.push_back(request);
    return list_if_busy();
  }
  connection_.wake();
  if (!leaving_.empty()) finish_departed(), list_if_busy();
}

void Outbox::notify(const FrameHeader& header, const void* payload, size_t bytes) {
  if (is_closed_) return;
  connection_.post(header, payload, bytes);
  list_if_busy();
}

bool Outbox::try_send(Request& request) {
  if (request.scope != scope_ && !try_name_scope(request)) return false;
  // The flag is only advice, since what slips past it is bounded by the size of the ring.
  const bool throttled =
      !is_step(request.tag) && connection_.out.shared().throttled.load(std::memory_order_relaxed);
  if (throttled || request.side) return try_announce(request);
  if (!is_ready_) [[unlikely]] {
    // The handshake decides the route of a larger message, and does not wait for the peer's calls.
    is_ready_ = connection_.is_ready();
    if (!is_ready_)
      return !request.gathered && request.data.size() <= eager_bytes_ && try_send_eagerly(request);
  }
  if (request.gathered) return try_announce(request);
  if (try_bounce(request)) return true;
  return request.data.size() > eager_bytes_ ? try_announce(request) : try_send_eagerly(request);
}

// A scope's id does not fit beside a small message in one cache line, so only changes are sent.
bool Outbox::try_name_scope(const Request& request) {
  if (is_step(request.tag)) return true;
  if (!connection_.out.has_room(1, 0)) return false;
  connection_.out.push({.kind = FrameKind::scope, .count = scope_ = request.scope}, nullptr, 0);
  connection_.wake();  // The message itself may not fit until the peer has read this.
  return true;
}

// Staging needs the sender to take part, which an asynchronous one may be too busy for.
bool Outbox::prefers_direct_copy(const Request& request) const {
  if (!connection_.local()->copies_directly()) return false;
  if (is_crowded_ || request.self) return true;
  return source_suits_direct_copy(request);
}

// With only one chunk for each side, the slower side decides. Pinning the receiver's small pages
// for half the message takes longer than it takes the receiver to read all of it from huge ones.
bool Outbox::would_help_delay(const Request& request, bool target_suits) const {
  return !target_suits && request.bytes() <= 2 * tuning_.chunk_bytes &&
         source_suits_direct_copy(request);
}

bool Outbox::try_bounce(Request& request) {
  const Block data = request.data;
  BounceBuffers& buffers = connection_.bounce_buffers;
  if (data.size() <= frame_bytes_ / 4 || !buffers.can_carry(data.size())) return false;
  // The peer can copy from a shared buffer by itself, and so only once.
  if (data.size() > eager_bytes_ && connection_.local()->locate(data).shared()) return false;
  // A collective's block gets no answer that would bring the buffer back.
  if (data.size() > eager_bytes_ && is_step(request.tag)) return false;
  // A piece never spans two buffers, which can take one more frame.
  if (!connection_.out.has_room(divide_up(data.size(), frame_bytes_) + 1,
                                sizeof(BounceBuffers::Piece)))
    return false;
  // The shares are equal, so that an answer of this size finds either buffer warm throughout.
  const size_t count = divide_up(data.size(), buffers.bytes());
  const size_t share = round_up(divide_up(data.size(), count), kCacheLine);
  for (size_t start = 0; start < data.size(); start += share) {
    const Block contents = clip(data, start, share);
    const int buffer = buffers.take();
    for (uint32_t offset = 0; offset < contents.size();) {
      const Block part = clip(contents, offset, frame_bytes_);
      buffers.fill(buffer, offset, part);
      const auto bytes = static_cast<uint32_t>(part.size());
      const BounceBuffers::Piece piece{BounceBuffers::translate(buffer), offset, bytes,
                                       start + offset == 0, offset + bytes == contents.size()};
      connection_.out.push(request.header(FrameKind::bounced), &piece, sizeof piece);
      offset += bytes;
    }
  }
  all_written(request);
  return true;
}

bool Outbox::try_send_eagerly(Request& request) {
  RingWriter& ring = connection_.out;
  const Block data = request.data;
  FrameHeader header = request.header(FrameKind::message);
  const size_t first = std::min(data.size(), frame_bytes_);
  if (!ring.has_room(first == data.size() ? 1 : divide_up(data.size(), first), first)) return false;
  connection_.push(header, data.first(first), first < data.size());
  header.kind = FrameKind::more;
  for (size_t offset = first; offset < data.size(); offset += frame_bytes_)
    connection_.push(header, clip(data, offset, frame_bytes_), offset + frame_bytes_ < data.size());
  all_written(request);
  return true;
}

void Outbox::all_written(Request& request) {
  const uint64_t last_frame = connection_.out.frames_written();
  if (!is_step(request.tag)) last_message_frame_ = last_frame;
  if (connection_.is_remote() && connection_.out.frames_read() < last_frame)
    return leaving_.push_back({&request, last_frame});
  completions_.finish(request);
}

bool Outbox::finish_departed() {
  const size_t before = leaving_.size();
  const bool is_peer_late =
      before != 0 && !connection_.is_established() && Clock::now() - since_ > kAnswerWithin;
  const uint64_t departed = is_peer_late ? UINT64_MAX : connection_.out.frames_read();
  for (; !leaving_.empty() && leaving_.front().second <= departed; leaving_.pop_front())
    completions_.finish(*leaving_.front().first);
  return leaving_.size() != before;
}

bool Outbox::try_announce(Request& request) {
  if (!connection_.out.has_room(1, sizeof(ReadyToSend))) return false;
  ReadyToSend announcement{next_id_++, ReadyToSend::kStreamed, 0, {}};
  if (request.side) {
    announcement.source.address = pipe_address_;
  } else if (ShmConnection* local = connection_.local();
             local && request.bytes() > eager_bytes_ && local->is_ready()) {
    announcement.source =
        local->locate(request.gathered ? request.gathered->table() : request.data);
    announcement.gathered = request.gathered ? request.gathered->count() : 0;
    if (announcement.source.shared() || prefers_direct_copy(request))
      announcement.copy = take_copy_state();
  }
  request.order = announcement.id;
  rendezvous_.emplace(announcement.id, Rendezvous{&request, announcement.copy});
  if (request.side) announcement.copy = ReadyToSend::kOnGpu;
  connection_.out.push(request.header(FrameKind::ready_to_send), &announcement,
                       sizeof announcement);
  return true;
}

uint32_t Outbox::take_copy_state() {
  for (uint32_t index = 0; index < Ring::kCopies; ++index) {
    if (copies_in_use_[index]) continue;
    copies_in_use_[index] = true;
    // These can be relaxed, because the frame that follows publishes them.
    CopyState& state = copy_state(index);
    state.outcome.store(CopyState::open, std::memory_order_relaxed);
    state.claimed.store(0, std::memory_order_relaxed);
    state.pushed.store(0, std::memory_order_relaxed);
    return index;
  }
  return ReadyToSend::kStreamed;
}

void Outbox::on_reply(const Frame& frame) {
  const uint64_t id = frame.header.count;
  const auto found = rendezvous_.find(id);
  if (found == rendezvous_.end()) return;  // It was withdrawn while the reply was on its way.
  Rendezvous& rendezvous = found->second;
  Request* request = rendezvous.request;
  const bool direct = rendezvous.copy != ReadyToSend::kStreamed;
  if (frame.header.kind == FrameKind::clear_to_send && !direct) {
    rendezvous.to_gpu = frame.header.tag == 1;
    (request->side ? gpu_streams_ : streams_).push_back(id);
  } else if (frame.header.kind == FrameKind::help && direct) {
    if (request && would_help_delay(*request, frame.header.tag == 1)) return;
    rendezvous.target = frame.payload_as<Location>();
    try {
      if (request) connection_.local()->map(rendezvous.target, request->bytes());
      helping_.push_back(id);
    } catch (const Error&) {
      // There is no room to map the receiver's buffer, so the receiver copies all chunks itself.
    }
  } else if (frame.header.kind == FrameKind::finished) {
    const bool taken =
        direct &&
        copy_state(rendezvous.copy).outcome.load(std::memory_order_acquire) == CopyState::taken;
    if (direct) copies_in_use_[rendezvous.copy] = false;
    rendezvous_.erase(found);
    if (request && taken) {
      completions_.finish(*request);
    } else if (request) {
      completions_.fail(
          *request,
          Error(Failure::other,
                concat("rank ", request->peer, " discarded ", request->describe(),
                       ": it destroyed the group, its call was cancelled, or its copy failed")));
    }
  } else {
    throw ProtocolError("a reply does not fit its rendezvous");
  }
  list_if_busy();
}

bool Outbox::progress() {
  const bool flushed = connection_.flush();
  const bool moved =
      !connection_.has_backlog() && (send_queued() || (queued_.empty() && (help() || stream())));
  if (moved) connection_.wake();
  return finish_departed() || moved || flushed;
}

bool Outbox::send_queued() {
  bool moved = false;
  for (; !queued_.empty(); moved = true) {
    // It leaves the list first, because its owner may destroy it once it has been sent.
    Request& request = *queued_.first();
    queued_.remove(request);
    if (!try_send(request)) return queued_.insert_after(nullptr, request), moved;
  }
  return moved;
}

// Larger frames are copied faster, but the receiver waits longer for the first.
size_t Outbox::stream_frame_bytes(const Request& request) const {
  if (connection_.is_remote()) return frame_bytes_;
  const size_t frames = request.bytes() / frame_bytes_;
  const size_t factor = frames >= 64 ? 4 : frames >= 12 ? 2 : 1;
  return std::min(factor * frame_bytes_, connection_.out.largest_payload());
}

bool Outbox::stream() {
  bool moved = false;
  for (size_t sent = 0; !streams_.empty() && sent < connection_.out.capacity();) {
    const auto found = rendezvous_.find(streams_.front());
    if (found == rendezvous_.end()) {
      streams_.pop_front();
      moved = true;
      continue;
    }
    auto& [id, rendezvous] = *found;
    const Request& request = *rendezvous.request;
    const Block next = request.gathered ? request.gathered->from(rendezvous.moved)
                                        : request.data.subspan(rendezvous.moved);
    const uint64_t frames = connection_.out.frames_written();
    const size_t taken = connection_.stream({.kind = FrameKind::data, .count = id}, next,
                                            stream_frame_bytes(request));
    // An empty message that the receiver's limit has held back still needs its one frame.
    if (connection_.out.frames_written() == frames) break;
    moved = true;
    sent += taken;
    rendezvous.moved += taken;
    if (rendezvous.moved == request.bytes()) {
      all_written(*rendezvous.request);
      rendezvous_.erase(found);
    }
  }
  return moved;
}

bool Outbox::help() {
  if (helping_.empty()) return false;
  const auto found = rendezvous_.find(helping_.front());
  if (found != rendezvous_.end() && found->second.request) {
    Rendezvous& rendezvous = found->second;
    Request& request = *rendezvous.request;
    const auto code = push_chunk(*connection_.local(), copy_state(rendezvous.copy), request,
                                 rendezvous.target, rendezvous.moved, tuning_);
    if (code == 0) return true;
    // If the receiver is gone, the news of that will end the request.
    if (code && code != ESRCH)
      cancel(request, std::make_exception_ptr(direct_copy_error(request.peer, *code)));
  }
  helping_.pop_front();
  return true;
}

bool Outbox::progress_on_gpu() {
  bool moved = gpu.made && gpu.made->progress();
  while (!gpu_streams_.empty() && !owes_frames()) {
    const auto found = rendezvous_.find(gpu_streams_.front());
    if (found != rendezvous_.end()) {
      auto& [id, rendezvous] = *found;
      if (!(rendezvous.to_gpu ? push_piece(id, rendezvous) : push_downloaded(id, rendezvous)))
        break;
      moved = true;
      if (rendezvous.moved != rendezvous.request->data.size()) continue;
      all_written(*rendezvous.request);
      rendezvous_.erase(found);
    }
    gpu_streams_.pop_front();
  }
  if (moved) connection_.wake(), list_if_busy();
  return moved;
}

bool Outbox::push_piece(uint64_t id, Rendezvous& rendezvous) {
  const Request& request = *rendezvous.request;
  const Block piece = clip(request.data, rendezvous.moved, tuning_.gpu_piece_bytes);
  if (!connection_.out.has_room(1, 0) || !gpu.pipe(*this).try_push(piece, *request.side))
    return false;
  notify({.kind = FrameKind::piece, .tag = static_cast<int32_t>(piece.size()), .count = id});
  rendezvous.moved += piece.size();
  return true;
}

bool Outbox::push_downloaded(uint64_t id, Rendezvous& rendezvous) {
  if (!download_) download_ = gpu.access.make_download();
  const Request& request = *rendezvous.request;
  const Block piece =
      clip(download_->fetch(id, request.data, rendezvous.moved, *request.side), 0, frame_bytes_);
  if (piece.empty() || !connection_.out.has_room(1, piece.size())) return false;
  connection_.out.push({.kind = FrameKind::data, .count = id}, piece.data(), piece.size());
  rendezvous.moved += piece.size();
  return true;
}

bool Outbox::is_flushed() const {
  if (is_closed_) return true;
  const auto is_pending = [](const auto& entry) { return entry.second.request != nullptr; };
  return !owes_frames() && leaving_.empty() && std::ranges::none_of(rendezvous_, is_pending) &&
         connection_.is_flushed() && (!gpu.made || gpu.made->flushed());
}

bool Outbox::has_sends_in(uint64_t context) const {
  const auto is_in = [&](Request* send) { return send && send->group->context == context; };
  for (Request* request = queued_.first(); request; request = request->next) {
    if (is_in(request)) return true;
  }
  return std::ranges::any_of(leaving_, is_in, [](const auto& entry) { return entry.first; }) ||
         std::ranges::any_of(rendezvous_, is_in, [](const auto& e) { return e.second.request; });
}

std::vector<Request*> Outbox::sends() const {
  std::vector<Request*> requests;
  for (Request* request = queued_.first(); request; request = request->next)
    requests.push_back(request);
  for (const auto& [id, rendezvous] : rendezvous_) {
    if (rendezvous.request) requests.push_back(rendezvous.request);
  }
  for (const auto& [request, frame] : leaving_) requests.push_back(request);
  return requests;
}

void Outbox::cancel(Request& request, std::exception_ptr reason) {
  if (std::erase_if(leaving_, [&](const auto& entry) { return entry.first == &request; }) != 0)
    return completions_.finish(request);
  const auto found = rendezvous_.find(request.order);
  if (found == rendezvous_.end() || found->second.request != &request) {
    if (request.is_listed) queued_.remove(request);
    return completions_.finish(request, std::move(reason));
  }
  const uint64_t id = found->first;
  if (const uint32_t copy = found->second.copy; copy == ReadyToSend::kStreamed) {
    rendezvous_.erase(found);
    // Steps pair up by their order, so this one keeps its place at the receiver, and no later one
    // can pass for it. The receiver's wait ends with the news that the collective has failed.
    // So does a message in a broken pipe, whose receive must fail, and not wait for another.
    if (is_step(request.tag) || (request.side && gpu.has_told_peer))
      return completions_.finish(request, std::move(reason));
  } else {
    found->second.request = nullptr;
    // If the receiver has won, its reads of the buffer are over. If we win, it discards them.
    auto expected = CopyState::open;
    if (!copy_state(copy).outcome.compare_exchange_strong(expected, CopyState::withdrawn,
                                                          std::memory_order_acq_rel))
      return completions_.finish(request);
  }
  notify({.kind = FrameKind::withdraw, .count = id});
  completions_.finish(request, std::move(reason));
}

void Outbox::close() {
  is_closed_ = true;
  connection_.drop_backlog();
  rendezvous_.clear();
  streams_.clear();
  helping_.clear();
  gpu_streams_.clear();
  download_.reset();
  gpu.made.reset();
  gpu.suspected.reset();
}

}  // namespace mesh
