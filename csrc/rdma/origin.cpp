#include "rdma/origin.h"

#include <algorithm>
#include <utility>

namespace mesh {
namespace {

Error describe_lost_target(PeerState state) {
  switch (state) {
    case PeerState::unreachable: return {Failure::peer_died, "its host has stopped answering"};
    case PeerState::excluded:
      return {Failure::other, "this process has closed the connection, or is exiting"};
    case PeerState::garbled: return {Failure::other, "the connection to it has failed"};
    case PeerState::refused:
      return {Failure::other, "one of the two processes has no descriptors or memory left"};
    default: return {Failure::peer_died, "that process has ended"};
  }
}

}  // namespace

std::shared_ptr<RdmaTransfer> RdmaTransfer::get(uint64_t window, std::span<const ByteRange> ranges,
                                                std::vector<Block> to) {
  const auto transfer = with_text(
      {RdmaVerb::get, window}, {reinterpret_cast<const char*>(ranges.data()), ranges.size_bytes()});
  std::erase_if(to, [](Block block) { return block.empty(); });
  std::ranges::reverse(to);
  for (const Block block : to) transfer->output_bytes_ += block.size();
  transfer->unfilled_ = std::move(to);
  return transfer;
}

std::shared_ptr<RdmaTransfer> RdmaTransfer::put(uint64_t window, Block from) {
  const auto transfer = with_text({RdmaVerb::put, window, from.size()}, "");
  transfer->unsent_ = from;
  return transfer;
}

std::shared_ptr<RdmaTransfer> RdmaTransfer::with_text(RdmaRequest request, std::string input) {
  const auto transfer = std::make_shared<RdmaTransfer>();
  transfer->request = request;
  transfer->text_ = std::move(input);
  transfer->unsent_ = std::as_writable_bytes(std::span(transfer->text_));
  return transfer;
}

void OriginSession::post(std::shared_ptr<RdmaTransfer> transfer) {
  if (failure_) return finish(*transfer, failure_);
  transfer->id_ = ++last_id_;
  // Transfers that timed out must not pile up behind a target that is stopped.
  while (!transfers_.empty() && transfers_.back()->is_done && !transfers_.back()->is_announced_)
    transfers_.pop_back();
  transfers_.push_back(std::move(transfer));
}

bool OriginSession::advance() {
  size_t sent = 0, received = 0;
  for (size_t step; sent < kTurnBytes && (step = send()) != 0;) sent += step;
  if (sent != 0) connection_->wake();
  if (!connection_->is_established()) return sent != 0;
  for (RingReader& in = connection_->in; received < kTurnBytes && in.has_frame();) {
    const Frame frame = in.front();
    receive(frame);
    in.pop(frame);
    received += sizeof frame.header + frame.bytes;
  }
  if (received != 0) connection_->announce_room();
  return sent + received != 0;
}

// Takes one step with the first unsent transfer. Returns 0 if there is none, or no room.
size_t OriginSession::send() {
  if (sent_ == transfers_.size()) return 0;
  RdmaTransfer& transfer = *transfers_[sent_];
  RingWriter& out = connection_->out;
  FrameHeader header{.kind = FrameKind::data, .count = transfer.id_};
  if (transfer.is_done && !transfer.is_announced_) {
    transfers_.erase(transfers_.begin() + static_cast<ptrdiff_t>(sent_));
  } else if (!transfer.is_announced_) {
    if (!out.has_room(1, sizeof transfer.request)) return 0;
    if (transfer.unfilled_.size() == 1)
      transfer.is_placing_ = connection_->place(transfer.id_, transfer.unfilled_.back());
    header.kind = FrameKind::message;
    connection_->push(header, bytes_of(transfer.request), true);
    transfer.is_announced_ = true;
  } else if (!transfer.is_done && !transfer.unsent_.empty()) {
    const size_t taken = connection_->stream(header, transfer.unsent_, out.largest_payload());
    transfer.unsent_ = transfer.unsent_.subspan(taken);
    if (taken != 0) connection_->wake();
    return taken;
  } else {
    if (!out.has_room(1, 0)) return 0;
    header.kind = FrameKind::finished;
    header.tag = transfer.is_done;
    connection_->push(header, {}, false);
    ++sent_;
  }
  return sizeof header;
}

void OriginSession::receive(const Frame& frame) {
  const FrameHeader& header = frame.header;
  if (sent_ == 0 || header.count != transfers_.front()->id_)
    throw ProtocolError("a frame belongs to no transfer");
  RdmaTransfer& transfer = *transfers_.front();
  if (header.kind != FrameKind::message) return transfer.is_done ? void() : fill(transfer, frame);

  std::optional<Error> error;
  if (header.tag != 0) {
    error = Error(static_cast<Failure>(header.tag - 1),
                  {reinterpret_cast<const char*>(frame.payload), frame.bytes});
  } else if (!transfer.is_done && transfer.received_ != transfer.output_bytes_) {
    throw ProtocolError("a get has ended early");
  }
  finish(transfer, std::move(error));
  transfers_.pop_front();
  --sent_;
}

void OriginSession::fill(RdmaTransfer& transfer, const Frame& frame) {
  if (frame.header.kind == FrameKind::placed) {
    transfer.received_ = frame.header.context;
  } else if (transfer.request.verb == RdmaVerb::call) {
    transfer.answer.append(reinterpret_cast<const char*>(frame.payload), frame.bytes);
  } else if (transfer.is_placing_ || frame.bytes > transfer.output_bytes_ - transfer.received_) {
    throw ProtocolError("a get is longer than was asked for");
  } else {
    for (size_t done = 0; done < frame.bytes;) {
      Block& next = transfer.unfilled_.back();
      const size_t bytes = std::min(next.size(), frame.bytes - done);
      copy_piece(next.data(), frame.payload + done, bytes, transfer.output_bytes_);
      done += bytes;
      if ((next = next.subspan(bytes)).empty()) transfer.unfilled_.pop_back();
    }
    transfer.received_ += frame.bytes;
  }
}

void OriginSession::finish(RdmaTransfer& transfer, std::optional<Error> error) {
  if (transfer.is_done) return;
  if (std::exchange(transfer.is_placing_, false)) connection_->stop_placing(transfer.id_);
  transfer.error = std::move(error);
  transfer.is_done = true;
  on_done_(transfer);
}

void OriginSession::end(PeerState state) {
  failure_ = describe_lost_target(state);
  for (const auto& transfer : std::exchange(transfers_, {})) finish(*transfer, failure_);
  sent_ = 0;
  connection_.reset();
}

}  // namespace mesh
