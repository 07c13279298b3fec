#include "transport/ucx/ucx_channel.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/descriptor.h"

namespace mesh {
namespace {

// This holds the largest frame with its header.
constexpr size_t kUcxMessageBytes = (128 << 10) + kCacheLine;
constexpr size_t kUcxWindow = 2 << 20;
constexpr size_t kUcxCreditStep = kUcxWindow / 4;

// However short a message is, UCX needs some memory to queue it.
size_t credit_cost(size_t bytes) { return std::max<size_t>(bytes, 1024); }

ucp::Tag draw_tag() {
  std::random_device random;
  return (ucp::Tag{random()} << 32 | random()) & ~ucp::Tag{3};
}

size_t total_bytes(std::span<iovec> parts) {
  size_t total = 0;
  for (const iovec& part : parts) total += part.iov_len;
  return total;
}

// Copies between `block` and the front of `parts`, which it advances. Returns how many bytes.
size_t copy_parts(std::span<iovec> parts, Block block, bool to_block) {
  size_t copied = 0;
  for (iovec& part : parts) {
    const Block piece = clip(block, copied, part.iov_len);
    to_block ? copy_bytes(piece.data(), part.iov_base, piece.size())
             : copy_bytes(part.iov_base, piece.data(), piece.size());
    part = {static_cast<std::byte*>(part.iov_base) + piece.size(), part.iov_len - piece.size()};
    copied += piece.size();
  }
  return copied;
}

}  // namespace

UcxChannel::UcxChannel(UcxWorker& worker)
    : worker_(worker), ucp_(worker.ucp_), own_tag_(draw_tag()), credit_(kUcxWindow) {
  for (Buffer& buffer : send_buffers_) free_buffers_.push_back(&buffer);
  for (const auto buffers :
       {std::span<Buffer>(send_buffers_), std::span<Buffer>(receive_buffers_)}) {
    for (Buffer& buffer : buffers) buffer.channel = this, buffer.memory = Bytes(kUcxMessageBytes);
  }
  for (Buffer* buffer : {&no_bytes_, &incoming_credit_, &incoming_receipt_}) buffer->channel = this;
}

void UcxChannel::introduce(std::string address, ucp::Tag peers_tag, int socket) {
  peers_address_ = std::move(address);
  peers_tag_ = peers_tag;
  socket_ = socket;
  for (Buffer& buffer : receive_buffers_) post_receive(data, buffer);
  post_receive(credit, incoming_credit_);
  post_receive(receipt, incoming_receipt_);
  mark_ready();
}

// This waits for the first send, because many neighbours never speak, and because UCX prints an
// error if the peer has gone.
void UcxChannel::connect() {
  const ucp::EndpointParams parameters{
      ucp::kFieldAddress | ucp::kFieldErrorMode | ucp::kFieldErrorHandler,
      reinterpret_cast<const ucp_address*>(peers_address_.data()), ucp::kReportPeerErrors,
      [](void* self, ucp_ep*, ucp::Status) {
        static_cast<UcxChannel*>(self)->has_failed_ = true;
        static_cast<UcxChannel*>(self)->mark_ready();
      },
      this};
  if (has_hung_up(socket_) ||
      ucp_.ucp_ep_create(worker_.worker_, &parameters, &endpoint_) != ucp::kOk)
    endpoint_ = nullptr, has_failed_ = true, mark_ready();
}

void UcxChannel::mark_ready() {
  if (!is_closed_ && !std::exchange(is_ready_, true)) worker_.ready_.push_back(this);
}

void UcxChannel::end_operation(ucp::Status status) {
  --operations_;
  if (status != ucp::kOk) has_failed_ = true, mark_ready();
}

void UcxChannel::send(Kind kind, Buffer* buffer, size_t bytes) {
  if (!endpoint_ && !has_failed_) connect();
  if (has_failed_) return;
  ucp::RequestParams parameters;
  parameters.op_attr_mask = ucp::kFieldCallback | ucp::kFieldUserData;
  parameters.user_data = buffer ? buffer : &no_bytes_;
  parameters.on_sent = [](void* request, ucp::Status status, void* user_data) {
    auto* buffer = static_cast<Buffer*>(user_data);
    UcxChannel& self = *buffer->channel;
    self.ucp_.ucp_request_free(request);
    self.end_operation(status);
    if (buffer != &self.no_bytes_) self.free_buffers_.push_back(buffer);
    if (self.is_blocked_) self.mark_ready();
  };
  const void* result = ucp_.ucp_tag_send_nbx(endpoint_, buffer ? buffer->memory.data() : nullptr,
                                             bytes, peers_tag_ + kind, &parameters);
  if (ucp::is_error(result)) {
    has_failed_ = true, mark_ready();
  } else if (result) {
    ++operations_;
  } else if (buffer) {
    free_buffers_.push_back(buffer);
  }
}

void UcxChannel::post_receive(Kind kind, Buffer& buffer) {
  ucp::RequestParams parameters;
  parameters.op_attr_mask = ucp::kFieldCallback | ucp::kFieldUserData | ucp::kAlwaysCallBack;
  parameters.user_data = &buffer;
  parameters.on_received = [](void* request, ucp::Status status, const ucp::ReceiveInfo* info,
                              void* user_data) {
    Buffer& buffer = *static_cast<Buffer*>(user_data);
    buffer.is_posted = false;
    if (buffer.channel->is_closed_) buffer.channel->ucp_.ucp_request_free(request);
    if (status == ucp::kOk) {
      buffer.has_message = true;
      buffer.unread = clip(buffer.memory.block(), 0, info->length);
      buffer.cost = info->length == 0 ? 0 : credit_cost(info->length);
    }
    buffer.channel->end_operation(status);
    buffer.channel->mark_ready();
  };
  // The callback may come before the call returns.
  ++operations_;
  buffer.is_posted = true;
  void* result = ucp_.ucp_tag_recv_nbx(worker_.worker_, buffer.memory.data(), buffer.memory.size(),
                                       own_tag_ + kind, ~ucp::Tag{0}, &parameters);
  ucp::is_error(result) ? end_operation(ucp::kLastError) : void(buffer.request = result);
}

// If the buffer has a message, this lets it receive the next, and returns true.
bool UcxChannel::take_message(Kind kind, Buffer& buffer) {
  if (!std::exchange(buffer.has_message, false)) return false;
  ucp_.ucp_request_free(std::exchange(buffer.request, nullptr));
  post_receive(kind, buffer);
  return true;
}

size_t UcxChannel::write(std::span<iovec> parts) {
  while (take_message(credit, incoming_credit_)) credit_ += kUcxCreditStep;
  size_t written = 0;
  for (size_t left = total_bytes(parts); written < left;) {
    const size_t bytes = std::min(left - written, kUcxMessageBytes);
    is_blocked_ = peers_address_.empty() || has_failed_ || free_buffers_.empty() ||
                  credit_ < credit_cost(bytes);
    if (is_blocked_) break;
    Buffer* buffer = free_buffers_.back();  // This one was used last, and is still in the cache.
    free_buffers_.pop_back();
    written += copy_parts(parts, buffer->memory.block(), true);
    credit_ -= credit_cost(bytes);
    has_written_ = true;
    send(data, buffer, bytes);
  }
  return written;
}

size_t UcxChannel::read(std::span<iovec> parts) {
  for (size_t got = 0;; next_buffer_ = (next_buffer_ + 1) % receive_buffers_.size()) {
    Buffer& buffer = receive_buffers_[next_buffer_];
    if (!buffer.has_message) return got;
    const size_t copied = copy_parts(parts, buffer.unread, false);
    got += copied;
    if (!(buffer.unread = buffer.unread.subspan(copied)).empty()) return got;
    if (buffer.cost == 0) send(receipt);
    for (credit_owed_ += buffer.cost; credit_owed_ >= kUcxCreditStep;
         credit_owed_ -= kUcxCreditStep)
      send(credit);
    take_message(data, buffer);
  }
}

bool UcxChannel::is_delivered() {
  if (std::exchange(has_written_, false)) send(data), ++receipts_due_;
  while (receipts_due_ != 0 && take_message(receipt, incoming_receipt_)) --receipts_due_;
  return receipts_due_ == 0;
}

void UcxChannel::close() {
  is_closed_ = true;
  const auto cancel = [&](Buffer& buffer) {
    if (!buffer.request) return;
    buffer.is_posted ? ucp_.ucp_request_cancel(worker_.worker_, buffer.request)
                     : ucp_.ucp_request_free(buffer.request);
  };
  std::ranges::for_each(receive_buffers_, cancel);
  cancel(incoming_credit_), cancel(incoming_receipt_);
  if (!endpoint_) return;
  ucp::RequestParams parameters;
  parameters.op_attr_mask = ucp::kFieldFlags | ucp::kFieldCallback | ucp::kFieldUserData;
  parameters.flags = ucp::kCloseByForce;
  parameters.user_data = this;
  parameters.on_sent = [](void* request, ucp::Status status, void* self) {
    static_cast<UcxChannel*>(self)->ucp_.ucp_request_free(request);
    static_cast<UcxChannel*>(self)->end_operation(status);
  };
  const void* result = ucp_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &parameters);
  if (result && !ucp::is_error(result)) ++operations_;
}

}  // namespace mesh
