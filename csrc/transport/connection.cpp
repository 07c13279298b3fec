#include "transport/connection.h"

namespace mesh {

void Connection::post(const FrameHeader& header, const void* payload, size_t bytes) {
  if (backlog_.empty() && out.has_room(1, bytes)) {
    out.push(header, payload, bytes);
    return wake();
  }
  const auto* first = static_cast<const std::byte*>(payload);
  backlog_.push_back({header, {first, first + bytes}});
  flush();
}

bool Connection::flush() {
  const size_t before = backlog_.size();
  while (!backlog_.empty() && out.has_room(1, backlog_.front().payload.size())) {
    const auto& [header, payload] = backlog_.front();
    out.push(header, payload.data(), payload.size());
    backlog_.pop_front();
  }
  if (backlog_.size() == before) return false;
  wake();
  return true;
}

PeerState Connection::state() const {
  // In this order, because a peer that shuts down says so before its socket closes.
  const PeerState seen = state_.load(std::memory_order_acquire);
  if (!is_established()) return seen;
  const PeerState stated = in.shared().writer_state.load();
  return stated == PeerState::alive ? seen : std::min(stated, PeerState::refused);
}

void Connection::end(PeerState state) {
  PeerState expected = PeerState::alive;
  state_.compare_exchange_strong(expected, state, std::memory_order_acq_rel);
}

}  // namespace mesh
