#pragma once

#include <array>
#include <bitset>
#include <deque>
#include <functional>
#include <unordered_map>

#include "base/settings.h"
#include "p2p/request.h"
#include "transport/connection.h"

namespace mesh {

// Everything on its way to one peer. Used under the messenger's lock.
class Outbox {
 public:
  static constexpr size_t kLongestNotice = 192;

  Outbox(Peer& peer, const Tuning& tuning, Completions& completions, GpuLine gpu);

  void send(Request& request);
  // For a peer that has shut down: ends the request, unless it would have had to wait for that
  // peer.
  bool try_discard(Request& request);
  // Sends a frame with at most kLongestNotice bytes, after all that was sent before it.
  void notify(const FrameHeader& header, const void* payload = nullptr, size_t bytes = 0);
  // Handles the peer's `request`, `help` or `done`.
  void on_reply(const Frame& frame);

  // Does a bounded amount of the pending work; true if anything moved.
  bool progress();
  bool busy() const {
    return !backlog_.empty() || !streams_.empty() || !helping_.empty() || !leaving_.empty();
  }
  bool flushed() const {
    return backlog_.empty() && sends().empty() && peer_.flushed() &&
           (!gpu.made || gpu.made->flushed());
  }
  bool owes_frames() const { return !backlog_.empty(); }
  std::vector<Request*> sends() const;

  // Ends the request: with `reason` if the message can still be taken back, else with success.
  void cancel(Request& request, std::exception_ptr reason);
  // Forgets what is left for a peer that is gone. Its sends must have been cancelled.
  void clear();
  bool has_unread_messages() const { return peer_.out.frames_read() < last_message_frame_; }

  // Payloads that lie on the GPU. These throw when the GPU or the pipe fails.
  void open_pipe() { pipe_address_ = gpu.pipe(*this).open(); }
  bool progress_on_gpu();
  bool busy_on_gpu() const { return !gpu_streams_.empty() || (gpu.made && gpu.made->busy()); }

  GpuLine gpu;

 private:
  struct Queued {
    Request* request;  // Null for a notification.
    FrameHeader header;
    std::array<std::byte, kLongestNotice> payload;
    size_t bytes;
  };

  struct Offered {
    Request* request;  // Null once withdrawn, while the peer may still touch the ticket.
    uint64_t ticket;
    uint64_t moved = 0;  // Bytes streamed, or chunks pushed.
    Location target{};
    bool to_gpu = false;
  };

  bool try_send(Request& request);
  bool try_bounce(Request& request);
  bool try_send_eagerly(Request& request);
  void all_written(Request& request);
  bool finish_departed();
  bool try_offer(Request& request);
  bool flush_backlog();
  bool stream();
  bool push_piece(uint64_t id, Offered& offered);
  bool push_downloaded(uint64_t id, Offered& offered);
  bool help();
  uint64_t take_ticket();

  Peer& peer_;
  const Tuning& tuning_;
  Completions& completions_;
  size_t frame_bytes_;
  size_t eager_bytes_;
  uint64_t next_id_ = 0;
  uint64_t last_message_frame_ = 0;
  std::deque<Queued> backlog_;  // Waiting for room in the ring.
  std::unordered_map<uint64_t, Offered> offers_;
  std::deque<uint64_t> streams_;
  std::deque<uint64_t> helping_;
  std::deque<uint64_t> gpu_streams_;
  uint64_t pipe_address_ = 0;
  std::unique_ptr<GpuDownload> download_;
  // Sends to another host, with the number of their last frame.
  std::deque<std::pair<Request*, uint64_t>> leaving_;
  std::bitset<Ring::kTickets> tickets_in_use_;
};

}  // namespace mesh
