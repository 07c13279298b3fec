#include "transport/network/attachments.h"

#include "base/threads.h"

namespace mesh {
namespace {

// The caller's thread writes this often, and leaves the rest to another. That is enough for a
// message with two attachments of up to a MiB.
constexpr int kPiecesAtOnce = 5;
// The thread looks at this interval whether the queue has been abandoned.
constexpr Duration kLongestWait = 100ms;

}  // namespace

void SendQueue::post(const FrameHeader& header, Block payload, std::span<const Block> attachments) {
  ++posted_;
  if (attachments.empty() && is_empty() && connection_->out.has_room(1, payload.size())) {
    connection_->push(header, payload, false);
    sent_.store(posted_, std::memory_order_release);
  } else {
    const std::lock_guard lock(mutex_);
    for (const Block data : attachments) {
      const uint64_t id = ++attachments_;
      items_.push_back({{.kind = FrameKind::ready_to_send, .context = data.size(), .count = id}});
      if (!data.empty()) items_.push_back({{.kind = FrameKind::data, .count = id}, {}, data});
    }
    items_.push_back({header, {payload.begin(), payload.end()}});
    payload_bytes_ += payload.size();
  }
  resume();
}

bool SendQueue::is_empty() const {
  const std::lock_guard lock(mutex_);
  const RingWriter& out = connection_->out;
  return is_abandoned_ ||
         (!has_thread_ && items_.empty() && out.frames_read() == out.frames_written());
}

void SendQueue::resume() {
  if (is_empty()) return;
  if (const std::lock_guard lock(mutex_); has_thread_) return;
  for (int pieces = 0; pieces < kPiecesAtOnce && send_some();) ++pieces;
  if (is_empty() || !connection_->await_room(0s)) return;
  const std::lock_guard lock(mutex_);
  try {
    start_thread("mesh-sender", [self = shared_from_this()] { self->send_all(); }).detach();
    has_thread_ = true;
  } catch (const std::exception&) {
    // Without a thread, the sending goes on at each further call.
  }
}

void SendQueue::abandon() {
  is_abandoned_ = true;
  const std::lock_guard wait_for_write(writing_);
}

// Returns false if there is nothing to send, or no room for it.
bool SendQueue::send_some() {
  const std::lock_guard writing(writing_);
  std::unique_lock lock(mutex_);
  if (items_.empty() || is_abandoned_) return false;
  Item& item = items_.front();
  lock.unlock();
  const bool is_message = item.header.kind == FrameKind::message;
  if (item.header.kind == FrameKind::data) {
    const size_t taken =
        connection_->stream(item.header, item.data, connection_->out.largest_payload());
    item.data = item.data.subspan(taken);
    if (!item.data.empty()) return taken != 0;
  } else {
    if (!connection_->out.has_room(1, item.payload.size())) return false;
    connection_->push(item.header, item.payload, !is_message);
  }
  payload_bytes_ -= item.payload.size();
  lock.lock();
  items_.pop_front();
  sent_ += is_message;
  return true;
}

void SendQueue::send_all() {
  const RingWriter& out = connection_->out;
  for (;;) {
    if (send_some()) continue;
    const bool can_go_on = !is_abandoned_ && connection_->await_room(kLongestWait);
    const std::lock_guard lock(mutex_);
    if (!can_go_on || (items_.empty() && out.frames_read() == out.frames_written()))
      return void(has_thread_ = false);
  }
}

void AttachmentReader::begin(const FrameHeader& header, std::byte* target) {
  id_ = header.count, size_ = header.context, filled_ = 0, target_ = target;
  is_placing_ = target && size_ != 0 && connection_.place(id_, {target, size_});
}

void AttachmentReader::fill(const Frame& frame) {
  const FrameHeader& header = frame.header;
  const bool is_placed = header.kind == FrameKind::placed;
  const size_t end = is_placed ? header.context : filled_ + frame.bytes;
  if ((!is_placed && header.kind != FrameKind::data) || header.count != id_ || end > size_)
    throw ProtocolError("a frame does not fit its attachment");
  if (target_) copy_bytes(target_ + filled_, frame.payload, frame.bytes);
  if ((filled_ = end) == size_) finish();
}

void AttachmentReader::finish() {
  if (std::exchange(is_placing_, false)) connection_.stop_placing(id_);
}

}  // namespace mesh
