#include "collective/engine.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "collective/communicator.h"
#include "diagnostics/job_monitor.h"

namespace mesh {
namespace {

// Ctrl-C ends the lingering, but must not skip the tearing down that follows.
template <class Linger, class TearDown>
void linger_then(Linger linger, TearDown tear_down) {
  try {
    linger();
  } catch (...) {
    tear_down();
    throw;
  }
  tear_down();
}

RankStatus& start_status(const Arena::Allocation& memory, const World& world) {
  if (memory.offset != RankStatus::kOffset)
    fail(Failure::other, "a rank's status is not where its readers look for it");
  auto& status = *reinterpret_cast<RankStatus*>(memory.block.data());
  status.job = static_cast<uint32_t>(world.generation);
  status.rank = world.rank;
  status.world_size = world.size();
  status.pid = getpid();
  gethostname(status.host, sizeof status.host - 1);
  status.spans_hosts = std::ranges::any_of(
      world.peers, [&](const PeerInfo& peer) { return peer.host != world.peers[0].host; });
  status.layout = sizeof status;
  return status;
}

}  // namespace

Engine::Engine(World world, std::vector<Descriptor> listeners, const Settings& settings,
               GpuOptions gpu)
    : settings_(settings),
      peers_(std::move(world), std::move(listeners), settings_),
      status_(arena().allocate(round_up(RankStatus::bytes(world_size()), kPage))),
      monitor_(rank(), start_status(*status_, peers_.world()), settings.warn_after,
               std::bind_front(&Engine::find_status, this)),
      gpu_(peers_, settings_, std::move(gpu.kernel_file), std::move(gpu.reduce_in_torch)),
      runtime_(peers_, settings_, gpu_),
      progress_(runtime_, monitor_, settings_),
      messenger_(progress_) {
  if (monitor_.own().spans_hosts) {
    job_monitor_ = std::make_unique<JobMonitor>(peers_, monitor_.own(),
                                                std::bind_front(&Engine::find_status, this),
                                                [this] { return count_remote_frames(); });
    monitor_.cover_other_hosts(*job_monitor_);
  }
  peers_.start();
}

Engine::~Engine() = default;

FrameCounts Engine::count_remote_frames() {
  FrameCounts counts;
  const Progress::QuietLock lock(progress_);
  for (const Peer* peer : lock->protocol.peers()) {
    const Connection& connection = *peer->connection;
    if (!connection.is_remote()) continue;
    // A large message posts no frame until the handshake is over, so that counts as one in flight.
    counts[peer->rank] = {connection.frames_posted() + !connection.is_established(),
                          connection.in.shared().slots_read.load()};
  }
  return counts;
}

RankStatus* Engine::find_status(int other, bool may_connect) try {
  if (other < 0 || other >= world_size() || !world().is_local(other)) return nullptr;
  const auto local = peers_.find_local(other);
  if (!local && may_connect) peers_.connect(other);
  if (!local) return nullptr;
  return reinterpret_cast<RankStatus*>(
      local->arena().at(RankStatus::kOffset, RankStatus::bytes(world_size())));
} catch (const Error&) {
  return nullptr;  // A diagnosis is not worth an error of its own.
}

std::vector<int> Engine::await_neighbours(Caller& caller) {
  std::set<int> missing{peers_.previous_rank(), peers_.next_rank()};
  missing.erase(rank());
  caller.release();
  const YieldingScope yielding(caller);
  progress_.wait(caller, [&] {
    std::erase_if(missing, [&](int other) {
      // The state is read first, since a rank that connects does so before it ends.
      const PeerState state = peers_.state(other);
      const auto connection = peers_.endpoint().find(other);
      if (connection && connection->is_established()) return true;
      if (state == PeerState::alive) return false;
      const Progress::Lock lock(progress_);
      lock->read_notices();
      throw lock->membership.absence({0, {rank()}, 0}, other, "its start-up");
    });
    return missing.empty();
  });
  return {missing.begin(), missing.end()};
}

std::shared_ptr<ShmConnection> Engine::await_local(Caller& caller, int other) {
  const auto connection = peers_.connect(other);
  const auto has_ended = [&] { return !connection || connection->state() != PeerState::alive; };
  progress_.wait(caller, [&] { return has_ended() || connection->is_ready(); });
  return peers_.find_local(other);
}

std::shared_ptr<Communicator> Engine::open(uint64_t context, std::vector<int> ranks,
                                           Duration timeout) {
  messenger_.require_own_process();
  const auto me = std::ranges::find(ranks, rank()) - ranks.begin();
  if (me == std::ssize(ranks))
    fail(Failure::bad_value, "rank ", rank(), " is not a member of this group");
  const std::lock_guard lock(mutex_);
  if (shut_down_) fail(Failure::other, "mesh has been shut down");
  if (communicators_.contains(context)) fail(Failure::bad_value, "this group exists already");
  gpu_.unreported.clear();  // A program that makes a group after a failure is recovering from it.
  return communicators_[context] = std::make_shared<Communicator>(
             shared_from_this(), Group{context, std::move(ranks), static_cast<int>(me)}, timeout);
}

void Engine::close(Communicator& communicator, Caller& caller) {
  if (messenger_.inherited()) return;
  caller.release();
  std::unique_lock lock(mutex_);
  const auto kept = communicators_.extract(communicator.group().context);
  lock.unlock();
  if (!kept) return;
  linger_then(
      [&] {
        communicator.finish_pending(caller);
        messenger_.flush(caller, &communicator.group());
      },
      [&] {
        communicator.calls_->stop("this group has been destroyed");
        communicator.calls_->runner().leave();
        gpu_.free_retired();
      });
}

void Engine::confirm_gpu_results(Caller& caller, GpuStream stream) {
  std::unique_lock lock(mutex_);
  const auto communicators = communicators_;
  lock.unlock();
  GpuEvent reached(gpu_.gpu());
  reached.record(stream);
  caller.polls = true;
  caller.release();
  progress_.wait(caller, [&] { return reached.done(); });
  for (const auto& [context, communicator] : communicators) {
    GpuGroup& group = communicator->calls_->runner().gpu_group();
    progress_.wait(caller, [&] { return group.has_judged_ended_work(); });
    group.require_intact();
  }
}

void Engine::cancel(const ScopePtr& scope, const std::string& reason) {
  if (scope->id == 0 || messenger_.inherited()) return;
  std::vector<int> participants;
  {
    const Progress::Lock lock(progress_);
    for (int other = 0; other < world_size(); ++other) {
      if (scope->includes(world().peers[other].process) &&
          lock->membership.state(other) == PeerState::alive)
        participants.push_back(other);
    }
    if (lock->closed || !lock->cancellation.begin(scope->id, participants)) return;
  }
  messenger_.cancel_all([&](const Request& request) { return request.scope == scope->id; },
                        Failure::cancelled, "the call that started it has failed");
  std::unique_lock groups_lock(mutex_);
  const auto communicators = communicators_;
  groups_lock.unlock();
  for (const auto& [context, communicator] : communicators) communicator->calls_->cancel(scope);

  const Progress::Lock lock(progress_);
  for (const int other : participants) {
    if (Peer* peer = lock->try_connect(other))
      lock->cancellation.announce(scope->id, reason, *peer);
  }
  lock->cancellation.note_left(scope->id, rank());
}

bool Engine::is_cancelled(uint64_t scope) {
  return !messenger_.inherited() && progress_.has_cancellations() &&
         Progress::QuietLock(progress_)->cancellation.is_cancelled(scope);
}

void Engine::note_left(const CancelScope& scope, uint64_t process) {
  const auto found = std::ranges::find(world().peers, process, &PeerInfo::process);
  const auto other = static_cast<int>(found - world().peers.begin());
  if (scope.id != 0 && other != world_size() && other != rank() && !messenger_.inherited())
    Progress::Lock(progress_)->cancellation.note_left(scope.id, other);
}

uint32_t Engine::count_name(Caller& caller, uint64_t name, bool advance) {
  messenger_.require_own_process();
  const auto awaited = [&] {
    const Progress::QuietLock lock(progress_, &caller);
    return lock->closed ? std::set<int>() : lock->cancellation.winding_down(caller.scope_id());
  };
  const auto describe_wait = [&] {
    std::set<int> ranks = awaited();
    ranks.erase(rank());
    return Awaiting{"making a group, after a call that failed", {ranks.begin(), ranks.end()}};
  };
  progress_.wait(caller, [&] { return awaited().empty(); }, [] {}, describe_wait);
  return Progress::QuietLock(progress_, &caller)
      ->cancellation.count_name(name, advance, caller.scope_id());
}

std::vector<std::string> Engine::shutdown(Caller& caller, PeerState own_state) {
  if (messenger_.inherited()) return {};
  caller.release();
  std::unique_lock lock(mutex_);
  shut_down_ = true;
  const auto communicators = std::exchange(communicators_, {});
  lock.unlock();

  std::vector<std::string> warnings;
  size_t dropped = 0;
  linger_then(
      [&] {
        for (const auto& entry : communicators) entry.second->finish_pending(caller);
        messenger_.flush(caller);
      },
      [&] {
        arena().keep_contents();
        monitor_.own().has_left.store(true);
        for (const auto& entry : communicators)
          dropped += entry.second->calls_->stop("mesh has been shut down");
        if (job_monitor_) job_monitor_->stop();
        warnings = messenger_.close(own_state);
        gpu_.close();
      });
  if (dropped != 0)
    warnings.push_back(concat("rank ", rank(), " dropped ", dropped,
                              " collective(s) that the other members never joined"));
  return warnings;
}

}  // namespace mesh
