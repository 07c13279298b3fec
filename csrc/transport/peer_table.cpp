#include "transport/peer_table.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/threads.h"
#include "transport/shm/shm_connection.h"

namespace mesh {
namespace {

// A notice goes around the ring in far less, and a death is still named within 0.1 s.
constexpr Duration kNoticeWithin = 40ms;

Endpoint::Options endpoint_options(const World& world, const Settings& settings) {
  const size_t local_ranks =
      std::ranges::count(world.peers, world.peers.at(world.rank).host, &PeerInfo::host);
  if (local_ranks > kMostLocalRanks) {
    fail(Failure::other, "this host has ", local_ranks, " ranks, but mesh's limit is ",
         kMostLocalRanks);
  }
  return {.name = concat("mesh-rank-", getpid()),
          .id = static_cast<uint64_t>(world.rank),
          .generation = world.generation,
          .key = world.peers[world.rank].address.key,
          .local_ring_bytes = ring_capacity(settings.tuning, local_ranks - 1),
          .remote_ring_bytes = ring_capacity(settings.tuning, 1),
          .bounce_buffers = true,
          .direct_copy = settings.direct_copy,
          .one_connection_per_peer = true,
          .patience = kNoticeWithin};
}

}  // namespace

size_t ring_capacity(const Tuning& tuning, size_t peers) {
  constexpr size_t kBudget = 8 << 20;
  constexpr size_t kSmallest = 64 << 10;
  const size_t share = std::max(kSmallest, kBudget / std::max<size_t>(peers, 1));
  return std::bit_floor(std::max(kPage, std::min<size_t>(tuning.ring_bytes, share)));
}

PeerTable::PeerTable(World world, std::vector<Descriptor> listeners, const Settings& settings)
    : world_(std::move(world)),
      endpoint_(endpoint_options(world_, settings), shared_heap()),
      wake_up_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      states_(world_.size()),
      neighbours_{Neighbour{1, next_rank()}, Neighbour{world_.size() - 1, previous_rank()}} {
  if (!wake_up_) fail_system("watch connections");
  endpoint_.wake_on(wake_up_.get());
  for (Descriptor& listener : listeners) endpoint_.listen(std::move(listener));
}

void PeerTable::start() {
  if (world_.size() == 1) return;
  connect(next_rank());
  thread_ = start_thread("mesh-peers", [this] {
    while (!stopping_.load()) handle(endpoint_.poll(kForever));
  });
}

void PeerTable::stop() {
  stopping_.store(true);
  eventfd_write(wake_up_.get(), 1);
  end_thread(thread_);
}

std::shared_ptr<Connection> PeerTable::connect(int rank) {
  const std::lock_guard lock(mutex_);
  return connect_locked(rank);
}

std::shared_ptr<Connection> PeerTable::connect_locked(int rank) {
  if (auto known = endpoint_.find(rank); known || state(rank) != PeerState::alive) return known;
  if (stopping_.load()) fail(Failure::other, "mesh has been shut down");
  Address address = world_.peers[rank].address;
  if (!world_.is_local(rank)) address.socket_name.clear();
  try {
    auto connection = endpoint_.connect(address, rank);
    eventfd_write(wake_up_.get(), 1);  // The endpoint may have a new timer.
    return connection;
  } catch (const Error& error) {
    throw Error(error.failure,
                concat("rank ", world_.rank, " cannot reach rank ", rank, ": ", error.what()),
                rank);
  }
}

std::shared_ptr<ShmConnection> PeerTable::find_local(int rank) const {
  const auto connection = endpoint_.find(rank);
  if (!connection || !connection->is_established() || connection->is_remote()) return nullptr;
  return {connection, connection->local()};
}

Notice PeerTable::notice(size_t index) const {
  const std::lock_guard lock(mutex_);
  return notices_[index];
}

void PeerTable::handle(const Endpoint::Events& events) {
  if (events.ended.empty() && events.notices.empty()) return;
  const std::lock_guard lock(mutex_);
  for (const auto& connection : events.ended) record({connection->peer_id(), connection->state()});
  for (const Notice& notice : events.notices) {
    if (is_news(notice) && endpoint_.end_unless_established(notice)) record(notice);
  }
  endpoint_.poller().signals()->doorbell.ring();
  for (Neighbour& neighbour : neighbours_) inform(neighbour);
}

bool PeerTable::is_news(Notice notice) const {
  if (notice.peer >= states_.size() || static_cast<int>(notice.peer) == world_.rank) return false;
  const PeerState known = states_[notice.peer].load();
  return known == PeerState::alive || (known == PeerState::vanished && notice.state != known);
}

void PeerTable::record(Notice notice) {
  if (!is_news(notice)) return;
  if (notice.state == PeerState::vanished) {
    // Next to a death, the likeliest reason why nobody saw a rank end is that they died together.
    for (const int step : {1, world_.size() - 1}) {
      const PeerState beside = states_[(notice.peer + step) % world_.size()].load();
      if (beside == PeerState::died || beside == PeerState::unreachable) notice.state = beside;
    }
  }
  states_[notice.peer].store(notice.state, std::memory_order_release);
  notices_.push_back(notice);
  notice_count_.store(notices_.size(), std::memory_order_release);
}

void PeerTable::inform(Neighbour& neighbour) try {
  while (neighbour.rank != world_.rank && state(neighbour.rank) != PeerState::alive) {
    neighbour.rank = (neighbour.rank + neighbour.step) % world_.size();
    neighbour.notices_sent = 0;
  }
  if (neighbour.rank == world_.rank) return;
  const auto connection = connect_locked(neighbour.rank);
  for (; neighbour.notices_sent < notices_.size(); ++neighbour.notices_sent) {
    const Notice& notice = notices_[neighbour.notices_sent];
    if (concerns_others(notice.state)) endpoint_.send_notice(*connection, notice);
  }
} catch (const Error&) {
  // There is no descriptor for this neighbour. Notices still go around the ring the other way.
}

void PeerTable::close(PeerState own_state) {
  endpoint_.stop_listening();
  handle(endpoint_.poll(0s));
  stop();
  for (const auto& connection : endpoint_.connections()) connection->close(own_state);
}

}  // namespace mesh
