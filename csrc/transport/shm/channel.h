#pragma once

#include "base/clock.h"
#include "memory/segment.h"
#include "transport/ring.h"

namespace mesh {

// Letters, both ways, between an actor and one process that calls it.
//
// Unlike the ranks of a world, these come and go, and sleep in an event loop. So a writer that
// finds the reader asleep sends a byte over their socket, whose closing is also the sign of death.
// Each direction is for one thread at a time.
class Channel {
 public:
  static constexpr size_t kLongestLetter = 16 << 10;

  // The caller's end makes the rings, and passes rings_file() to the actor's.
  explicit Channel(Descriptor socket);
  Channel(Descriptor socket, Descriptor rings_file);

  int socket() const { return socket_.get(); }
  int rings_file() const { return rings_.fd(); }

  // False if there is no room. Then this end is woken when there is.
  bool try_post(std::span<const std::byte> letter);
  uint64_t letters_posted() const { return out_.frames_written(); }
  uint64_t letters_taken() const { return out_.frames_read(); }

  bool has_letter() const { return in_.has_frame(); }
  Frame front() const { return in_.front(); }
  void pop();
  // Before sleeping on the socket, set this and then look at has_letter() once more.
  void set_asleep(bool asleep);
  // Whether the last letter came from the core that this thread is on.
  bool shares_core() const;
  // Until a letter comes. Far quicker to wake from than the socket, but blind to all else.
  void nap(Duration longest);

  // Larger letters lie in their sender's shared heap.
  void set_peer_heap(Descriptor file) { peer_heap_.emplace(std::move(file)); }
  Block in_peer_heap(uint64_t offset, size_t bytes);

 private:
  void attach(int own_side);
  void wake() const;

  const Descriptor socket_;
  Segment rings_;
  RingWriter out_;
  RingReader in_;
  std::optional<Segment> peer_heap_;
  int peer_core_ = -1;
};

// Spins, giving way to other processes, until `count` of the channels have a letter.
bool await_letters(std::span<const std::shared_ptr<Channel>> channels, size_t count,
                   Duration longest);

}  // namespace mesh
