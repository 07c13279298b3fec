#include "diagnostics/monitor.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/threads.h"

namespace mesh {
namespace {

constexpr Duration kShowAfter = 200ms;
constexpr Duration kPeriod = 1500ms;
// Each search connects one more link of a chain of waits.
constexpr Duration kSearchEvery = 100ms;
// The last look may have begun before the period did.
constexpr uint64_t kLooksPerPeriod = 3;
// A wait with a shorter timeout is left to it, since the program may be counting on that.
constexpr Duration kShortTimeout = 60s;

template <size_t kSize>
void copy_text(char (&to)[kSize], std::string_view text) {
  to[text.copy(to, kSize - 1)] = 0;
}

bool is_blocked(const ShownWait& wait, size_t waits_of_its_rank, const std::set<int>& stuck) {
  const std::vector<int> ranks = wait.awaited();
  const auto is_stuck = [&](int rank) { return stuck.contains(rank); };
  switch (wait.needs) {
    case Awaiting::all: return std::ranges::any_of(ranks, is_stuck);
    case Awaiting::any:
      return wait.rank_count == ranks.size() && std::ranges::all_of(ranks, is_stuck);
    default: return waits_of_its_rank > 1;
  }
}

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
    if (!status) continue;
    if (++listed > kMostListed) return text + "\n  ... `mesh status` shows the others";
    text += concat("\n  rank ", rank, " ", status->describe());
  }
  return text;
}

void Monitor::Watch::throw_if_deadlocked() const {
  if (!slot_ || slot_->deadlocked.load() != serial_) return;
  const auto& deadlock_report = monitor_.own_.deadlock_report;
  throw Error(Failure::deadlock,
              std::string(deadlock_report, strnlen(deadlock_report, sizeof deadlock_report)));
}

void Monitor::Watch::look(Instant now) {
  if (since_ == Instant{}) since_ = now;
  if (now - since_ < kShowAfter) return;
  const Awaiting awaiting = describe_();
  if (awaiting.call.empty()) return;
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
  const std::string warning = monitor_.examine(now);
  if (!warning.empty() && !std::exchange(warned_of_deadlock_, true)) caller_.warn(warning);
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
  wait.ends_soon = caller_.timeout() < kShortTimeout;
  wait.rank_count = static_cast<uint32_t>(awaiting.ranks.size());
  std::copy_n(awaiting.ranks.begin(), std::min(awaiting.ranks.size(), ShownWait::kMostRanks),
              wait.ranks);
  copy_text(wait.call, awaiting.call);
  copy_text(wait.place, caller_.place());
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
  for (size_t before = 0; before != ranks.size();) {
    before = ranks.size();
    std::erase_if(ranks, [&, others = ranks](int rank) {
      const std::vector<ShownWait> waits = status_of(rank)->waits();
      return !std::ranges::any_of(waits, [&](const ShownWait& wait) {
        return wait.needs != Awaiting::own_thread && is_blocked(wait, waits.size(), others);
      });
    });
  }
  return ranks.contains(rank_);
}

std::string Monitor::examine(Instant now) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || now - searched_at_ < kSearchEvery) return {};
  searched_at_ = now;
  const std::set<int> awaited = find_awaited_ranks();
  // A first sample that lacks a rank is taken again, and so costs no whole period.
  const auto is_new = [&](int rank) { return !sampled_ranks_.contains(rank); };
  if (std::ranges::any_of(awaited, is_new)) earlier_.clear(), sampled_at_ = {};
  if (now - sampled_at_ < kPeriod) return {};
  sampled_ranks_ = awaited;
  Samples latest;
  for (const int rank : awaited) {
    const RankStatus* status = status_of(rank);
    Sample sample{status->activity.load(), {}, {}, false};
    int of_users = 0, in_background = 0;
    for (const WaitSlot& slot : status->slots) {
      const auto wait = slot.read();
      if (!wait) continue;
      const bool is_stopped = now - slot.looked_at.load() > kPeriod / 3;
      sample.looks[wait->serial] = is_stopped ? 0 : slot.looks.load();
      sample.waits.push_back(*wait);
      ++(wait->in_background ? in_background : of_users);
    }
    sample.is_sure = of_users >= status->user_threads.load() && !status->has_callbacks.load();
    if (of_users != 0 && in_background >= status->background_jobs.load())
      latest[rank] = std::move(sample);
  }
  sampled_at_ = Clock::now();
  const Samples earlier = std::exchange(earlier_, latest);

  if (const auto sure = find_deadlock(earlier, latest, true); sure.contains(rank_)) {
    report_deadlock(sure, latest);
    return {};
  }
  const auto possible = find_deadlock(earlier, latest, false);
  if (!possible.contains(rank_)) return {};
  std::string text =
      "these ranks wait for each other, and only another thread or a callback could free them:";
  for (const int rank : possible)
    text += concat("\n  rank ", rank, " ", status_of(rank)->describe());
  return text;
}

std::set<int> Monitor::find_deadlock(const Samples& earlier, const Samples& latest,
                                     bool only_sure) const {
  std::set<int> stuck;
  for (const auto& [rank, now] : latest) {
    const auto found = earlier.find(rank);
    if (found == earlier.end()) continue;
    const Sample& then = found->second;
    const auto kept_looking = [&](const ShownWait& wait) {
      const auto before = then.looks.find(wait.serial);
      return !wait.ends_soon && before != then.looks.end() &&
             now.looks.at(wait.serial) >= before->second + kLooksPerPeriod;
    };
    if (now.activity == then.activity && now.waits.size() == then.waits.size() &&
        std::ranges::all_of(now.waits, kept_looking) &&
        (!only_sure || (now.is_sure && then.is_sure))) {
      stuck.insert(rank);
    }
  }
  for (size_t before = 0; before != stuck.size();) {
    before = stuck.size();
    std::erase_if(stuck, [&, others = stuck](int rank) {
      const auto& waits = latest.at(rank).waits;
      return !std::ranges::all_of(
          waits, [&](const ShownWait& wait) { return is_blocked(wait, waits.size(), others); });
    });
  }
  return stuck;
}

void Monitor::report_deadlock(const std::set<int>& ranks, const Samples& samples) {
  std::string text =
      "deadlock: each of these calls waits for a rank that is in one of them. Make the ranks' "
      "calls match, in the same order:";
  for (const int rank : ranks) text += concat("\n  rank ", rank, " ", status_of(rank)->describe());
  for (const int rank : ranks) {
    RankStatus& status = *status_of(rank);
    // Several ranks may find the deadlock. The first one's text must stay as it is read.
    if (status.is_being_reported.exchange(true)) continue;
    bool is_written = false;
    for (WaitSlot& slot : status.slots) {
      const auto wait = slot.read();
      if (!wait || !samples.at(rank).looks.contains(wait->serial)) continue;
      if (slot.deadlocked.load() == wait->serial) break;
      if (!std::exchange(is_written, true)) copy_text(status.deadlock_report, text);
      slot.deadlocked.store(wait->serial);
    }
    status.is_being_reported.store(false);
  }
}

}  // namespace mesh
