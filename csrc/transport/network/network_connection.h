#pragma once

#include <mutex>
#include <optional>

#include "memory/mapping.h"
#include "transport/poller.h"
#include "transport/socket_connection.h"

namespace mesh {

// A connection to a process of another host. Its rings are private memory, and TCP carries their
// frames.
//
// The thread that fills the outbound ring writes it to the socket at once. The endpoint takes over
// when the socket is full, and does the reading. The frames of a long stream go to the socket
// without a copy, and from the socket straight into the inbound ring.
class TcpConnection final : public SocketConnection {
 public:
  // This precedes each frame's payload on the wire.
  struct WireHeader {
    FrameHeader header;
    uint64_t bytes;
  };

  TcpConnection(Descriptor socket, size_t ring_capacity, std::shared_ptr<Signals> own_signals);

  // A listener needs this too, so that its kernel sends heartbeats before a caller is accepted.
  static void tune(int socket);

  bool try_stream(const FrameHeader& header, Block payload) override;
  void wake() override;
  void close(PeerState own_state) override;
  bool is_flushed() override;

  void greet(Hello hello) override;
  void establish(IncomingHello& incoming) override;
  void on_sockets_ready(std::vector<Notice>& notices) override;
  bool send_notice(Notice notice) override;
  bool on_pulse() override;

 private:
  bool transmit();
  ssize_t write_frame(const Frame& frame, size_t offset) const;
  bool transmit_hello();
  bool next_outgoing();
  bool is_readable() const { return heard_goodbye_ || state() == PeerState::alive; }
  bool receive();
  bool deliver_frames();
  bool handle_own_frame(const FrameHeader& header);
  void notify_owner();

  const std::shared_ptr<Signals> own_signals_;
  const Mapping rings_;

  std::mutex mutex_;
  RingReader outbound_;
  RingWriter inbound_;

  std::optional<Hello> unsent_hello_;  // It waits for the socket to connect.
  std::deque<Notice> unsent_notices_;
  std::optional<Frame> sending_;
  bool sending_from_ring_ = false;
  size_t sent_ = 0;  // This counts that frame's header and payload.
  bool told_throttled_ = false;
  std::optional<PeerState> goodbye_;
  // A rank that leaves still passes on the notices that reach it meanwhile.
  bool said_goodbye_ = false, heard_goodbye_ = false;
  bool can_write_ = false;

  Bytes received_;
  size_t parsed_ = 0;
  size_t filled_ = 0;
  std::optional<WireHeader> placing_;  // The payload of this frame is being read into the ring.
  Block unplaced_;
  bool waits_for_room_ = false;
  std::vector<Notice> notices_;

  uint32_t segments_seen_ = 0;
  int silent_pulses_ = 0;
};

}  // namespace mesh
