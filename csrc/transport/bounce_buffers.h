#pragma once

#include <algorithm>
#include <array>

#include "transport/ring.h"

namespace mesh {

// Buffers for medium messages that two ranks of a host pass back and forth.
//
// A buffer goes to the receiver with its message, and the next message the other way takes that
// one. So each side writes the cache lines that it has just read, and already has. Between cores
// that share no cache, that is nearly twice as fast as a ring, whose lines the writer must first
// take back from the reader. A buffer that came back empty is filled past the cache instead.
class BounceBuffers {
 public:
  static constexpr int kEach = 2;

  // The payload of a `bounced` frame.
  struct Piece {
    uint32_t buffer, offset, bytes;
    uint16_t begins_message, ends_buffer;  // A message may take all buffers of one side.
  };

  static size_t bytes_for(size_t ring_capacity) { return ring_capacity / 4; }
  static size_t largest_message(size_t ring_capacity) { return kEach * bytes_for(ring_capacity); }

  BounceBuffers() = default;
  // Those that this side starts with lie behind the data of its outbound ring.
  BounceBuffers(const RingEnd& out, const RingEnd& in)
      : out_(&out.shared()),
        in_(&in.shared()),
        bytes_(bytes_for(out.capacity())),
        held_{0, 1},
        count_(kEach) {
    for (int i = 0; i < kEach; ++i) {
      buffers_[i] = out.behind_data() + i * bytes_;
      buffers_[kEach + i] = in.behind_data() + i * bytes_;
    }
  }

  size_t bytes() const { return bytes_; }
  void fill(int buffer, size_t offset, Block part) {
    offset < warm_bytes_[buffer]
        ? copy_bytes(buffers_[buffer] + offset, part.data(), part.size())
        : copy_past_cache(buffers_[buffer] + offset, part.data(), part.size());
  }
  // What the peer calls one of ours, and the reverse.
  static uint32_t translate(uint32_t buffer) { return buffer ^ kEach; }

  // Whether this side holds enough buffers for a message of that size.
  bool can_carry(size_t bytes) {
    if (bytes > kEach * bytes_) return false;
    if (bytes > count_ * bytes_) claim(out_->returned_buffers, 0);
    // After a round trip with both buffers, the peer would otherwise keep all four to itself.
    if (bytes > count_ * bytes_) claim(in_->returned_buffers, kEach);
    return bytes <= count_ * bytes_;
  }
  int take() { return held_[--count_]; }

  Frame unpack(const Frame& frame, Piece& piece) const {
    piece = frame.payload_as<Piece>();
    if (bytes_ == 0 || piece.buffer >= 2 * kEach || uint64_t{piece.offset} + piece.bytes > bytes_)
      throw ProtocolError("a piece lies outside its buffer");
    Frame inner{frame.header, buffers_[piece.buffer] + piece.offset, piece.bytes};
    inner.header.kind = piece.begins_message ? FrameKind::message : FrameKind::more;
    return inner;
  }

  // After its last piece has been read.
  void keep(const Piece& last) {
    const auto buffer = static_cast<int>(last.buffer);
    warm_bytes_[buffer] = last.offset + last.bytes;
    if (count_ >= kEach) {
      // The traffic is one-way, so the coldest goes back.
      in_->returned_buffers.fetch_or(1u << translate(held_[0]), std::memory_order_release);
      std::shift_left(held_.begin(), held_.begin() + count_--, 1);
    }
    held_[count_++] = buffer;
  }

 private:
  // Takes the buffers that one side has returned and the other has not claimed. The exchange gives
  // each one owner. `naming` translates their numbers.
  void claim(std::atomic<uint32_t>& returned, int naming) {
    if (returned.load(std::memory_order_relaxed) == 0) return;
    // Acquire: whoever returned them has finished reading them.
    const uint32_t bits = returned.exchange(0, std::memory_order_acquire);
    for (int buffer = 0; buffer < 2 * kEach; ++buffer) {
      if (bits >> (buffer ^ naming) & 1) held_[count_++] = buffer, warm_bytes_[buffer] = 0;
    }
  }

  Ring* out_ = nullptr;
  Ring* in_ = nullptr;
  size_t bytes_ = 0;
  std::array<std::byte*, 2 * kEach> buffers_{};
  std::array<int, 2 * kEach> held_{};           // The warmest last.
  std::array<size_t, 2 * kEach> warm_bytes_{};  // What this side last read of each.
  int count_ = 0;
};

}  // namespace mesh
