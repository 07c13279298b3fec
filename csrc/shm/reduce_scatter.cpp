// Each member folds its own block, reading the others' from the lanes or, for buffers
// from mon.empty, from where they lie.

#include "shm/algorithms.h"

namespace mesh {

void reduce_scatter(Board& board, const Collective& call) {
  const int members = board.size();
  const int me = board.me();
  const Block output = call.outputs[0];
  const size_t element = size_of(call.signature.dtype);
  const size_t largest = call.signature.count * element;
  const size_t stride = stride_for(largest, board.lane_capacity());
  const bool shares = largest >= board.tuning().shared_bytes && all_shared(board, call.inputs);

  const auto stage = [&](size_t offset) {
    for (int member = 0; member < members; ++member) {
      const Block piece = clip(call.inputs[member], offset, stride);
      if (member != me) copy_bytes(board.lane_to(member, stride), piece.data(), piece.size());
    }
  };

  Signature own = call.signature;
  own.flags = shares ? kPostsLocations : 0;
  shares ? post_locations(board, call.inputs) : stage(0);
  board.open(own);

  // Null for the members that stage.
  for (int member = 0; member < members; ++member) {
    std::byte*& block = board.buffers[member];
    block = member == me ? call.inputs[me].data() : nullptr;
    if (member != me && board.signature(member).flags == kPostsLocations && !output.empty()) {
      block = board.peer(member).heap().at(posted_location(board, member, me, members).heap_offset,
                                           output.size());
    }
  }
  const int sharing = count_with_flag(board, kPostsLocations);
  const size_t step = sharing == members ? largest : stride;
  for (size_t offset = 0;;) {
    if (const Block piece = clip(output, offset, step); !piece.empty()) {
      for (int member = 0; member < members; ++member) {
        const std::byte* block = board.buffers[member];
        board.sources[member] = block ? block + offset : board.lane_from(member, stride);
      }
      board.targets[0] = piece.data();
      call.kernel({board.targets.data(), 1, board.sources.data(), members, piece.size() / element,
                   call.divisor_for(members)});
    }
    offset += step;
    if (offset >= largest) break;
    if (!shares) stage(offset);
    board.sync();
  }
  if (sharing != 0) board.sync_after_direct_reads();
}

}  // namespace mesh
