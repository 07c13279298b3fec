// Each member reduces its own block, reading the others' from the lanes or, for buffers
// from mon.empty, from where they lie.

#include "collective/shm/algorithms.h"

namespace mesh {

void reduce_scatter(Workspace& workspace, const Collective& call) {
  const int members = workspace.size();
  const int me = workspace.me();
  const Block output = call.outputs[0];
  const size_t element = size_of(call.signature.dtype);
  const size_t largest = call.signature.count * element;
  const size_t stride = stride_for(largest, workspace.lane_capacity());
  const bool shares =
      largest >= workspace.tuning().shared_bytes && all_shared(workspace, call.inputs);

  const auto stage = [&](size_t offset) {
    for (int member = 0; member < members; ++member) {
      const Block piece = clip(call.inputs[member], offset, stride);
      if (member != me) copy_bytes(workspace.lane_to(member, stride), piece.data(), piece.size());
    }
  };

  Signature own = call.signature;
  own.flags = shares ? kPostsLocations : 0;
  shares ? post_locations(workspace, call.inputs) : stage(0);
  workspace.open(own);

  // Null for the members that stage.
  for (int member = 0; member < members; ++member) {
    std::byte*& block = workspace.buffers[member];
    block = member == me ? call.inputs[me].data() : nullptr;
    if (member != me && workspace.signature(member).flags == kPostsLocations && !output.empty()) {
      block = workspace.peer(member).heap().at(
          posted_location(workspace, member, me, members).heap_offset, output.size());
    }
  }
  const int sharing = count_with_flag(workspace, kPostsLocations);
  const size_t step = sharing == members ? largest : stride;
  for (size_t offset = 0;;) {
    if (const Block piece = clip(output, offset, step); !piece.empty()) {
      for (int member = 0; member < members; ++member) {
        const std::byte* block = workspace.buffers[member];
        workspace.sources[member] = block ? block + offset : workspace.lane_from(member, stride);
      }
      workspace.targets[0] = piece.data();
      call.kernel({workspace.targets.data(), 1, workspace.sources.data(), members,
                   piece.size() / element, call.divisor_for(members)});
    }
    offset += step;
    if (offset >= largest) break;
    if (!shares) stage(offset);
    workspace.sync();
  }
  if (sharing != 0) workspace.sync_after_direct_reads();
}

}  // namespace mesh
