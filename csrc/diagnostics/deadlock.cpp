#include "diagnostics/deadlock.h"

#include <algorithm>
#include <utility>

namespace mesh {
namespace {

// The last look may have begun before the period did.
constexpr uint64_t kLooksPerPeriod = 3;

bool has_stood_still(const Sample& then, const Sample& now) {
  const auto kept_looking = [](const Sample::Wait& before, const Sample::Wait& wait) {
    return wait.serial == before.serial && !wait.ends_soon &&
           wait.looks >= before.looks + kLooksPerPeriod;
  };
  return then.is_idle && now.is_idle && now.activity == then.activity &&
         now.frames == then.frames && std::ranges::equal(then.waits, now.waits, kept_looking);
}

std::set<int> find_stuck(const Samples& earlier, const Samples& latest) {
  std::set<int> still;
  for (const auto& [rank, now] : latest) {
    if (earlier.contains(rank) && has_stood_still(earlier.at(rank), now)) still.insert(rank);
  }
  std::set<int> stuck = still;
  for (const int sender : still) {
    for (const auto& [receiver, count] : latest.at(sender).frames) {
      if (!still.contains(receiver)) continue;
      const FrameCounts& theirs = latest.at(receiver).frames;
      if (count.sent != (theirs.contains(sender) ? theirs.at(sender).read : 0))
        stuck.erase(receiver);
    }
  }
  return stuck;
}

// Takes out the ranks that one outside the set could free, and then those that waited for them.
std::set<int> keep_blocked(std::set<int> stuck, const Samples& samples) {
  std::map<int, std::vector<int>> waiters;
  for (const int rank : stuck) {
    for (const Sample::Wait& wait : samples.at(rank).waits) {
      for (const int awaited : wait.ranks) waiters[awaited].push_back(rank);
    }
  }
  for (std::vector<int> doubtful(stuck.begin(), stuck.end()); !doubtful.empty();) {
    const int rank = doubtful.back();
    doubtful.pop_back();
    const std::vector<Sample::Wait>& waits = samples.at(rank).waits;
    const auto is_blocked = [&](const Sample::Wait& wait) {
      return wait.needs == Awaiting::own_thread ? waits.size() > 1 : wait.needs_one_of(stuck);
    };
    if (!stuck.contains(rank) || std::ranges::all_of(waits, is_blocked)) continue;
    stuck.erase(rank);
    doubtful.insert(doubtful.end(), waiters[rank].begin(), waiters[rank].end());
  }
  return stuck;
}

// A report has room for only some ranks, and those of a cycle are the ones that explain it.
std::vector<int> with_a_cycle_first(const std::set<int>& ranks, const Samples& samples) {
  const auto awaited_by = [&](int rank) {
    for (const Sample::Wait& wait : samples.at(rank).waits) {
      for (const int awaited : wait.ranks) {
        if (ranks.contains(awaited)) return awaited;
      }
    }
    return rank;
  };
  std::vector<int> order;
  std::set<int> unvisited = ranks;
  int next = *ranks.begin();
  for (; unvisited.erase(next); next = awaited_by(next)) order.push_back(next);
  std::ranges::rotate(order, std::ranges::find(order, next));
  order.insert(order.end(), unvisited.begin(), unvisited.end());
  return order;
}

Deadlock make_deadlock(bool is_sure, const std::set<int>& ranks, const Samples& samples) {
  constexpr size_t kRoomForLines = sizeof RankStatus::deadlock_report - 256;
  Deadlock deadlock{is_sure, {}, {}};
  deadlock.text =
      is_sure ? "deadlock: each of these calls waits for a rank that is in one of them. Make the "
                "ranks' calls match, in the same order:"
              : "these ranks wait for each other, and only another thread or a callback could "
                "free them:";
  std::map<int, std::string> lines;
  size_t bytes = 0;
  for (const int rank : with_a_cycle_first(ranks, samples)) {
    const Sample& sample = samples.at(rank);
    uint64_t& serial = deadlock.latest_serials[rank];
    for (const Sample::Wait& wait : sample.waits) serial = std::max(serial, wait.serial);
    if (bytes > kRoomForLines) continue;
    std::string line = concat("\n  rank ", rank, " ", sample.describe());
    if ((bytes += line.size()) <= kRoomForLines || lines.empty()) lines[rank] = std::move(line);
  }
  for (const auto& [rank, line] : lines) deadlock.text += line;
  if (lines.size() < ranks.size())
    deadlock.text += concat("\n  ... and ", ranks.size() - lines.size(), " more");
  return deadlock;
}

}  // namespace

std::vector<Deadlock> find_deadlocks(const Samples& earlier, const Samples& latest) {
  const std::set<int> possible = keep_blocked(find_stuck(earlier, latest), latest);
  std::set<int> sure = possible;
  std::erase_if(sure,
                [&](int rank) { return !earlier.at(rank).is_sure || !latest.at(rank).is_sure; });
  sure = keep_blocked(std::move(sure), latest);

  std::vector<Deadlock> deadlocks;
  if (!sure.empty()) deadlocks.push_back(make_deadlock(true, sure, latest));
  if (sure == possible) return deadlocks;
  deadlocks.push_back(make_deadlock(false, possible, latest));
  for (const int rank : sure) deadlocks.back().latest_serials.erase(rank);
  return deadlocks;
}

void Deadlock::report_to(RankStatus& status, uint64_t latest_serial, Instant raises_at) const {
  // Several ranks may find the deadlock. The first one's text must stay as it is read.
  if (status.is_being_reported.exchange(true)) return;
  bool is_written = false;
  for (WaitSlot& slot : status.slots) {
    const auto wait = slot.read();
    if (!wait || wait->serial > latest_serial) continue;
    std::atomic<uint64_t>& mark = is_sure ? slot.deadlocked : slot.suspected;
    if (mark.load() == wait->serial) break;
    if (!std::exchange(is_written, true)) {
      write_text(is_sure ? status.deadlock_report : status.deadlock_warning, text);
      if (is_sure) status.raises_at.store(raises_at);
    }
    mark.store(wait->serial);
  }
  status.is_being_reported.store(false);
}

}  // namespace mesh
