#pragma once

#include "base/settings.h"
#include "collective/collective.h"
#include "collective/network/host_map.h"

namespace mesh {

// Chooses the algorithms between hosts, and the sizes of their pieces. It looks only at what is
// the same on all members.
class Selector {
 public:
  Selector(const HostMap& hosts, const Tuning& tuning);

  // The most payload in one message of the first phase.
  size_t piggyback_capacity() const { return capacity_; }
  // The largest block that rides in the first phase of this kind of call.
  size_t piggyback_limit(Kind kind) const;

  // What a pipeline moves at a time.
  size_t piece_bytes() const { return tuning_.network_piece_bytes; }
  // Whether an all-reduce is one exchange of everything, and not a reduce-scatter and all-gather.
  bool swaps_whole(size_t bytes) const { return hosts_.count() == 2 && bytes <= piece_bytes(); }
  // The part of a large all-reduce that is scattered and gathered at a time.
  size_t all_reduce_chunk_bytes() const;
  // Whether a broadcast takes a chain, and not a binomial tree.
  bool prefers_chain(size_t bytes) const;
  // How much of each member's block is handled at a time, where that needs scratch memory.
  size_t block_piece_bytes() const;
  // Whether blocks of this size are worth a message each, and are not packed together.
  bool moves_blocks_singly(size_t bytes) const { return bytes >= piece_bytes() / 8; }

 private:
  const HostMap& hosts_;
  const Tuning& tuning_;
  size_t capacity_;
  size_t gather_limit_, all_to_all_limit_;
};

}  // namespace mesh
