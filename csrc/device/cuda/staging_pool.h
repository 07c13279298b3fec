#pragma once

#include <map>

#include "device/cuda/staging.h"

namespace mesh {

// The memory through which all of a rank's GPU messages pass, whatever their peer and route.
//
// It starts with room for four whole pieces. A transfer must not depend on another, whose peer may
// be slow or stopped. So a pipe that has no room is served before those that have some, and if it
// still waits, the pool grows by one piece. It is used under the engine's lock.
class StagingPool {
 public:
  static constexpr size_t kPiecesInFlight = 4;  // For each direction of a pipe.

  struct Slot {
    OwnStaging* segment;
    size_t offset;
    Block block;
  };

  StagingPool(Gpu& gpu, Arena& arena, size_t piece_bytes)
      : gpu_(gpu), arena_(arena), piece_bytes_(round_up(piece_bytes, kAlignment)) {}

  // Allocates the pool, if that has not happened.
  OwnStaging& first_segment();
  // Returns the index that this rank passes to PeerStaging.
  size_t add_reader(std::shared_ptr<ShmConnection> reader);
  // Returns room for a piece, or nothing if `user` must ask again. The room is taken back as soon
  // as `is_free` says that no stream and no peer will touch it any more.
  std::optional<Slot> try_take(const void* user, size_t bytes, std::function<bool()> is_free);
  // Hands the memory to Gpu::retire.
  void retire();

 private:
  static constexpr size_t kAlignment = 256;

  struct Loan {
    size_t bytes;
    const void* user;
    std::function<bool()> is_free;
  };
  struct Region {
    Region(Gpu& gpu, Arena& arena, size_t bytes) : staging(gpu, arena, bytes) {}
    void reclaim();
    std::optional<size_t> find_room(size_t bytes) const;

    OwnStaging staging;
    std::map<size_t, Loan> loans;  // By offset.
  };
  struct Waiting {
    Instant since, last_asked;
  };

  Gpu& gpu_;
  Arena& arena_;
  const size_t piece_bytes_;
  Readers readers_;
  std::vector<std::shared_ptr<Region>> regions_;
  std::map<const void*, Waiting> without_room_;
};

}  // namespace mesh
