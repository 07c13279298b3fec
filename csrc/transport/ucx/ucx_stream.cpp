#include "transport/ucx/ucx_stream.h"

namespace mesh {
namespace {

constexpr size_t kMostAddressBytes = 1 << 16;
// UCX and the socket may learn of a peer's end in either order. This is how long one waits for the
// other: for the last bytes of a peer that has left, or for the reason of an error.
constexpr Duration kEndsAgreeWithin = 1s;

template <class Plain>
std::string to_bytes(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace

UcxStream::UcxStream(std::shared_ptr<UcxWorker> worker, const SocketConnection& connection)
    : worker_(std::move(worker)),
      connection_(connection),
      socket_(connection),
      channel_(std::make_unique<UcxChannel>(*worker_)) {}

// The socket is idle, so these few bytes fit.
bool UcxStream::write_whole(std::string bytes) {
  iovec part{bytes.data(), bytes.size()};
  return socket_.write({&part, 1}, false).bytes == bytes.size();
}

bool UcxStream::start() {
  const Introduction own{.tag = channel_->own_tag(), .address_bytes = worker_->address_.size()};
  return write_whole(to_bytes(own) + worker_->address_);
}

ByteStream::Transfer UcxStream::write(std::span<iovec> parts, bool more) {
  if (is_exiting_ || peers_count_) {
    if (!std::exchange(writes_to_socket_, true) && !write_whole(to_bytes(bytes_written_)))
      return {0, PeerState::died};
    return socket_.write(parts, more);
  }
  const std::lock_guard lock(worker_->mutex_);
  const size_t written = channel_->write(parts);
  bytes_written_ += written;
  return {written};
}

bool UcxStream::is_delivered() {
  const std::lock_guard lock(worker_->mutex_);
  return channel_->is_delivered() && socket_.is_delivered();
}

ByteStream::Transfer UcxStream::read(std::span<iovec> parts) {
  const std::lock_guard lock(worker_->mutex_);
  size_t got = read_channel(parts);
  if (got == 0 && !peers_count_ && socket_state_ == PeerState::alive) {
    read_preamble();
    got = read_channel(parts);
  }
  if (peers_count_ == bytes_read_) {
    if (got == 0) return socket_.read(parts);
    channel_->mark_ready();  // The socket has raised its event already.
  }
  if (got != 0) return give_up_at_ = kNever, Transfer{got};
  return {0, state_while_idle()};
}

size_t UcxStream::read_channel(std::span<iovec> parts) {
  size_t got = channel_->read(parts);
  // A peer's death is reported only after all that has arrived from it.
  constexpr int kMostRounds = 1024;
  for (int round = 0; got == 0 && socket_state_ != PeerState::alive && round < kMostRounds;
       ++round) {
    if (worker_->ucp_.ucp_worker_progress(worker_->worker_) == 0) break;
    got = channel_->read(parts);
  }
  bytes_read_ += got;
  return got;
}

// Returns whether the preamble has that many bytes now.
bool UcxStream::fill_preamble(size_t bytes) {
  while (preamble_.size() < bytes) {
    char buffer[1024];
    iovec part{buffer, std::min(sizeof buffer, bytes - preamble_.size())};
    const auto [got, end] = socket_.read({&part, 1});
    socket_state_ = end;
    if (got == 0) return false;
    preamble_.append(buffer, got);
  }
  return true;
}

void UcxStream::read_preamble() {
  if (!is_introduced_) {
    Introduction peers;
    if (!fill_preamble(sizeof peers)) return;
    preamble_.copy(reinterpret_cast<char*>(&peers), sizeof peers);
    if (peers.magic != Introduction::kMagic || peers.address_bytes > kMostAddressBytes)
      return void(socket_state_ = PeerState::garbled);
    if (!fill_preamble(sizeof peers + peers.address_bytes)) return;
    channel_->introduce(preamble_.substr(sizeof peers), peers.tag, connection_.read_socket());
    preamble_.clear();
    is_introduced_ = true;
  }
  if (fill_preamble(sizeof *peers_count_))
    preamble_.copy(reinterpret_cast<char*>(&peers_count_.emplace()), sizeof *peers_count_);
}

// The connection's pulse reads about once a second, and so comes back here in time.
PeerState UcxStream::state_while_idle() {
  if (socket_state_ != PeerState::alive) return socket_state_;
  const bool has_left = peers_count_ && has_hung_up(connection_.read_socket());
  if (!has_left && !channel_->has_failed()) return PeerState::alive;
  give_up_at_ = std::min(give_up_at_, Clock::now() + kEndsAgreeWithin);
  return Clock::now() < give_up_at_ ? PeerState::alive : PeerState::unreachable;
}

}  // namespace mesh
