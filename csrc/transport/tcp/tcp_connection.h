#pragma once

#include <mutex>
#include <optional>
#include <thread>

#include "base/descriptor.h"
#include "base/doorbell.h"
#include "transport/connection.h"

namespace mesh {

// A rank of another host. Its rings are private memory, and a TCP connection carries their frames.
//
// The thread that fills the outbound ring writes it to the socket at once. The pump takes over when
// the socket is full, and does the reading.
class TcpConnection final : public Peer {
 public:
  TcpConnection(Descriptor socket, size_t ring_capacity, std::shared_ptr<Doorbell> own_doorbell);

  void wake() override;
  PeerState state() override { return state_.load(std::memory_order_acquire); }
  void hang_up(PeerState own_state) override;
  bool flushed() override;

  int socket() const { return socket_.get(); }
  // The socket has become readable or writable.
  void pump();
  // Called about once a second, to notice a cut connection.
  void check_pulse();

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* memory) const;
  };

  bool transmit();
  bool next_outgoing();
  bool receive();
  bool deliver_frames();
  void end(PeerState fate);

  Descriptor socket_;
  std::shared_ptr<Doorbell> own_doorbell_;
  std::unique_ptr<void, Unmap> rings_;
  std::atomic<PeerState> state_{PeerState::alive};

  std::mutex mutex_;
  RingReader outbound_;
  RingWriter inbound_;

  std::optional<Frame> sending_;
  size_t sent_ = 0;  // Of that frame's header and payload.
  bool told_throttled_ = false;
  std::optional<PeerState> goodbye_;
  bool write_ended_ = false;

  Bytes received_;
  size_t parsed_ = 0;
  size_t filled_ = 0;
  bool waits_for_room_ = false;

  uint32_t segments_seen_ = 0;
  int silent_checks_ = 0;
};

// The thread that serves all the links of a rank.
class TcpPump {
 public:
  explicit TcpPump(std::vector<std::shared_ptr<TcpConnection>> links);
  TcpPump(const TcpPump&) = delete;
  ~TcpPump();

 private:
  void run();

  std::vector<std::shared_ptr<TcpConnection>> links_;
  Descriptor events_;
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace mesh
