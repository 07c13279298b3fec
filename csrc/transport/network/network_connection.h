#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "memory/mapping.h"
#include "transport/network/tcp_stream.h"
#include "transport/poller.h"

namespace mesh {

// A connection to a process of another host. Its rings are private memory, and a ByteStream carries
// their frames.
//
// A sender writes to the stream straight from its own buffer, and only what the stream does not
// take at once waits in the outbound ring. Whoever polls the endpoint sends that, and reads frames
// into the inbound ring, or their payloads into the buffers that place() has named. So each frame
// that one ring counts is one frame in the other.
class NetworkConnection final : public SocketConnection {
 public:
  // This precedes each frame's payload on the wire.
  struct WireHeader {
    FrameHeader header;
    uint64_t bytes;
  };
  using MakeStream = std::function<std::unique_ptr<ByteStream>(const SocketConnection&)>;

  NetworkConnection(Descriptor socket, size_t ring_capacity, std::shared_ptr<Signals> own_signals,
                    const MakeStream& make_stream);

  void push(const FrameHeader& header, Block payload, bool more) override;
  size_t stream(const FrameHeader& header, Block data, size_t frame_bytes) override;
  size_t stream_file(const FrameHeader& header, Block data, FilePlace from,
                     size_t frame_bytes) override;
  bool place(uint64_t id, Block target) override;
  size_t stop_placing(uint64_t id) override;
  void wake() override;
  void trim_rings() override;
  void close(PeerState own_state) override;
  bool is_flushed() override;

  void greet(Hello hello) override;
  void abandon_greeting() override;
  void establish(IncomingHello& incoming) override;
  void on_sockets_ready(OutOfBand& received, bool until_empty) override;
  bool send_notice(Notice notice) override;
  bool on_pulse() override;
  // Waits for the socket to take more, and sends from the ring. Returns false if there is nothing
  // to wait for, because the handshake is unfinished or the connection has failed. It is for TCP.
  bool await_room(Duration longest);
  // Whether the peer's socket has closed, even if nobody has polled the endpoint since.
  bool has_hung_up() const;
  // The message is dropped if the peer has left very many unread.
  void send_control(std::string bytes);

 private:
  enum class Writing { not_yet, open, blocked, broken };

  struct Placement {
    Block target;
    size_t filled = 0;  // This counts whole frames.
  };

  bool can_write() const { return writing_ == Writing::open && state() == PeerState::alive; }
  void open_stream();
  size_t write_through(const FrameHeader& header, Block data, size_t frame_bytes, bool more);
  size_t account_for_sent(std::span<const WireHeader> wires, Block data);
  void transmit();
  bool next_outgoing();
  bool write_rest(const Frame& frame);
  size_t write(std::span<iovec> parts, size_t bytes, bool more);
  size_t count_written(ByteStream::Transfer transfer, size_t bytes);

  bool is_readable() const { return heard_goodbye_ || state() == PeerState::alive; }
  void receive(OutOfBand& received, bool until_empty);
  bool deliver_frames(OutOfBand& received);
  void handle_own_frame(const Frame& frame, OutOfBand& received);
  Block destination_of(const WireHeader& wire);
  void publish_incoming();
  void end_reading(PeerState state);

  const std::shared_ptr<Signals> own_signals_;
  const Mapping rings_;

  std::mutex mutex_;
  const std::unique_ptr<ByteStream> stream_;
  RingReader outbound_;
  RingWriter inbound_;

  Writing writing_ = Writing::not_yet;
  std::deque<Notice> unsent_notices_;
  std::deque<std::string> unsent_controls_;
  std::optional<Frame> sending_;
  size_t sent_ = 0;  // This counts that frame's header and payload.
  bool told_throttled_ = false;
  std::optional<PeerState> goodbye_;
  // A rank that leaves still passes on the notices that reach it meanwhile.
  bool said_goodbye_ = false, heard_goodbye_ = false;

  Bytes received_;
  size_t parsed_ = 0;
  size_t filled_ = 0;
  std::optional<WireHeader> incoming_;  // The payload of this frame is being read.
  Block unread_;                        // The rest of that payload goes here.
  Placement* incoming_placement_ = nullptr;
  std::unordered_map<uint64_t, Placement> placements_;
  bool waits_for_room_ = false;

  uint64_t frames_at_trim_ = 0;
  SilenceDetector silence_;
};

}  // namespace mesh
