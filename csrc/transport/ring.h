#pragma once

// A queue of frames with one writer and one reader, in memory that both can see.
//
// Each frame takes one cache-line slot. A payload of up to 32 bytes rides in the slot; a larger one
// lies in a circular data area, in one piece. Both ends derive its place from the same sizes.
//
// The writer's release store of a slot's sequence number publishes the slot and its payload, and
// pairs with the reader's acquire load. The reader's release stores of its two counters give the
// space back, and pair with the writer's acquire loads. Sequence numbers count frames, so an old
// lap never looks new.

#include <atomic>
#include <cstdint>

#include "transport/frame.h"
#include "transport/peer_state.h"

namespace mesh {

struct alignas(kCacheLine) Slot {
  static constexpr size_t kInline = 32;

  std::atomic<uint32_t> sequence;
  uint32_t bytes;
  FrameHeader header;
  std::byte payload[kInline];
};
static_assert(sizeof(Slot) == kCacheLine);

// The shared state of one direct copy. The receiver claims chunks from the front and the sender
// from the back. The sender reuses it only after the receiver's `finished` frame.
struct alignas(kCacheLine) CopyState {
  enum Outcome : uint32_t { open, taken, withdrawn };

  std::atomic<Outcome> outcome;   // Whoever changes it first decides whether the message counts.
  std::atomic<uint64_t> claimed;  // Chunks claimed from either end.
  std::atomic<uint64_t> pushed;   // Chunks that the sender has finished.
};

// All zeros is an empty ring. The data area follows it.
struct alignas(kPage) Ring {
  static constexpr size_t kSlots = 512;
  static constexpr size_t kCopies = 62;

  // Whether the reader may read and write the writer's private memory. Its handshake finds out.
  enum Access : uint8_t { unknown, direct, shared_only };

  alignas(kCacheLine) std::atomic<uint64_t> slots_read;
  std::atomic<uint64_t> data_read;
  std::atomic<uint32_t> returned_buffers;  // One bit each, from the reader to the writer.
  alignas(kCacheLine) std::atomic<bool> writer_waiting;
  std::atomic<bool> throttled;  // The reader is over its buffer limit, and wants no eager messages.
  std::atomic<bool> is_polled;  // The reader looks at this ring without being told to.
  std::atomic<Access> reader_access;
  std::atomic<PeerState> writer_state;
  CopyState copies[kCopies];
  Slot slots[kSlots];
};

class RingEnd {
 public:
  RingEnd() = default;
  // `capacity`, the size of the data area, is a power of two.
  RingEnd(void* memory, size_t capacity) : ring_(static_cast<Ring*>(memory)), capacity_(capacity) {}

  Ring& shared() const { return *ring_; }
  size_t capacity() const { return capacity_; }
  std::byte* behind_data() const { return data_at(0) + capacity_; }
  size_t largest_payload() const { return capacity_ / 4; }

 protected:
  // Where the next payload starts: never across the end of the data area.
  uint64_t place(size_t bytes) const {
    const size_t left = capacity_ - (data_position_ & (capacity_ - 1));
    return bytes <= left ? data_position_ : data_position_ + left;
  }
  std::byte* data_at(uint64_t position) const {
    return reinterpret_cast<std::byte*>(ring_ + 1) + (position & (capacity_ - 1));
  }
  Slot& slot_at(uint64_t frame) const { return ring_->slots[frame % Ring::kSlots]; }

  Ring* ring_ = nullptr;
  size_t capacity_ = 0;
  uint64_t data_position_ = 0;
};

class RingWriter : public RingEnd {
 public:
  using RingEnd::RingEnd;

  // Whether `frames` frames fit, each with a payload of up to `bytes`. If not, the reader is asked
  // for a wake-up when it makes room.
  bool has_room(size_t frames, size_t bytes) {
    // One more payload covers the gap that may be skipped at the end of the data area.
    const size_t data = bytes <= Slot::kInline ? 0 : (frames + 1) * round_up(bytes, kCacheLine);
    if (fits(frames, data) || (refresh(), fits(frames, data))) return true;
    ring_->writer_waiting.store(true, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with take_waiting_writer().
    refresh();
    return fits(frames, data);
  }

  // Only after has_room().
  void push(const FrameHeader& header, const void* payload, size_t bytes) {
    copy_bytes(next_payload(bytes), payload, bytes);
    publish(header, bytes);
  }
  // These two are push() for a writer that fills in the payload by itself.
  std::byte* next_payload(size_t bytes) const {
    return bytes <= Slot::kInline ? slot_at(frames_).payload : data_at(place(bytes));
  }
  void publish(const FrameHeader& header, size_t bytes) {
    Slot& slot = slot_at(frames_);
    if (bytes > Slot::kInline) data_position_ = place(bytes) + round_up(bytes, kCacheLine);
    slot.bytes = static_cast<uint32_t>(bytes);
    slot.header = header;
    slot.sequence.store(static_cast<uint32_t>(++frames_), std::memory_order_release);
  }

  uint64_t frames_written() const { return frames_; }
  uint64_t frames_read() const { return ring_->slots_read.load(std::memory_order_acquire); }

 private:
  bool fits(size_t frames, size_t data) const {
    return frames_ + frames - slots_read_ <= Ring::kSlots &&
           data_position_ + data - data_read_ <= capacity_;
  }
  void refresh() {
    slots_read_ = ring_->slots_read.load(std::memory_order_acquire);
    data_read_ = ring_->data_read.load(std::memory_order_acquire);
  }

  uint64_t frames_ = 0;
  // The reader's counters as last seen: its cache line is touched only when these run out.
  uint64_t slots_read_ = 0;
  uint64_t data_read_ = 0;
};

class RingReader : public RingEnd {
 public:
  using RingEnd::RingEnd;

  // Any thread may ask, without the lock that guards the rest of this end.
  bool has_frame() const {
    const uint64_t next = ring_->slots_read.load(std::memory_order_relaxed);
    return slot_at(next).sequence.load(std::memory_order_acquire) ==
           static_cast<uint32_t>(next + 1);
  }

  // Only after has_frame(). The payload is valid until pop().
  Frame front() const {
    const Slot& slot = slot_at(frames_);
    const size_t bytes = slot.bytes;
    if (bytes <= Slot::kInline) return {slot.header, slot.payload, bytes};
    if (bytes > largest_payload()) throw ProtocolError("a frame is too long");
    return {slot.header, data_at(place(bytes)), bytes};
  }

  // Whether a frame of this kind and count is waiting, anywhere in the ring.
  bool holds(FrameKind kind, uint64_t count) const {
    bool is_found = false;
    for_each_waiting([&](const Slot& slot) {
      is_found |= slot.header.kind == kind && slot.header.count == count;
    });
    return is_found;
  }
  // The payloads of all such frames together.
  size_t count_bytes(FrameKind kind, uint64_t count) const {
    size_t bytes = 0;
    for_each_waiting([&](const Slot& slot) {
      if (slot.header.kind == kind && slot.header.count == count) bytes += slot.bytes;
    });
    return bytes;
  }

  void pop(const Frame& frame) {
    if (frame.bytes > Slot::kInline) {
      data_position_ = place(frame.bytes) + round_up(frame.bytes, kCacheLine);
      ring_->data_read.store(data_position_, std::memory_order_release);
    }
    ring_->slots_read.store(++frames_, std::memory_order_release);
  }

  // After popping: true if the writer has to be woken.
  bool take_waiting_writer() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ring_->writer_waiting.load(std::memory_order_relaxed) &&
           ring_->writer_waiting.exchange(false, std::memory_order_relaxed);
  }

 private:
  template <class Visit>
  void for_each_waiting(Visit visit) const {
    for (uint64_t frame = frames_; frame < frames_ + Ring::kSlots; ++frame) {
      const Slot& slot = slot_at(frame);
      if (slot.sequence.load(std::memory_order_acquire) != static_cast<uint32_t>(frame + 1)) break;
      visit(slot);
    }
  }

  uint64_t frames_ = 0;
};

}  // namespace mesh
