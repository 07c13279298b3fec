#include "memory/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "memory/mapping.h"

namespace mesh {
namespace {

// The kernel counts a memfd's pages only when they are touched, and then kills instead of refusing.
void require_plausible(size_t bytes) {
  struct sysinfo memory;
  if (sysinfo(&memory) != 0) return;
  const uint64_t total = uint64_t{memory.mem_unit} * (memory.totalram + memory.totalswap);
  if (bytes > total) {
    fail(Failure::other, "could not allocate ", bytes,
         " bytes of shared memory: this host has only ", total, " bytes of memory");
  }
}

}  // namespace

Arena::Arena(const char* name)
    : segment_(create_shared_file(name)), commits_at_once_(commit_is_limited()) {}

std::unique_ptr<Arena::Allocation> Arena::allocate(size_t bytes) {
  if (bytes > Segment::zone_bytes(0)) require_plausible(bytes);
  bytes = round_up(std::max<size_t>(bytes, 1), kCacheLine);
  std::unique_lock lock(mutex_);
  if (free_by_size_.lower_bound({bytes, 0}) == free_by_size_.end()) open_zone_for(bytes);
  const auto [room, offset] = *free_by_size_.lower_bound({bytes, 0});
  const Block block{segment_.at(offset, bytes), bytes};
  remove_free(offset, room);
  if (room > bytes) add_free(offset + bytes, room - bytes);
  lock.unlock();
  auto allocation = std::make_unique<Allocation>(shared_from_this(), offset, block);
  if (commits_at_once_) commit_pages(segment_.fd(), offset, bytes);
  return allocation;
}

void Arena::open_zone_for(size_t bytes) {
  int zone = 0;
  while (zone < Segment::kZones && (opened_[zone] || Segment::zone_bytes(zone) < bytes)) ++zone;
  if (zone == Segment::kZones)
    fail(Failure::other, "shared memory has no room for ", bytes, " bytes");
  if (const uint64_t end = Segment::zone_start(zone + 1); end > file_bytes_) {
    if (ftruncate(segment_.fd(), static_cast<off_t>(end)) != 0) fail_system("grow shared memory");
    file_bytes_ = end;
  }
  opened_[zone] = true;
  add_free(Segment::zone_start(zone), Segment::zone_bytes(zone));
}

void Arena::release(uint64_t offset, size_t bytes) {
  if (inherited() || keep_contents_.load()) return;
  const std::lock_guard lock(mutex_);
  const int zone = Segment::zone_of(offset);
  uint64_t start = offset;
  uint64_t end = offset + bytes;
  if (const auto next = free_by_offset_.find(end);
      next != free_by_offset_.end() && Segment::zone_of(end) == zone) {
    end += next->second;
    remove_free(next->first, next->second);
  }
  if (auto before = free_by_offset_.lower_bound(start); before != free_by_offset_.begin()) {
    const auto [other, size] = *--before;
    if (other + size == start && Segment::zone_of(other) == zone) {
      start = other;
      remove_free(other, size);
    }
  }
  add_free(start, end - start);
  // The pages that this release has made wholly free.
  const uint64_t first = std::max(round_up(start, kPage), round_down(offset, kPage));
  const uint64_t last = std::min(round_down(end, kPage), round_up(offset + bytes, kPage));
  if (first < last && fallocate(segment_.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                static_cast<off_t>(first), static_cast<off_t>(last - first)) != 0) {
    zero(first, last);
  }
}

// This stands in for punching a hole, which gVisor may refuse. It skips the pages that were never
// touched, since writing to them would take memory.
void Arena::zero(uint64_t start, uint64_t end) {
  while (start < end) {
    const off_t data = lseek(segment_.fd(), static_cast<off_t>(start), SEEK_DATA);
    if (data < 0 && errno == ENXIO) return;
    const off_t hole = data < 0 ? -1 : lseek(segment_.fd(), data, SEEK_HOLE);
    const uint64_t from = data < 0 ? start : static_cast<uint64_t>(data);
    start = hole <= data ? end : std::min(end, static_cast<uint64_t>(hole));
    if (from < start) std::memset(segment_.at(from, start - from), 0, start - from);
  }
}

void Arena::add_free(uint64_t offset, size_t bytes) {
  free_by_offset_.emplace(offset, bytes);
  free_by_size_.emplace(bytes, offset);
}

void Arena::remove_free(uint64_t offset, size_t bytes) {
  free_by_size_.erase({bytes, offset});
  free_by_offset_.erase(offset);
}

std::shared_ptr<Arena> shared_heap() {
  // Never destroyed, because tensors may be freed during exit.
  static auto& current = *new std::weak_ptr<Arena>;
  std::shared_ptr<Arena> heap = current.lock();
  if (!heap || heap->inherited()) current = heap = std::make_shared<Arena>("mesh-heap");
  return heap;
}

}  // namespace mesh
