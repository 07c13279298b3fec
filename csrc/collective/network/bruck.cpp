#include "collective/network/bruck.h"

#include <bit>

namespace mesh {

void BruckAllGather::begin(const Segments& segments) {
  segments_ = &segments;
  steps_left_ = static_cast<int>(std::bit_width<unsigned>(hosts_.count() - 1));
  start_step();
}

void BruckAllGather::start_step() {
  // A host has the blocks of the next hosts, starting with itself. These say how many.
  const auto before = static_cast<int>(divide_up(hosts_.count(), 1 << steps_left_));
  const auto after = static_cast<int>(divide_up(hosts_.count(), 1 << --steps_left_));
  segments_->for_each_message(hosts_, before, after, [&](int, Block block) {
    transfers_.receive(hosts_.leader_rank(hosts_.at(before)), block);
  });
  segments_->for_each_message(hosts_, 0, after - before, [&](int, Block block) {
    transfers_.send(hosts_.leader_rank(hosts_.at(-before)), block);
  });
  transfers_.start();
}

bool BruckAllGather::advance() {
  transfers_.finish();
  if (steps_left_ == 0) return false;
  start_step();
  return true;
}

}  // namespace mesh
