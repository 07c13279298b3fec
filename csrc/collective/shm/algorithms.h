#pragma once

#include <algorithm>

#include "collective/shm/workspace.h"

namespace mesh {

// Runs a collective among the members of a workspace. Roots and lists are by workspace member.
void run_in_workspace(Workspace& workspace, const Collective& call);

// broadcast, all_gather, gather, scatter and all_to_all.
void exchange(Workspace& workspace, const Collective& call);
// all_reduce and reduce.
void all_reduce(Workspace& workspace, const Collective& call);
void reduce_scatter(Workspace& workspace, const Collective& call);

// What each round moves of `bytes`. The rounds are equal: after a short one, each member would
// write the lane that it wrote last time, and lose the gain of trading them.
inline size_t stride_for(size_t bytes, size_t capacity) {
  if (bytes <= capacity) return bytes;
  return round_up(divide_up(bytes, divide_up(bytes, capacity)), kCacheLine);
}

// Bits of Signature::flags.
inline constexpr uint8_t kSendsNothing = 1;
inline constexpr uint8_t kPostsLocations = 2;  // Its buffer says where the data is, and holds none.
inline constexpr uint8_t kHasTimeout = 4;      // So it must not depend on a peer to finish writing.

inline int count_with_flag(const Workspace& workspace, uint8_t flag) {
  int members = 0;
  for (int member = 0; member < workspace.size(); ++member)
    members += (workspace.signature(member).flags & flag) != 0;
  return members;
}

inline ShmConnection& any_peer(const Workspace& workspace) {
  return workspace.peer(workspace.me() == 0 ? 1 : 0);
}

inline Location posted_location(const Workspace& workspace, int member, size_t index,
                                size_t count) {
  Location location;
  std::memcpy(&location,
              workspace.posted(member, count * sizeof location) + index * sizeof location,
              sizeof location);
  return location;
}

// Puts where each block lies into the next buffer.
inline void post_locations(Workspace& workspace, std::span<const Block> blocks) {
  std::byte* buffer = workspace.next(blocks.size() * sizeof(Location));
  for (const Block block : blocks) {
    const Location location = any_peer(workspace).locate(block);
    std::memcpy(buffer, &location, sizeof location);
    buffer += sizeof location;
  }
}

inline bool all_shared(const Workspace& workspace, std::span<const Block> blocks) {
  return std::ranges::all_of(blocks, [&](Block block) {
    return block.empty() || any_peer(workspace).locate(block).shared();
  });
}

}  // namespace mesh
