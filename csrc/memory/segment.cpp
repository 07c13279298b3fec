#include "memory/segment.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>

#include "base/error.h"

namespace mesh {
namespace {

struct PeerSegments {
  std::mutex mutex;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<Segment>> by_file;
  size_t sweep_at = 64;
};

// A forked child starts afresh, since it has lost the descriptors.
PeerSegments* peer_segments = new PeerSegments;
[[maybe_unused]] const int renews_peer_segments =
    pthread_atfork(nullptr, nullptr, [] { peer_segments = new PeerSegments; });

}  // namespace

std::shared_ptr<Segment> Segment::of_peer(Descriptor file) {
  struct stat status;
  if (fstat(file.get(), &status) != 0) fail_system("inspect shared memory");
  PeerSegments& known = *peer_segments;
  const std::lock_guard lock(known.mutex);
  if (known.by_file.size() >= known.sweep_at) {
    std::erase_if(known.by_file, [](const auto& entry) { return entry.second.expired(); });
    known.sweep_at = 2 * known.by_file.size() + 64;
  }
  std::weak_ptr<Segment>& entry = known.by_file[{status.st_dev, status.st_ino}];
  std::shared_ptr<Segment> segment = entry.lock();
  if (!segment) entry = segment = std::make_shared<Segment>(std::move(file));
  return segment;
}

Segment::~Segment() {
  for (int zone = 0; zone < kZones; ++zone) {
    if (std::byte* base = zones_[zone].load()) munmap(base, zone_bytes(zone));
  }
}

std::byte* Segment::at(uint64_t offset, size_t bytes) {
  const int zone = zone_of(offset);
  if (zone >= kZones || bytes > zone_start(zone + 1) - offset) {
    fail(Failure::other, bytes, " bytes at offset ", offset, " are outside shared memory");
  }
  std::byte* base = zones_[zone].load(std::memory_order_acquire);
  return (base ? base : map(zone)) + (offset - zone_start(zone));
}

std::byte* Segment::map(int zone) {
  const std::lock_guard lock(mutex_);
  if (std::byte* base = zones_[zone].load()) return base;
  // The file is sealed against shrinking, so what passes this check can never raise SIGBUS.
  struct stat status;
  if (fstat(fd(), &status) != 0) fail_system("inspect shared memory");
  if (static_cast<uint64_t>(status.st_size) < zone_start(zone + 1)) {
    fail(Failure::other, "an offset lies beyond the end of shared memory");
  }
  void* base = mmap(nullptr, zone_bytes(zone), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE,
                    fd(), static_cast<off_t>(zone_start(zone)));
  if (base == MAP_FAILED) fail_system(concat("map ", zone_bytes(zone), " bytes of shared memory"));
  // A core dump would otherwise fill in every hole of the file.
  madvise(base, zone_bytes(zone), MADV_DONTDUMP);
  zones_[zone].store(static_cast<std::byte*>(base), std::memory_order_release);
  if (zone >= zones_in_use_.load()) zones_in_use_.store(zone + 1);
  return static_cast<std::byte*>(base);
}

std::optional<uint64_t> Segment::find(Block block) const {
  const int zones = zones_in_use_.load(std::memory_order_acquire);
  for (int zone = 0; zone < zones; ++zone) {
    const auto base = reinterpret_cast<uintptr_t>(zones_[zone].load(std::memory_order_acquire));
    const uint64_t inside = reinterpret_cast<uintptr_t>(block.data()) - base;
    if (base != 0 && inside < zone_bytes(zone) && block.size() <= zone_bytes(zone) - inside) {
      return zone_start(zone) + inside;
    }
  }
  return std::nullopt;
}

}  // namespace mesh
