#pragma once

#include <map>

#include "base/caller.h"
#include "base/settings.h"
#include "transport/shm/shm_connection.h"

namespace mesh {

size_t ring_capacity(const Tuning& tuning, size_t peers);

// This rank's shared memory, and its connections to the other ranks of its host.
class Host {
 public:
  // Shakes hands over a connected Unix socket to each of those ranks.
  Host(std::shared_ptr<Arena> heap, std::map<int, Descriptor> sockets, const Settings& settings,
       Caller& caller);
  Host(const Host&) = delete;
  ~Host() { arena_->keep_contents(); }

  Arena& arena() const { return *arena_; }
  std::shared_ptr<Doorbell> doorbell() const;
  RankStatus& status() const { return reinterpret_cast<RankState*>(state_->block.data())->status; }
  const std::map<int, std::shared_ptr<ShmConnection>>& peers() const { return peers_; }

 private:
  std::shared_ptr<Arena> arena_;
  std::shared_ptr<Arena::Allocation> state_;
  std::map<int, std::shared_ptr<ShmConnection>> peers_;
};

}  // namespace mesh
