#include "device/nccl/launch_order.h"

#include <algorithm>
#include <cstdlib>

namespace mesh {

// NCCL has no other switch for this than the environment. The user's own values stay.
void LaunchOrder::enforce_on_device() {
  const std::lock_guard lock(mutex_);
  if (!is_agreed_ || std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT")) return;
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
  // mesh's own launches never overlap, but those of torch's backend may overlap with them.
  setenv("NCCL_LAUNCH_RACE_FATAL", "0", 0);
}

LaunchOrder::Turn::Turn(LaunchOrder& order, bool is_early) : order_(order), is_early_(is_early) {
  const std::lock_guard lock(order.mutex_);
  place_ = order.waiting_.emplace(++order.clock_ << kRankBits | order.rank_, this);
}

LaunchOrder::Turn::~Turn() {
  const std::lock_guard lock(order_.mutex_);
  order_.waiting_.erase(place_);
}

void LaunchOrder::Turn::settle(uint64_t highest) {
  const std::lock_guard lock(order_.mutex_);
  auto node = order_.waiting_.extract(place_);
  node.key() = std::max(node.key(), highest);
  order_.clock_ = std::max(order_.clock_, node.key() >> kRankBits);
  place_ = order_.waiting_.insert(std::move(node));
  is_settled_ = true;
}

bool LaunchOrder::Turn::has_come() {
  constexpr Duration kLongestGap = 100ms;
  const std::lock_guard lock(order_.mutex_);
  if (!is_settled_) return false;
  for (auto ahead = order_.waiting_.begin(); ahead != place_; ++ahead) {
    Turn& other = *ahead->second;
    if (other.is_settled_ || !other.is_early_) return false;
    if (other.has_lapsed_) continue;
    // Time in which this process was stopped does not count, since the other could not settle.
    const Instant now = Clock::now();
    other.in_the_way_for_ += std::min<Duration>(now - other.noticed_at_.value_or(now), kLongestGap);
    other.noticed_at_ = now;
    if (!(other.has_lapsed_ = other.in_the_way_for_ >= kLapse)) return false;
  }
  return true;
}

bool LaunchOrder::Turn::has_lapsed() const {
  const std::lock_guard lock(order_.mutex_);
  return has_lapsed_;
}

bool LaunchOrder::Turn::was_in_the_way() const {
  const std::lock_guard lock(order_.mutex_);
  return in_the_way_for_ > 5ms;
}

}  // namespace mesh
