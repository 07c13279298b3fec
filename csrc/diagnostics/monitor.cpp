#include "diagnostics/monitor.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/threads.h"
#include "diagnostics/deadlock.h"
#include "diagnostics/job_monitor.h"

namespace mesh {
namespace {

constexpr Duration kShowAfter = 200ms;
// Each search connects one more link of a chain of waits.
constexpr Duration kSearchEvery = 100ms;
// A wait with a shorter timeout is left to it, since the program may be counting on that.
constexpr Duration kShortTimeout = 60s;

}  // namespace

Monitor::Monitor(int rank, RankStatus& own, Duration warn_after, Lookup lookup)
    : rank_(rank), own_(own), warn_after_(warn_after), lookup_(std::move(lookup)) {
  UserThreads::note_this_thread();
}

std::string Monitor::describe(std::span<const int> ranks) const {
  constexpr int kMostListed = 8;
  std::string text;
  int listed = 0;
  for (const int rank : ranks) {
    const RankStatus* status = rank == rank_ ? nullptr : status_of(rank);
    const std::string doing = status ? take_sample(*status).describe()
                              : job_ ? job_->describe(rank)
                                     : "";
    if (doing.empty()) continue;
    if (++listed > kMostListed) return text + "\n  ... `mesh status` shows the others";
    text += concat("\n  rank ", rank, " ", doing);
  }
  return text;
}

void Monitor::Watch::throw_if_deadlocked() const {
  if (!slot_ || slot_->deadlocked.load() != serial_) return;
  const Error error(Failure::deadlock, read_text(monitor_.own_.deadlock_report));
  while (Clock::now() < monitor_.own_.raises_at.load() && !caller_.expired(Clock::now()))
    std::this_thread::sleep_for(kTick);
  throw error;
}

void Monitor::Watch::look(Instant now) {
  if (since_ == Instant{}) since_ = now;
  // A short timeout leaves other hosts the second half of its time to say what they are doing.
  const Duration show_after =
      monitor_.job_ ? std::min(kShowAfter, std::max(kTick, caller_.timeout() / 2)) : kShowAfter;
  if (now - since_ < show_after) return;
  Awaiting awaiting = describe_();
  if (awaiting.call.empty()) return;
  if (awaiting.next_needed) awaiting.ranks.assign(1, *awaiting.next_needed);
  if (!slot_ || awaiting.ranks != shown_ranks_) show(awaiting);
  monitor_.own_.user_threads.store(UserThreads::count());
  monitor_.own_.has_callbacks.store(pending_callbacks.load() != 0);
  if (slot_) slot_->looks.fetch_add(1), slot_->looked_at.store(now);
  if (awaiting.needs == Awaiting::own_thread) return;

  if (now - since_ >= monitor_.warn_after_ && !std::exchange(warned_of_straggler_, true)) {
    caller_.warn(concat("rank ", monitor_.rank_, " has waited for ",
                        to_seconds(monitor_.warn_after_), " s in ", awaiting.call, ", for ",
                        awaiting.needs == Awaiting::any ? "any rank" : name_ranks(awaiting.ranks),
                        ", and goes on waiting", monitor_.describe(awaiting.ranks)));
  }
  monitor_.job_ ? monitor_.job_->follow_waits(now) : monitor_.examine(now);
  if (slot_ && slot_->suspected.load() == serial_ && !std::exchange(warned_of_deadlock_, true))
    caller_.warn(read_text(monitor_.own_.deadlock_warning));
}

void Monitor::Watch::show(const Awaiting& awaiting) {
  for (WaitSlot& slot : monitor_.own_.slots) {
    if (!slot_ && !slot.taken.exchange(true)) slot_ = &slot;
  }
  if (!slot_) return;  // Unseen, this thread counts as one that might still act.
  ShownWait wait{};
  wait.serial = serial_ = monitor_.next_serial_.fetch_add(1);
  wait.since = since_;
  wait.needs = awaiting.needs;
  wait.in_background = caller_.in_background();
  wait.ends_soon = std::min(caller_.timeout(), awaiting.timeout) < kShortTimeout;
  wait.rank_count = static_cast<uint32_t>(awaiting.ranks.size());
  std::copy_n(awaiting.ranks.begin(), std::min(awaiting.ranks.size(), ShownWait::kMostRanks),
              wait.ranks);
  write_text(wait.call, awaiting.call);
  write_text(wait.place, caller_.place());
  slot_->write(wait);
  shown_ranks_ = awaiting.ranks;
}

void Monitor::Watch::hide() {
  slot_->write({});
  slot_->taken.store(false);
}

std::set<int> Monitor::find_awaited_ranks() const {
  std::set<int> found{rank_};
  for (std::vector<const RankStatus*> unvisited{&own_}; !unvisited.empty();) {
    const std::vector<ShownWait> waits = unvisited.back()->waits();
    unvisited.pop_back();
    for (const ShownWait& wait : waits) {
      for (const int rank : wait.awaited()) {
        if (found.contains(rank)) continue;
        const RankStatus* status = lookup_(rank, true);
        if (status && !status->waits().empty()) {
          found.insert(rank);
          unvisited.push_back(status);
        } else if (status && wait.needs == Awaiting::any) {
          break;  // This rank might still send, so the others need not be connected.
        }
      }
    }
  }
  if (!waits_in_a_cycle(found)) return found;
  // Ranks that wait for the cycle from outside are stuck too, and the report is for all of them.
  for (int rank = 0; rank < own_.world_size; ++rank) {
    const RankStatus* status = found.contains(rank) ? nullptr : lookup_(rank, true);
    if (status && !status->waits().empty()) found.insert(rank);
  }
  return found;
}

bool Monitor::waits_in_a_cycle(std::set<int> ranks) const {
  const Samples samples = sample(ranks);
  for (size_t before = 0; before != ranks.size();) {
    before = ranks.size();
    std::erase_if(ranks, [&, others = ranks](int rank) {
      return !std::ranges::any_of(samples.at(rank).waits, [&](const Sample::Wait& wait) {
        return wait.needs_one_of(others);
      });
    });
  }
  return ranks.contains(rank_);
}

Samples Monitor::sample(const std::set<int>& ranks) const {
  Samples samples;
  for (const int rank : ranks) samples[rank] = take_sample(*status_of(rank));
  return samples;
}

void Monitor::examine(Instant now) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || now - searched_at_ < kSearchEvery) return;
  searched_at_ = now;
  const std::set<int> awaited = find_awaited_ranks();
  // A first sample that lacks a rank is taken again, and so costs no whole period.
  const auto is_new = [&](int rank) { return !earlier_.contains(rank); };
  if (std::ranges::any_of(awaited, is_new)) earlier_.clear(), sampled_at_ = {};
  if (now - sampled_at_ < kSamplingPeriod) return;
  const Samples earlier = std::exchange(earlier_, sample(awaited));
  sampled_at_ = Clock::now();
  for (const Deadlock& deadlock : find_deadlocks(earlier, earlier_)) {
    if (!deadlock.latest_serials.contains(rank_)) continue;
    for (const auto& [rank, serial] : deadlock.latest_serials)
      deadlock.report_to(*status_of(rank), serial, {});
  }
}

}  // namespace mesh
