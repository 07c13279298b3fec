#include "device/cuda/staging_pool.h"

#include <algorithm>
#include <utility>

namespace mesh {
namespace {

// Copying a piece takes well under a millisecond, so after this long the others are stalled.
constexpr Duration kGrowAfter = 20ms;
// A pipe that has not asked for this long has lost its message, as by a timeout.
constexpr Duration kForgetAfter = 1s;

}  // namespace

void StagingPool::Region::reclaim() {
  std::erase_if(loans, [](const auto& loan) { return loan.second.is_free(); });
}

std::optional<size_t> StagingPool::Region::find_room(size_t bytes) const {
  size_t start = 0;
  for (const auto& [offset, loan] : loans) {
    if (offset - start >= bytes) return start;
    start = offset + round_up(loan.bytes, kAlignment);
  }
  return start + bytes <= staging.block().size() ? std::optional(start) : std::nullopt;
}

OwnStaging& StagingPool::first_segment() {
  if (regions_.empty())
    regions_.push_back(std::make_shared<Region>(gpu_, arena_, kPiecesInFlight * piece_bytes_));
  return regions_.front()->staging;
}

size_t StagingPool::add_reader(std::shared_ptr<ShmConnection> reader) {
  readers_.push_back(std::move(reader));
  return readers_.size() - 1;
}

std::optional<StagingPool::Slot> StagingPool::try_take(const void* user, size_t bytes,
                                                       std::function<bool()> is_free) {
  first_segment();
  const Instant now = Clock::now();
  std::erase_if(without_room_,
                [&](const auto& entry) { return now - entry.second.last_asked > kForgetAfter; });
  bool has_room = false;
  for (const auto& region : regions_) {
    region->reclaim();
    for (const auto& [offset, loan] : region->loans) has_room |= loan.user == user;
  }
  if (has_room && !without_room_.empty()) return std::nullopt;

  const auto lend = [&](Region& region, size_t offset) {
    without_room_.erase(user);
    region.loans.emplace(offset, Loan{bytes, user, std::move(is_free)});
    return Slot{&region.staging, offset, region.staging.block().subspan(offset, bytes)};
  };
  for (const auto& region : regions_) {
    if (const auto offset = region->find_room(bytes)) return lend(*region, *offset);
  }
  if (has_room) return std::nullopt;
  Waiting& waiting = without_room_.try_emplace(user, Waiting{now, now}).first->second;
  waiting.last_asked = now;
  if (now - waiting.since < kGrowAfter) return std::nullopt;
  return lend(*regions_.emplace_back(std::make_shared<Region>(gpu_, arena_, piece_bytes_)), 0);
}

void StagingPool::retire() {
  for (const auto& region : std::exchange(regions_, {})) {
    gpu_.retire(region, [kept = region.get(), readers = readers_] {
      kept->reclaim();
      return kept->staging.close(readers) && kept->loans.empty();
    });
  }
}

}  // namespace mesh
