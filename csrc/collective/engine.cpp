#include "collective/engine.h"

#include <algorithm>
#include <utility>

#include "collective/communicator.h"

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

std::map<int, Descriptor> take_local_sockets(int rank, const std::vector<int>& hosts,
                                             std::map<int, Descriptor>& sockets) {
  std::map<int, Descriptor> local;
  if (const size_t count = std::ranges::count(hosts, hosts[rank]); count > kMostLocalRanks)
    fail(Failure::other, "this host has ", count, " ranks, but mesh's limit is ", kMostLocalRanks);
  for (int peer = 0; peer < std::ssize(hosts); ++peer) {
    if (peer != rank && hosts[peer] == hosts[rank]) local.insert(sockets.extract(peer));
  }
  return local;
}

}  // namespace

Engine::Engine(int rank, Wiring wiring, const Settings& settings, Caller& caller)
    : make_bridge(std::move(wiring.make_bridge)),
      rank_(rank),
      hosts_(std::move(wiring.hosts)),
      host_(shared_heap(), take_local_sockets(rank, hosts_, wiring.sockets), settings, caller),
      doorbell_(host_.doorbell()),
      gpu_(std::make_shared<GpuTransport>(rank, host_, settings, std::move(wiring.gpu_kernel),
                                          std::move(wiring.reduce_in_torch))) {
  Peers peers(hosts_.size());
  RankStatus& status = host_.status();
  status.job = wiring.job;
  status.rank = rank;
  status.world_size = world_size();
  status.layout = sizeof status;
  std::map<int, RankStatus*> statuses{{rank, &status}};
  for (const auto& [peer, local] : host_.peers())
    peers.at(peer) = local, statuses[peer] = &local->status();
  std::vector<std::shared_ptr<TcpConnection>> links;
  for (auto& [peer, socket] : wiring.sockets) {
    links.push_back(std::make_shared<TcpConnection>(std::move(socket),
                                                    ring_capacity(settings.tuning, 1), doorbell_));
    peers.at(peer) = links.back();
  }
  if (!links.empty()) pump_ = std::make_unique<TcpPump>(std::move(links));
  messenger_ = std::make_shared<Messenger>(rank, std::move(peers), doorbell_, std::move(statuses),
                                           settings, gpu_);
}

std::shared_ptr<Communicator> Engine::open(uint64_t context, std::vector<int> ranks,
                                           Duration timeout) {
  messenger_->require_own_process();
  const auto me = std::ranges::find(ranks, rank_) - ranks.begin();
  if (me == std::ssize(ranks))
    fail(Failure::bad_value, "rank ", rank_, " is not a member of this group");
  const std::lock_guard lock(mutex_);
  if (shut_down_) fail(Failure::other, "mesh has been shut down");
  if (communicators_.contains(context)) fail(Failure::bad_value, "this group exists already");
  return communicators_[context] = std::make_shared<Communicator>(
             shared_from_this(), Group{context, std::move(ranks), static_cast<int>(me)}, timeout);
}

void Engine::close(Communicator& communicator, Caller& caller) {
  if (messenger_->inherited()) return;
  caller.release();
  std::unique_lock lock(mutex_);
  const auto kept = communicators_.extract(communicator.group().context);
  lock.unlock();
  if (!kept) return;
  linger_then(
      [&] {
        communicator.finish_pending(caller);
        messenger_->flush(caller, &communicator.group());
      },
      [&] {
        communicator.stop("this group has been destroyed");
        messenger_->leave(communicator.group(), communicator.shared_memory());
        gpu_->free_retired();
      });
}

void Engine::hold(bool held) {
  held_.store(held, std::memory_order_release);
  doorbell_->ring();
}

void Engine::wait_while_held(Caller& caller) {
  const auto released = [&] { return !held_.load(std::memory_order_acquire); };
  if (messenger_->wait(caller, released, [] {}, [] { return Awaiting{}; })) return;
  fail(Failure::timeout, "rank ", rank_, " timed out after ", to_seconds(caller.timeout()),
       " s, waiting for the other ranks to leave an earlier actor call, which failed here");
}

std::map<uint64_t, std::shared_ptr<Communicator>> Engine::open_groups() {
  const std::lock_guard lock(mutex_);
  return communicators_;
}

bool Engine::has_jobs_of(uint16_t call) {
  return std::ranges::any_of(open_groups(),
                             [&](const auto& entry) { return entry.second->has_jobs_of(call); });
}

std::vector<Group> Engine::wind_down(uint16_t call, const std::set<int>& participants,
                                     Caller& caller) {
  caller.release();
  messenger_->cancel_call(call);
  std::vector<Group> out_of_step;
  for (const auto& [context, communicator] : open_groups()) {
    const Group& group = communicator->group();
    const auto takes_part = [&](int rank) { return participants.contains(rank); };
    if (std::ranges::all_of(group.ranks, takes_part) && communicator->wind_down(call, caller))
      out_of_step.push_back({context, group.ranks, group.me});
  }
  return out_of_step;
}

void Engine::recover(uint16_t call, const std::vector<uint64_t>& contexts) {
  const auto groups = open_groups();
  std::vector<const Group*> renewed;
  for (const auto& [context, communicator] : groups) {
    if (std::ranges::count(contexts, context) == 0) continue;
    communicator->renew();
    renewed.push_back(&communicator->group());
  }
  messenger_->forget_call(call, renewed);
}

std::vector<std::string> Engine::shutdown(Caller& caller, PeerState fate) {
  if (messenger_->inherited()) return {};
  caller.release();
  std::unique_lock lock(mutex_);
  shut_down_ = true;
  hold(false);
  const auto communicators = std::exchange(communicators_, {});
  lock.unlock();

  std::vector<std::string> warnings;
  size_t dropped = 0;
  linger_then(
      [&] {
        for (const auto& entry : communicators) entry.second->finish_pending(caller);
        messenger_->flush(caller);
      },
      [&] {
        host_.arena().keep_contents();
        for (const auto& entry : communicators)
          dropped += entry.second->stop("mesh has been shut down");
        warnings = messenger_->close(fate);
        pump_.reset();
        gpu_->close();
      });
  if (dropped != 0)
    warnings.push_back(concat("rank ", rank_, " dropped ", dropped,
                              " collective(s) that the other members never joined"));
  return warnings;
}

}  // namespace mesh
