#include "rdma/target.h"

#include <algorithm>

#include "device/cuda/device_memory.h"

namespace mesh {
namespace {

// A shorter range shares a frame with its neighbours, at the price of a copy.
constexpr size_t kLeastStreamedRange = 32 << 10;
constexpr size_t kMostInputBytes = 256 << 20;

void require_inside(const Window& window, ByteRange range) {
  if (range.bytes > window.size() || range.offset > window.size() - range.bytes) {
    fail(Failure::bad_value, range.bytes, " bytes at the offset ", range.offset,
         " do not lie within the buffer, which has ", window.size());
  }
}

}  // namespace

bool TargetSession::advance() {
  RingReader& in = connection_->in;
  size_t moved = 0;
  while (moved < kTurnBytes) {
    if (!current_ || !current_->has_input) {
      if (!in.has_frame()) break;
      const Frame frame = in.front();
      receive(frame);
      in.pop(frame);
      moved += sizeof frame.header + frame.bytes;
    } else if (current_->unsent_bytes != 0 && !current_->error) {
      size_t sent = 0;
      attempt([&] { sent = send_output(); });
      if (sent == 0 && !current_->error) break;
      moved += sent;
    } else {
      if (!send_outcome()) break;
      moved += sizeof(FrameHeader);
    }
  }
  if (moved != 0) connection_->announce_room();
  return moved != 0;
}

// After a transfer's first error, its remaining steps are skipped.
template <class Step>
void TargetSession::attempt(Step step) {
  try {
    if (!current_->error) step();
  } catch (const Error& error) {
    current_->error = error;
  }
}

Window& TargetSession::window() const {
  const auto found = windows_.find(current_->request.window);
  if (found == windows_.end()) fail(Failure::other, "the buffer has been dropped");
  found->second->require_current();
  return *found->second;
}

void TargetSession::receive(const Frame& frame) {
  const FrameHeader& header = frame.header;
  if (!current_ && header.kind == FrameKind::message) {
    current_ = Current{header.count, frame.payload_as<RdmaRequest>()};
    if (current_->request.verb == RdmaVerb::put) attempt([&] { check_put(); });
  } else if (!current_ || header.count != current_->id) {
    throw ProtocolError("a frame belongs to no transfer");
  } else if (header.kind == FrameKind::finished) {
    current_->has_input = true;
    if (header.tag != 0) current_->error = Error(Failure::cancelled, "it was given up");
    attempt([&] { execute(); });
  } else if (header.kind != FrameKind::data || current_->input.size() > kMostInputBytes) {
    throw ProtocolError("a frame does not fit its transfer");
  } else if (current_->request.verb == RdmaVerb::put) {
    attempt([&] { put(frame); });
  } else {
    current_->input.append(reinterpret_cast<const char*>(frame.payload), frame.bytes);
  }
}

void TargetSession::check_put() {
  if (!window().is_writable()) fail(Failure::bad_value, "the buffer is read-only");
  require_inside(window(), {0, current_->request.bytes});
}

void TargetSession::put(const Frame& frame) {
  if (frame.bytes > current_->request.bytes - current_->written)
    throw ProtocolError("a put is longer than it said");
  Window& target = window();
  const Block to = target.at(current_->written, frame.bytes);
  if (target.gpu() == kOnHost) {
    copy_piece(to.data(), frame.payload, to.size(), current_->request.bytes);
  } else {
    const Gpu& gpu = Gpu::of(target.gpu());
    gpu.upload(to, {const_cast<std::byte*>(frame.payload), to.size()}, gpu.free_stream());
  }
  current_->written += to.size();
}

// This runs once the whole input has come.
void TargetSession::execute() {
  switch (current_->request.verb) {
    case RdmaVerb::get: return list_ranges();
    case RdmaVerb::put: return void(window());
    case RdmaVerb::get_by_ipc:
    case RdmaVerb::put_by_ipc: return copy_by_ipc();
    case RdmaVerb::drop:
      if (windows_.erase(current_->request.window)) on_drop_(current_->request.window);
      return;
    case RdmaVerb::call:
      current_->answer = window().call(current_->input, context_);
      current_->unsent_bytes = current_->answer.size();
      return;
  }
  throw ProtocolError("a request has an unknown verb");
}

void TargetSession::list_ranges() {
  const std::string& input = current_->input;
  std::vector<ByteRange>& ranges = current_->unsent;
  if (input.size() % sizeof(ByteRange) != 0) throw ProtocolError("a range is incomplete");
  ranges.resize(input.size() / sizeof(ByteRange));
  copy_bytes(ranges.data(), input.data(), input.size());
  std::erase_if(ranges, [](const ByteRange& range) { return range.bytes == 0; });
  std::ranges::reverse(ranges);
  const Window& source = window();
  const uint64_t size = source.size();
  for (const ByteRange& range : ranges) {
    if (range.offset > size || range.bytes > size - range.offset) require_inside(source, range);
    current_->unsent_bytes += range.bytes;
  }
}

void TargetSession::copy_by_ipc() {
  const bool is_put = current_->request.verb == RdmaVerb::put_by_ipc;
  const size_t bytes = current_->request.bytes;
  const auto input = std::as_bytes(std::span(current_->input));
  const auto ticket = Frame{{}, input.data(), input.size()}.payload_as<MemoryTicket>();
  Window& own = window();
  if (own.gpu() == kOnHost || connection_->is_remote() || ticket.bytes < bytes)
    throw ProtocolError("CUDA IPC is impossible for this transfer");
  is_put ? check_put() : require_inside(own, {0, bytes});
  Gpu& gpu = Gpu::of(own.gpu());
  const PeerMemory staging(gpu, ticket, "the process that accesses the buffer");
  const Block here = own.at(0, bytes), there = staging.block().first(bytes);
  gpu.copy(is_put ? here : there, is_put ? there : here, gpu.free_stream());
  gpu.synchronize(gpu.free_stream());
}

// Returns how many bytes have left, which is 0 if there was no room.
size_t TargetSession::send_output() {
  const FrameHeader header{.kind = FrameKind::data, .count = current_->id};
  size_t sent;
  if (current_->request.verb == RdmaVerb::get) {
    sent = send_ranges(header);
  } else {
    const Block rest = std::as_writable_bytes(std::span(current_->answer));
    sent = connection_->stream(header, rest.last(current_->unsent_bytes),
                               connection_->out.largest_payload());
  }
  current_->unsent_bytes -= sent;
  if (sent != 0) connection_->wake();
  return sent;
}

size_t TargetSession::send_ranges(const FrameHeader& header) {
  Window& source = window();
  RingWriter& out = connection_->out;
  if (const ByteRange next = current_->unsent.back();
      source.gpu() == kOnHost && next.bytes >= kLeastStreamedRange) {
    const Block data = source.at(next.offset, next.bytes);
    const size_t frame_bytes = out.largest_payload();
    const size_t sent =
        source.file()
            ? connection_->stream_file(header, data, {*source.file(), next.offset}, frame_bytes)
            : connection_->stream(header, data, frame_bytes);
    consume(sent);
    return sent;
  }
  const size_t bytes = std::min<uint64_t>(out.largest_payload(), current_->unsent_bytes);
  if (!out.has_room(1, bytes)) return 0;
  for (Block rest(out.next_payload(bytes), bytes); !rest.empty();) {
    const ByteRange next = current_->unsent.back();
    const Block from = source.at(next.offset, std::min<uint64_t>(next.bytes, rest.size()));
    if (source.gpu() == kOnHost) {
      copy_bytes(rest.data(), from.data(), from.size());
    } else {
      const Gpu& gpu = Gpu::of(source.gpu());
      gpu.download(rest.first(from.size()), from, gpu.free_stream());
    }
    consume(from.size());
    rest = rest.subspan(from.size());
  }
  out.publish(header, bytes);
  return bytes;
}

void TargetSession::consume(size_t bytes) {
  ByteRange& next = current_->unsent.back();
  next.offset += bytes;
  if ((next.bytes -= bytes) == 0) current_->unsent.pop_back();
}

bool TargetSession::send_outcome() {
  const std::optional<Error>& error = current_->error;
  std::string text = error ? error->what() : "";
  text.resize(std::min(text.size(), kPage));
  if (!connection_->out.has_room(1, text.size())) return false;
  const int tag = error ? 1 + static_cast<int>(error->failure) : 0;
  connection_->push({.kind = FrameKind::message, .tag = tag, .count = current_->id},
                    std::as_writable_bytes(std::span(text)), false);
  connection_->wake();
  current_.reset();
  return true;
}

}  // namespace mesh
