#include "transport/peer_table.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <set>

#include "base/threads.h"
#include "transport/network/network_connection.h"
#include "transport/shm/shm_connection.h"
#include "transport/ucx/ucx_worker.h"

namespace mesh {
namespace {

// A notice goes around the ring in far less, and a death is still named within 0.1 s.
constexpr Duration kNoticeWithin = 40ms;
constexpr Duration kShortageLimit = 3s;
// This bounds how long a rank that leaves tries to hand its notices on.
constexpr Duration kHandOverWithin = 200ms;
// When a rank goes from waiting to computing, its sockets are unattended for at most twice this.
constexpr int kStandByMilliseconds = 8;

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
          .patience = kNoticeWithin,
          .shortage_limit = kShortageLimit,
          .ucx = settings.ucx && local_ranks < world.peers.size() ? std::make_shared<UcxWorker>()
                                                                  : nullptr};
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
      has_network_(std::ranges::count(world_.peers, world_.peers.at(world_.rank).host,
                                      &PeerInfo::host) != world_.size()),
      endpoint_(endpoint_options(world_, settings), shared_heap()),
      wake_up_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      states_(world_.size()),
      neighbours_{Neighbour{1, next_rank()}, Neighbour{world_.size() - 1, previous_rank()}} {
  if (!wake_up_) fail_system("watch connections");
  for (Descriptor& listener : listeners) endpoint_.listen(std::move(listener));
}

void PeerTable::start() {
  if (world_.size() == 1) return;
  connect(next_rank());
  thread_ = start_thread("mesh-peers", [this] { run(); });
}

void PeerTable::run() {
  while (!stopping_.load()) {
    // Each store here comes before the load of what the other side stores first. So either this
    // thread sees a poll() or a Sleeper, or that sees that it has to wake this thread.
    stands_by_.store(false);
    if (is_taken_over_.exchange(false) && (stands_by_.store(true), sleepers_.load() == 0)) {
      pollfd wake_up{wake_up_.get(), POLLIN, 0};
      if (::poll(&wake_up, 1, kStandByMilliseconds) <= 0) continue;
    } else {
      stands_by_.store(false);
      {
        const std::lock_guard lock(serving_);
        serve(endpoint_.poll(0s));
      }
      if (!endpoint_.await(wake_up_.get())) continue;
    }
    eventfd_t count;
    eventfd_read(wake_up_.get(), &count);
  }
}

void PeerTable::wake_thread() const { eventfd_write(wake_up_.get(), 1); }

bool PeerTable::poll(bool takes_over, std::optional<int> source) {
  if (takes_over && !is_taken_over_.load(std::memory_order_relaxed) &&
      sleepers_.load(std::memory_order_relaxed) == 0) {
    is_taken_over_.store(true);
    // As long as the thread sleeps on the sockets, every packet costs a wake-up.
    if (!stands_by_.load()) wake_thread();
  }
  const std::unique_lock lock(serving_, std::try_to_lock);
  if (!lock || stopping_.load(std::memory_order_relaxed)) return false;
  const Endpoint::Events events = source ? endpoint_.poll_for(*source) : endpoint_.poll(0s);
  serve(events);
  if (events.has_unannounced_work || !events.ended.empty() || !events.notices.empty())
    wake_thread();
  return events.has_served;
}

void PeerTable::on_new_connection(std::function<void()> handler) {
  const std::lock_guard lock(mutex_);
  on_new_connection_ = std::move(handler);
}

void PeerTable::serve(const Endpoint::Events& events) {
  if (events.has_accepted) {
    const std::lock_guard lock(mutex_);
    if (on_new_connection_) on_new_connection_();
  }
  if (!events.ended.empty() || !events.notices.empty()) handle(events);
  for (const auto& [peer, bytes] : events.controls) {
    if (on_control_ && peer < states_.size()) on_control_(static_cast<int>(peer), bytes);
  }
}

void PeerTable::stop() {
  stopping_.store(true);
  wake_thread();
  end_thread(thread_);
}

void PeerTable::send_control(int rank, std::string bytes) {
  if (bytes.size() > ControlMessage::kMostBytes || world_.is_local(rank))
    fail(Failure::bad_value, "a control message is too long, or not for another host");
  try {
    if (const auto connection = connect(rank))
      static_cast<NetworkConnection&>(*connection).send_control(std::move(bytes));
  } catch (const Error&) {
    // A diagnosis is not worth an error of its own.
  }
}

void PeerTable::refuse(int rank) {
  Endpoint::Events events;
  events.notices.push_back({static_cast<uint64_t>(rank), PeerState::refused});
  handle(events);
  wake_thread();
}

std::shared_ptr<Connection> PeerTable::connect(int rank) {
  const std::lock_guard lock(mutex_);
  return connect_locked(rank);
}

std::shared_ptr<Connection> PeerTable::connect_locked(int rank) {
  if (auto known = endpoint_.find(rank); known || state(rank) != PeerState::alive) return known;
  if (is_closed_) fail(Failure::other, "mesh has been shut down");
  Address address = world_.peers[rank].address;
  if (!world_.is_local(rank)) address.socket_name.clear();
  try {
    auto connection = endpoint_.connect(address, rank);
    wake_thread();  // The endpoint may have a new timer.
    if (on_new_connection_) on_new_connection_();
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
  const std::lock_guard lock(mutex_);
  for (const auto& connection : events.ended) record({connection->peer_id(), connection->state()});
  for (const Notice& notice : events.notices) {
    if (is_news(notice) && endpoint_.end_unless_established(notice)) record(notice);
  }
  // Looking for one neighbour can find a death, of which the other must hear too.
  for (const int side : {0, 1, 0}) inform(neighbours_[side]);
  endpoint_.poller().signals()->doorbell.ring();
}

bool PeerTable::is_news(Notice notice) const {
  if (notice.peer >= states_.size() || static_cast<int>(notice.peer) == world_.rank) return false;
  const PeerState known = states_[notice.peer].load();
  return known == PeerState::alive || (known == PeerState::vanished && notice.state != known);
}

void PeerTable::record(Notice notice) {
  if (!is_news(notice)) return;
  states_[notice.peer].store(notice.state, std::memory_order_release);
  notices_.push_back(notice);
  notice_count_.store(notices_.size(), std::memory_order_release);
}

void PeerTable::inform(Neighbour& neighbour) try {
  std::shared_ptr<Connection> connection;
  for (;; neighbour.rank = (neighbour.rank + neighbour.step) % world_.size()) {
    if (neighbour.rank == world_.rank) return;
    // A rank that leaves in order first tells its neighbours, so this one has not.
    if (state(neighbour.rank) == PeerState::vanished && !is_leaving_)
      record({static_cast<uint64_t>(neighbour.rank), PeerState::died});
    if (state(neighbour.rank) == PeerState::alive) {
      connection = connect_locked(neighbour.rank);
      // A rank that is leaving cannot wait to learn why nobody answers.
      if (!is_leaving_ || !connection->is_unanswered()) break;
    }
    neighbour.notices_sent = 0;
  }
  for (; neighbour.notices_sent < notices_.size(); ++neighbour.notices_sent) {
    const Notice& notice = notices_[neighbour.notices_sent];
    if (concerns_others(notice.state)) endpoint_.send_notice(*connection, notice);
  }
} catch (const Error&) {
  // There is no descriptor for this neighbour. Notices still go around the ring the other way.
}

// Neighbours may be leaving at the same moment. Each rank therefore says that it has left, and then
// looks at its neighbours once more: either they still read its notices, or it sees that they will
// not, and goes on to the next ones. It answers callers until then, so that none finds it gone
// before the news is on its way.
void PeerTable::close(PeerState own_state) {
  stop();
  const std::lock_guard serving(serving_);
  std::unique_lock lock(mutex_);
  is_leaving_ = true;
  lock.unlock();
  std::set<const Connection*> closed;
  const auto close_new_connections = [&] {
    const size_t before = closed.size();
    for (const auto& connection : endpoint_.connections()) {
      if (closed.insert(connection.get()).second) connection->close(own_state);
    }
    return closed.size() != before;
  };
  const Instant deadline = Clock::now() + kHandOverWithin;
  for (const bool listens : {true, false}) {
    if (!listens) endpoint_.stop_listening();
    for (Duration pause = 0s;;) {
      // The acknowledgement is checked first, since a goodbye that crossed our notices precedes it.
      const bool was_flushed = is_flushed();
      const size_t known = notice_count();
      handle(endpoint_.poll(pause));
      const bool has_changed = close_new_connections() | (notice_count() != known);
      if ((was_flushed && !has_changed && are_neighbours_open()) || Clock::now() > deadline) break;
      pause = has_changed ? 0ms : 1ms;
    }
  }
  lock.lock();
  is_closed_ = true;
}

bool PeerTable::is_flushed() const {
  return std::ranges::all_of(endpoint_.connections(), &Connection::is_flushed);
}

bool PeerTable::are_neighbours_open() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(neighbours_, [&](const Neighbour& neighbour) {
    const auto connection = endpoint_.find(neighbour.rank);
    return !connection || (connection->state() == PeerState::alive && !connection->is_unanswered());
  });
}

}  // namespace mesh
