#pragma once

// What messages need of a GPU. csrc/device provides it.

#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "transport/ring.h"

struct CUstream_st;

namespace mesh {

using GpuStream = CUstream_st*;
// Where a block lies: on this rank's GPU, to be touched in the order of a stream, or on the host.
using Side = std::optional<GpuStream>;

inline constexpr int kOnHost = -1;  // In place of the ordinal of a GPU.

// Device memory for a message that waits. Its uses follow each other, whatever their streams.
class GpuBuffer {
 public:
  virtual ~GpuBuffer() = default;
  virtual Block block() const = 0;
  // Copies with the host have ended on return. The others are only enqueued.
  virtual void copy_from(Block from, Side side) = 0;
  virtual void copy_to(Block to, Side side) = 0;
  // Streams of mesh's own for a message's way, which now come after all uses so far.
  virtual GpuStream stream_from(int peer) = 0;
  virtual GpuStream stream_to(int peer) = 0;
};

// Carries payloads, piece by piece, between this rank's GPU and a peer's. Nothing here waits.
// It is used under the engine's lock.
class GpuPipe {
 public:
  virtual ~GpuPipe() = default;

  virtual const char* route() const = 0;
  // Returns what the peer passes to connect(). Both throw if the route cannot work.
  virtual uint64_t open() = 0;
  virtual void connect(uint64_t address) = 0;

  // Enqueues the copy of a piece of at most Tuning::gpu_piece_bytes, unless there is no room.
  virtual bool try_push(Block piece, GpuStream stream) = 0;
  // The peer has pushed a piece.
  virtual void expect(size_t bytes) = 0;
  virtual bool has_arrived() = 0;
  // Enqueues the copy of the oldest piece. An empty `to` discards it.
  virtual void pop(Block to, GpuStream stream) = 0;

  // Handles a `pipe` frame of the peer's.
  virtual void on_frame(const Frame&) { throw ProtocolError("a frame does not fit its route"); }
  virtual bool progress() { return false; }
  // Whether the peer depends on calls of progress().
  virtual bool busy() const { return false; }
  // Whether the peer has all that was pushed.
  virtual bool flushed() = 0;
};

// Brings a payload to the host for a receiver that wants it there.
class GpuDownload {
 public:
  virtual ~GpuDownload() = default;
  // Some bytes of `whole`, from `offset` on; none while they are on their way.
  virtual Block fetch(uint64_t message, Block whole, size_t offset, GpuStream stream) = 0;
};

class Outbox;

class GpuAccess {
 public:
  // Whether this rank has chosen its GPU. Nothing else here works before that.
  bool in_use() const { return in_use_.load(std::memory_order_acquire); }
  virtual std::unique_ptr<GpuBuffer> allocate(size_t bytes) = 0;
  virtual std::unique_ptr<GpuDownload> make_download() = 0;
  virtual std::unique_ptr<GpuPipe> make_pipe(int peer, Outbox& outbox) = 0;
  // Throws if a collective has left garbage that the user may now pass on unawares.
  virtual void require_valid_inputs() {}

  std::atomic<bool> has_sent{false};  // To another rank, ever.
  std::vector<int> linked_ranks;      // The peers that have a pipe. The engine's lock guards this.

 protected:
  ~GpuAccess() = default;

  std::atomic<bool> in_use_{false};
};

// The pipe to one peer, which is made on first use.
class GpuLink {
 public:
  GpuLink(GpuAccess& access, int peer) : access(access), peer_(peer) {}

  GpuPipe& pipe(Outbox& outbox) {
    if (failure) throw *failure;
    if (!made) made = access.make_pipe(peer_, outbox), access.linked_ranks.push_back(peer_);
    return *made;
  }

  GpuAccess& access;
  std::unique_ptr<GpuPipe> made;
  std::optional<Error> failure;  // This says why the pipe is gone for good.
  bool has_told_peer = false;    // Of that failure.
  // An error that the peer's death may yet explain, and until when we wait for that news.
  std::optional<std::pair<Error, Instant>> suspected;

 private:
  const int peer_;
};

}  // namespace mesh
