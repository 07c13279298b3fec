#include "collective/network/selector.h"

#include <algorithm>
#include <bit>

#include "collective/network/piggyback.h"

namespace mesh {

Selector::Selector(const HostMap& hosts, const Tuning& tuning)
    : hosts_(hosts), tuning_(tuning), capacity_(tuning.piggyback_bytes) {
  // Between a leader and its members, the same messages pass through a stage buffer.
  if (hosts.most_members > 1) capacity_ = std::min(capacity_, tuning.stage_bytes - sizeof(Summary));
  gather_limit_ = RoutedBlocks::largest_block(capacity_, hosts.group.size());

  // A corner of the hypercube stands for one or two hosts. In any step it holds the blocks from the
  // members of some corners to those of some others, and the two numbers multiply to all corners.
  const size_t corners = std::bit_floor<size_t>(hosts.count());
  const size_t per_corner =
      hosts.most_members * (std::has_single_bit<size_t>(hosts.count()) ? 1 : 2);
  all_to_all_limit_ = RoutedBlocks::largest_block(capacity_, per_corner * per_corner * corners);
  // A block is forwarded in half of the steps, which soon costs more than a message of its own.
  if (hosts.count() > 2) all_to_all_limit_ = std::min(all_to_all_limit_, capacity_ / 32);
}

size_t Selector::piggyback_limit(Kind kind) const {
  switch (kind) {
    // Recursive doubling sends everything in each step, and halving sends it twice in all.
    case Kind::all_reduce: return hosts_.count() <= 4 ? capacity_ : capacity_ / 4;
    case Kind::reduce: return capacity_;
    case Kind::broadcast: return RoutedBlocks::largest_block(capacity_, 1);
    case Kind::reduce_scatter:
    case Kind::all_to_all: return all_to_all_limit_;
    default: return gather_limit_;
  }
}

// The messages halve in each step, so with more hosts the first must be larger.
size_t Selector::all_reduce_chunk_bytes() const {
  return piece_bytes() * std::min(hosts_.count(), 8);
}

// The root of a tree sends each piece once for each level. A chain takes a step to fill each link.
bool Selector::prefers_chain(size_t bytes) const {
  const size_t pieces = divide_up(bytes, piece_bytes()), hosts = hosts_.count();
  return pieces + hosts - 2 < pieces * std::bit_width(hosts - 1);
}

size_t Selector::block_piece_bytes() const {
  const size_t share = divide_up(tuning_.network_bytes, hosts_.group.size());
  return std::min(piece_bytes(), round_up(share, kCacheLine));
}

}  // namespace mesh
