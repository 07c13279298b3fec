#pragma once

#include <bitset>
#include <deque>
#include <unordered_map>

#include "base/settings.h"
#include "p2p/request.h"
#include "transport/connection.h"

namespace mesh {

// The largest message that is sent without asking the receiver first.
size_t eager_limit(const Tuning& tuning, size_t ring_capacity, bool is_remote);

// The sending half of the eager and rendezvous protocols, for one peer. It is used under the
// engine's lock.
class Outbox {
 public:
  // What all the outboxes of a rank share.
  struct Context {
    const Settings& settings;
    Completions& completions;
    GpuAccess& gpu;
    std::vector<Outbox*>& busy;  // An outbox adds itself when it needs calls of progress().
  };

  static constexpr size_t kLongestText = 192;  // This much fits into a frame of any ring.

  Outbox(int rank, Connection& connection, const Context& context);

  void send(Request& request);
  // Sends a frame that is no message. It may overtake sends that still wait for room.
  void notify(const FrameHeader& header, const void* payload = nullptr, size_t bytes = 0);
  // Handles the peer's `clear_to_send`, `help` or `finished`.
  void on_reply(const Frame& frame);
  // Ends the request: with `reason` if the message can still be taken back, else with success.
  void cancel(Request& request, std::exception_ptr reason);
  // Forgets what is left for a peer that is gone. Its sends must have been cancelled.
  void close();

  // Does a bounded amount of the pending work. Returns whether anything moved.
  bool progress();
  bool owes_frames() const { return !queued_.empty() || connection_.has_backlog(); }
  bool busy() const {
    return owes_frames() || !streams_.empty() || !helping_.empty() || !leaving_.empty();
  }
  // Whether all that was sent has been taken, or no longer depends on this process.
  bool is_flushed() const;
  bool has_sends_in(uint64_t context) const;
  std::vector<Request*> sends() const;
  bool has_unread_messages() const { return connection_.out.frames_read() < last_message_frame_; }

  // These are for payloads that lie on the GPU. They throw when the GPU or the pipe fails.
  void open_pipe() { pipe_address_ = gpu.pipe(*this).open(); }
  bool progress_on_gpu();
  bool busy_on_gpu() const { return !gpu_streams_.empty() || (gpu.made && gpu.made->busy()); }

  Connection& connection() const { return connection_; }

  GpuLink gpu;
  bool is_listed = false;  // It is in Context::busy.

 private:
  struct Rendezvous {
    Request* request;  // This is null once withdrawn, while the peer may still touch `copy`.
    uint32_t copy;
    uint64_t moved = 0;  // These are the bytes streamed, or the chunks pushed.
    Location target{};
    bool to_gpu = false;
  };

  void list_if_busy();
  bool try_send(Request& request);
  bool try_name_scope(const Request& request);
  bool prefers_direct_copy(const Request& request) const;
  bool would_help_delay(const Request& request, bool target_suits) const;
  bool try_bounce(Request& request);
  bool try_send_eagerly(Request& request);
  bool try_announce(Request& request);
  uint32_t take_copy_state();
  CopyState& copy_state(uint64_t index) const { return connection_.out.shared().copies[index]; }
  void all_written(Request& request);
  bool finish_departed();
  bool send_queued();
  size_t stream_frame_bytes(const Request& request) const;
  bool stream();
  bool help();
  bool push_piece(uint64_t id, Rendezvous& rendezvous);
  bool push_downloaded(uint64_t id, Rendezvous& rendezvous);

  Connection& connection_;
  const Tuning& tuning_;
  Completions& completions_;
  std::vector<Outbox*>& busy_;
  const bool is_crowded_;
  const size_t frame_bytes_;
  const size_t eager_bytes_;
  const Instant since_ = Clock::now();
  bool is_ready_ = false;
  bool is_closed_ = false;
  uint64_t scope_ = 0;  // The peer takes our next message to be of this scope.
  uint64_t next_id_ = 0;
  uint64_t last_message_frame_ = 0;
  RequestList queued_;  // These wait for room in the ring, or for the handshake.
  std::unordered_map<uint64_t, Rendezvous> rendezvous_;
  std::deque<uint64_t> streams_;
  std::deque<uint64_t> helping_;
  std::deque<uint64_t> gpu_streams_;
  uint64_t pipe_address_ = 0;
  std::unique_ptr<GpuDownload> download_;
  // These sends to another host end when their last frame, whose number follows, has left.
  std::deque<std::pair<Request*, uint64_t>> leaving_;
  std::bitset<Ring::kCopies> copies_in_use_;
};

}  // namespace mesh
