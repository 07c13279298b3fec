#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/descriptor.h"
#include "transport/bounce_buffers.h"
#include "transport/peer_state.h"

namespace mesh {

class ShmConnection;

// Moves frames between this process and one other, in order, and says when that process is gone.
//
// Frames can be written from the moment of dialling, so a sender never waits for a handshake.
// Nothing here blocks. Each direction is for one thread at a time; the const methods that say so
// are for any thread.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  virtual ~Connection() = default;

  // Sends a frame of at most out.largest_payload() bytes, after all that were posted before it. If
  // the ring is full, a copy waits in the backlog, and this side is woken when there is room.
  void post(const FrameHeader& header, const void* payload = nullptr, size_t bytes = 0);
  // Moves what now fits from the backlog to the ring. Returns whether anything moved.
  bool flush();
  bool has_backlog() const { return !backlog_.empty(); }
  void drop_backlog() { backlog_.clear(); }
  // Counts the backlog too. out.frames_read() reaches this number when the frames have been taken.
  uint64_t frames_posted() const { return out.frames_written() + backlog_.size(); }

  // Does the same as out.push(), but between hosts the payload usually leaves with no copy. With
  // `more`, another frame follows at once.
  virtual void push(const FrameHeader& header, Block payload, bool /*more*/) {
    out.push(header, payload.data(), payload.size());
  }
  // Writes the front of `data` in frames of `frame_bytes`, and returns how many bytes that was. If
  // no frame fits, this side is woken when it can go on.
  virtual size_t stream(const FrameHeader& header, Block data, size_t frame_bytes) {
    const Block payload = clip(data, 0, frame_bytes);
    if (!out.has_room(1, payload.size())) return 0;
    out.push(header, payload.data(), payload.size());
    return payload.size();
  }
  // As stream(), for a mapping of a file. The bytes must stay as they are until the peer has them,
  // and the calling thread must block SIGPIPE.
  virtual size_t stream_file(const FrameHeader& header, Block data, FilePlace, size_t frame_bytes) {
    return stream(header, data, frame_bytes);
  }

  // Has the payloads of the `data` frames with this id written to `target`, by any thread. `in`
  // then has a `placed` frame for each. Frames that are in the ring already stay there, and their
  // part of the target is left to the caller. Returns false if this connection cannot do that.
  virtual bool place(uint64_t /*id*/, Block /*target*/) { return false; }
  // Ends that, and returns how many bytes are in the target. The rest comes as `data` frames.
  virtual size_t stop_placing(uint64_t /*id*/) { return 0; }

  // Tells the peer that a ring has changed. Whoever writes to `out` directly must call it.
  virtual void wake() = 0;
  // Call after popping frames from `in`, since the peer may be waiting for the room.
  void announce_room() {
    if (in.take_waiting_writer()) wake();
  }
  // Asks the peer to keep its payloads until they are wanted, or lets it send eagerly again.
  void throttle(bool on) {
    in.shared().throttled.store(on, std::memory_order_relaxed);
    wake();
  }

  // Gives the memory of empty rings back, where they are private. It needs both directions' turn.
  virtual void trim_rings() {}

  // Tells the peer that this process is leaving, and how.
  virtual void close(PeerState own_state) = 0;
  // Whether what is in the ring no longer depends on this process.
  virtual bool is_flushed() { return true; }

  // The rest is for any thread.

  // Whether the peer's half of the handshake has come. Only then do `in`, `bounce_buffers` and
  // peer_id() mean anything.
  bool is_established() const { return established_.load(std::memory_order_acquire); }
  // Whether the peer has had our half too, so that both sides know which routes are open.
  bool is_ready() const {
    return is_established() && (is_remote() || out.shared().reader_access.load(
                                                   std::memory_order_acquire) != Ring::unknown);
  }
  // Whether this side has dialled, and nobody has taken the call.
  bool is_unanswered() const { return unanswered_.load() && !is_established(); }
  // Once this is no longer `alive`, all that the peer sent is in `in`.
  PeerState state() const;
  uint64_t peer_id() const { return peer_id_; }
  // Null if the peer is on another host. What is in `out` would then be lost with this process.
  ShmConnection* local() const { return local_; }
  bool is_remote() const { return local_ == nullptr; }

  RingWriter out;
  RingReader in;
  BounceBuffers bounce_buffers;  // There are none between hosts.

 protected:
  void mark_established() { established_.store(true, std::memory_order_release); }
  // Only the first call has an effect.
  void end(PeerState state);

  ShmConnection* local_ = nullptr;
  uint64_t peer_id_ = 0;
  std::atomic<bool> unanswered_{false};
  uint32_t bucket_ = 0;  // The bit of this process's Signals::news that stands for this connection.

 private:
  friend class Poller;

  struct Waiting {
    FrameHeader header;
    std::vector<std::byte> payload;
  };

  std::deque<Waiting> backlog_;
  std::atomic<bool> established_{false};
  std::atomic<PeerState> state_{PeerState::alive};
};

}  // namespace mesh
