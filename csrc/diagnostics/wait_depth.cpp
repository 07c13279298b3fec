#include "diagnostics/wait_depth.h"

#include <algorithm>
#include <utility>

namespace mesh {
namespace {

// Rounds slow down while the depth stays the same, as it does behind a straggler.
constexpr Duration kShortestRound = 100ms, kLongestRound = 500ms;
constexpr size_t kMostAskedPerRound = 8;
// An answer that is older no longer says what the rank is doing.
constexpr Duration kAnswerLasts = 2s;

// A stopped rank, or one that has gone on, leaves its last depth behind.
uint32_t current_depth(const RankStatus& status, const Sample& sample) {
  const bool is_held_up = sample.is_idle && std::ranges::all_of(sample.waits, [](const auto& wait) {
                            return wait.looks != 0 && !wait.ends_soon;
                          });
  return is_held_up ? status.depth.load() : 0;
}

}  // namespace

WaitDepth::WaitDepth(PeerTable& peers, RankStatus& own, Monitor::Lookup lookup,
                     std::function<void(int)> ask)
    : peers_(peers), own_(own), lookup_(std::move(lookup)), ask_(std::move(ask)) {}

std::optional<uint32_t> WaitDepth::update(Instant now) {
  const uint64_t activity = own_.activity.load();
  const bool has_moved = activity != activity_;
  const Duration round = has_moved ? kShortestRound : (now - changed_at_) / 8;
  if (now - updated_at_ < std::clamp(round, kShortestRound, kLongestRound)) return std::nullopt;
  updated_at_ = now;
  activity_ = activity;
  ++rounds_;
  if (has_moved) {
    const std::lock_guard lock(mutex_);
    for (auto& [rank, asked] : asked_) asked.report.depth = 0;
  }
  // Any one of its waits that ends lets the rank go on.
  std::optional<uint32_t> least;
  for (const Sample::Wait& wait : take_sample(own_).waits) {
    if (wait.needs == Awaiting::own_thread) continue;
    least = std::min(least.value_or(UINT32_MAX - 1), depth_of(wait, now));
  }
  const uint32_t depth = has_moved || !least ? 0 : *least + 1;
  if (own_.depth.exchange(depth) != depth || has_moved) changed_at_ = now;
  return depth;
}

// A depth that overlooks ranks may be too high, which only costs a survey. To be sure that it is
// not too low, a wait for all ranks goes through them in turn, and keeps to the deepest.
std::vector<int> WaitDepth::choose_ranks(const Sample::Wait& wait) {
  std::vector<int> ranks = wait.ranks;
  std::erase_if(ranks, [&](int rank) {
    return !peers_.world().is_local(rank) && !peers_.endpoint().find(rank);
  });
  if (ranks.size() <= kMostAskedPerRound) return ranks;
  if (wait.needs == Awaiting::all) {
    std::ranges::rotate(ranks, ranks.begin() + rounds_ * (kMostAskedPerRound - 1) % ranks.size());
    if (const auto deepest = std::ranges::find(ranks, deepest_rank_); deepest != ranks.end())
      std::rotate(ranks.begin(), deepest, deepest + 1);
  }
  ranks.resize(kMostAskedPerRound);
  return ranks;
}

uint32_t WaitDepth::depth_of(const Sample::Wait& wait, Instant now) {
  // No deadlock can be proved through these, such as a wait for NCCL.
  if (wait.needs == Awaiting::any ? !wait.lists_all_ranks : wait.ranks.empty()) return 0;
  std::vector<std::pair<uint32_t, int>> depths;
  for (const int rank : choose_ranks(wait)) depths.emplace_back(depth_of(rank, now), rank);
  // With nobody to ask, only a survey can tell, so the depth has to rise.
  if (depths.empty()) return own_.depth.load();
  if (wait.needs == Awaiting::any) return std::ranges::min(depths).first;
  const auto [depth, rank] = std::ranges::max(depths);
  deepest_rank_ = rank;
  return depth;
}

uint32_t WaitDepth::depth_of(int rank, Instant now) {
  if (peers_.world().is_local(rank)) {
    const RankStatus* status = rank == peers_.world().rank ? &own_ : lookup_(rank, true);
    return status ? current_depth(*status, take_sample(*status)) : 0;
  }
  std::unique_lock lock(mutex_);
  Asked& asked = asked_[rank];
  const uint32_t depth = asked.report.depth;
  // Questions must not pile up before a rank that is stopped.
  if (asked.unanswered_since != kNever) return depth;
  asked.unanswered_since = now;
  lock.unlock();
  ask_(rank);
  return depth;
}

WaitDepth::Report WaitDepth::own_report() const {
  const Sample sample = take_sample(own_);
  return {current_depth(own_, sample), sample.describe()};
}

void WaitDepth::on_report(int rank, Report report) {
  const std::lock_guard lock(mutex_);
  asked_[rank] = {std::move(report), Clock::now(), kNever};
}

std::string WaitDepth::describe(int rank) const {
  const std::lock_guard lock(mutex_);
  const auto found = asked_.find(rank);
  if (found == asked_.end()) return {};
  const Asked& asked = found->second;
  const Instant now = Clock::now();
  if (asked.unanswered_since <= now - kLongestRound)
    return "does not answer: it may be stopped, or the link to its host is busy";
  return now - asked.answered_at < kAnswerLasts ? asked.report.doing : "";
}

}  // namespace mesh
