#pragma once

#include <optional>

#include "base/clock.h"
#include "transport/network/tcp_stream.h"
#include "transport/ucx/ucx_channel.h"

namespace mesh {

// A connection's bytes over UCX.
//
// The connection keeps its TCP socket, so callers are authenticated and deaths are noticed as they
// are without UCX. The socket first carries each side's UCX address, and is then idle until a side
// is about to exit. Since UCX delivers nothing for a process that has gone, that side then writes
// how many bytes it has sent over UCX, and goes on with the stream on the socket. So does the other
// side, once it has read that.
class UcxStream final : public ByteStream {
 public:
  UcxStream(std::shared_ptr<UcxWorker> worker, const SocketConnection& connection);
  ~UcxStream() override { worker_->retire(std::move(channel_)); }

  bool start() override;
  Transfer write(std::span<iovec> parts, bool more) override;
  Transfer read(std::span<iovec> parts) override;
  bool is_delivered() override;
  void prepare_for_exit() override { is_exiting_ = true; }

 private:
  struct Introduction {
    static constexpr uint64_t kMagic = 0x31'78'63'75'68'73'65'6d;  // "meshucx1"

    uint64_t magic = kMagic;
    ucp::Tag tag = 0;
    uint64_t address_bytes = 0;
  };

  bool write_whole(std::string bytes);
  bool fill_preamble(size_t bytes);
  void read_preamble();
  size_t read_channel(std::span<iovec> parts);
  PeerState state_while_idle();

  const std::shared_ptr<UcxWorker> worker_;
  const SocketConnection& connection_;
  TcpStream socket_;
  std::unique_ptr<UcxChannel> channel_;

  uint64_t bytes_written_ = 0;  // These two count what has gone over UCX.
  uint64_t bytes_read_ = 0;
  bool is_exiting_ = false, writes_to_socket_ = false;

  std::string preamble_;  // This is the peer's introduction, address and count, as far as read.
  bool is_introduced_ = false;
  std::optional<uint64_t> peers_count_;
  PeerState socket_state_ = PeerState::alive;
  Instant give_up_at_ = kNever;
};

}  // namespace mesh
