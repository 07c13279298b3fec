#pragma once

#include <map>
#include <memory>
#include <set>

#include "memory/segment.h"

namespace mesh {

// Allocates from a segment of this process's own.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  // Gives its pages back, in every process that mapped them, when destroyed.
  class Allocation {
   public:
    Allocation(std::shared_ptr<Arena> arena, uint64_t offset, Block block)
        : offset(offset), block(block), arena_(std::move(arena)) {}
    Allocation(const Allocation&) = delete;
    ~Allocation() { arena_->release(offset, block.size()); }

    const uint64_t offset;
    const Block block;

   private:
    std::shared_ptr<Arena> arena_;
  };

  explicit Arena(const char* name);

  // Aligned to a cache line. Whole pages, and nothing else, come page-aligned and zeroed from an
  // arena that has only ever been asked for whole pages.
  std::unique_ptr<Allocation> allocate(size_t bytes);

  // From now on freed memory keeps its contents, for peers that are still reading it. The system
  // takes it back when the last of them unmaps the segment.
  void keep_contents() { keep_contents_.store(true); }

  Segment& segment() { return segment_; }
  bool inherited() const { return fork_depth_ != fork_depth(); }

 private:
  void release(uint64_t offset, size_t bytes);
  void zero(uint64_t start, uint64_t end);
  void open_zone_for(size_t bytes);
  void add_free(uint64_t offset, size_t bytes);
  void remove_free(uint64_t offset, size_t bytes);

  Segment segment_;
  const bool commits_at_once_;
  const uint32_t fork_depth_ = fork_depth();
  std::atomic<bool> keep_contents_{false};
  std::mutex mutex_;
  std::array<bool, Segment::kZones> opened_{};
  uint64_t file_bytes_ = 0;
  std::map<uint64_t, size_t> free_by_offset_;
  std::set<std::pair<size_t, uint64_t>> free_by_size_;
};

// Where mon.empty allocates. It belongs to the process, so its tensors outlive shutdown().
// Callers must not race; in Python the GIL sees to that.
std::shared_ptr<Arena> shared_heap();

}  // namespace mesh
