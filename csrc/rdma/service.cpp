#include "rdma/service.h"

#include <sys/eventfd.h>

#include <utility>

#include "base/threads.h"
#include "rdma/target.h"

namespace mesh {
namespace {

// A stream through shared memory stalls for about a frame's time, which is less than a wake-up's.
// Between hosts a spin would only take the core from the kernel's own work on the sockets.
constexpr Duration kServiceSpin = 50us;

// A frame is a quarter of a ring, and costs two system calls at the sender and one at the receiver.
// With rings this large, a server of many readers has to give their memory back now and then.
constexpr size_t kServiceRemoteRingBytes = 4 << 20;
constexpr Duration kTrimRingsEvery = 1s;

Descriptor make_event() {
  Descriptor event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event) fail_system("start one-sided access");
  return event;
}

void clear_event(const Descriptor& event) {
  eventfd_t count;
  eventfd_read(event.get(), &count);
}

}  // namespace

RdmaService::RdmaService(const Key& key, std::shared_ptr<UcxWorker> ucx)
    : wake_up_(make_event()), has_finished_(make_event()) {
  endpoint_.emplace(Endpoint::Options{.name = "mesh-rdma",
                                      .id = 0,
                                      .key = key,
                                      .local_ring_bytes = 1 << 20,
                                      .remote_ring_bytes = kServiceRemoteRingBytes,
                                      .ucx = std::move(ucx)},
                    shared_heap());
  thread_ = start_thread("mesh-rdma", [this] { run(); });
}

void RdmaService::stop() {
  std::call_once(stop_once_, [&] {
    is_stopped_ = true;
    eventfd_write(wake_up_.get(), 1);
    end_thread(thread_);
    const std::lock_guard lock(mutex_);
    while (!sessions_.empty()) end(*sessions_.begin()->second, PeerState::excluded);
    windows_.clear();
    endpoint_.reset();
  });
}

// A mutex is not fair, and the service's thread would take it again at once.
std::unique_lock<std::mutex> RdmaService::lock_for_user() {
  ++waiting_users_;
  std::unique_lock lock(mutex_);
  --waiting_users_;
  return lock;
}

void RdmaService::listen(Descriptor listener) {
  const auto lock = lock_for_user();
  if (endpoint_) endpoint_->listen(std::move(listener));
}

void RdmaService::expose(uint64_t id, std::shared_ptr<Window> window) {
  const auto lock = lock_for_user();
  windows_.emplace(id, std::move(window));
}

void RdmaService::withdraw(uint64_t id) {
  const auto lock = lock_for_user();
  windows_.erase(id);
}

RdmaService::Link RdmaService::connect(const Address& address) {
  const auto lock = lock_for_user();
  if (!endpoint_) fail(Failure::other, "this process is exiting");
  const auto link = std::make_shared<OriginSession>(
      endpoint_->connect(address), [this](const RdmaTransfer& done) { report(done.token); });
  sessions_.emplace(&link->connection(), link);
  eventfd_write(wake_up_.get(), 1);
  return link;
}

void RdmaService::disconnect(const Link& link) {
  const auto lock = lock_for_user();
  if (!link->has_ended()) end(*link, PeerState::excluded);
}

bool RdmaService::has_ended(const Link& link) {
  const auto lock = lock_for_user();
  return link->has_ended();
}

void RdmaService::post(const Link& link, std::shared_ptr<RdmaTransfer> transfer) {
  auto lock = lock_for_user();
  link->post(std::move(transfer));
  if (link->is_busy()) busy_.insert(link);
  lock.unlock();
  eventfd_write(wake_up_.get(), 1);
}

void RdmaService::cancel(const Link& link, RdmaTransfer& transfer, const Error& why) {
  if (transfer.is_done) return;
  const auto lock = lock_for_user();
  link->cancel(transfer, why);
}

bool RdmaService::wait(const RdmaTransfer& transfer, Duration longest) {
  std::unique_lock lock(finished_mutex_);
  return finished_changed_.wait_for(lock, std::min<Duration>(longest, 1h),
                                    [&] { return transfer.is_done.load(); });
}

std::vector<uint64_t> RdmaService::take_finished() {
  const std::lock_guard lock(finished_mutex_);
  clear_event(has_finished_);
  return std::exchange(finished_, {});
}

void RdmaService::report(uint64_t token) {
  if (const std::lock_guard lock(finished_mutex_); token != 0) {
    if (finished_.empty()) eventfd_write(has_finished_.get(), 1);
    finished_.push_back(token);
  }
  finished_changed_.notify_all();
}

void RdmaService::run() {
  Poller& poller = endpoint_->poller();
  while (!is_stopped_) {
    while (waiting_users_.load() != 0) std::this_thread::yield();
    if (take_turn()) continue;
    if (Clock::now() - last_local_move_ < kServiceSpin) {
      std::this_thread::yield();
    } else {
      poller.set_sleeping_on_sockets(true);
      if (!take_turn() && endpoint_->await(wake_up_.get())) clear_event(wake_up_);
      poller.set_sleeping_on_sockets(false);
    }
  }
}

// Returns whether anything has moved.
bool RdmaService::take_turn() {
  const std::lock_guard lock(mutex_);
  for (const auto& connection : endpoint_->poll(0s).ended) {
    const auto found = sessions_.find(connection.get());
    if (found == sessions_.end()) {
      endpoint_->disconnect(*connection);
      continue;
    }
    // The peer's last frames may still complete a transfer.
    const std::shared_ptr<RdmaSession> session = found->second;
    while (advance(*session)) {
    }
    if (sessions_.contains(connection.get())) end(*session, connection->state());
  }
  endpoint_->poller().visit([&](Connection& connection) {
    std::shared_ptr<RdmaSession>& session = sessions_[&connection];
    if (!session) {
      session = std::make_shared<TargetSession>(connection.shared_from_this(), windows_,
                                                [this](uint64_t window) { report(window); });
    }
    busy_.insert(session);
  });
  bool has_moved = false;
  for (const auto& session : std::vector(busy_.begin(), busy_.end())) {
    has_moved |= advance(*session);
    if (!session->is_busy()) busy_.erase(session);
  }
  if (const Instant now = Clock::now(); now >= next_trim_) {
    next_trim_ = now + kTrimRingsEvery;
    for (const auto& [connection, session] : sessions_) connection->trim_rings();
  }
  return has_moved;
}

// A session that fails is ended, and the others go on.
bool RdmaService::advance(RdmaSession& session) {
  try {
    const bool has_moved = session.advance();
    if (has_moved && !session.connection().is_remote()) last_local_move_ = Clock::now();
    return has_moved;
  } catch (const std::exception&) {
    end(session, PeerState::garbled);
    return false;
  }
}

void RdmaService::end(RdmaSession& session, PeerState state) {
  const std::shared_ptr<Connection> connection = session.connection().shared_from_this();
  const auto entry = sessions_.extract(connection.get());
  busy_.erase(entry.mapped());
  session.end(state);
  endpoint_->disconnect(*connection);
}

}  // namespace mesh
