#include "memory/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"

namespace mesh {

Descriptor create_shared_file(const char* name, size_t bytes) {
  Descriptor file(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(bytes)) != 0)
    fail_system("create shared memory");
  if (bytes > 0 && commit_is_limited()) commit_pages(file.get(), 0, bytes);
  return file;
}

bool commit_is_limited() {
  const Descriptor setting(open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC));
  char mode = 0;
  return setting && read(setting.get(), &mode, 1) == 1 && mode == '2';
}

void commit_pages(int file, uint64_t offset, size_t bytes) {
  // A signal undoes the call that it interrupts, so a large range goes in pieces.
  constexpr uint64_t kPiece = 2 << 20;
  for (uint64_t at = offset, end = offset + bytes; at < end;) {
    const uint64_t piece = std::min(kPiece, end - at);
    if (fallocate(file, 0, static_cast<off_t>(at), static_cast<off_t>(piece)) == 0) {
      at += piece;
    } else if (errno == ENOSPC || errno == ENOMEM) {
      fail(Failure::other, "could not allocate ", bytes,
           " bytes of shared memory: this host has reached its commit limit "
           "(vm.overcommit_memory=2)");
    } else if (errno != EINTR) {
      return;  // A sandbox may refuse the call. The pages are then charged when they are touched.
    }
  }
}

uint64_t size_of_file(const Descriptor& file) {
  struct stat status;
  if (fstat(file.get(), &status) != 0) fail_system("inspect shared memory");
  return status.st_size;
}

void free_pages(const Descriptor& file, uint64_t offset, uint64_t bytes) {
  if (bytes != 0 && fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                              static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0)
    fail_system("free shared memory");
}

Mapping::Mapping(size_t bytes) { map(-1, MAP_PRIVATE | MAP_ANONYMOUS, bytes); }

Mapping::Mapping(const Descriptor& file, size_t bytes) {
  if (size_of_file(file) < bytes)
    fail(Failure::other, "a peer's shared memory is shorter than it said");
  map(file.get(), MAP_SHARED | MAP_NORESERVE, bytes);
}

Mapping Mapping::of_range(const Descriptor& file, uint64_t offset, size_t bytes) {
  Mapping mapping;
  mapping.map(file.get(), MAP_SHARED | MAP_NORESERVE, bytes, offset);
  if (madvise(mapping.data(), bytes, MADV_DONTFORK) == 0)
    mapping.data_.get_deleter().only_at_fork_depth = fork_depth();
  return mapping;
}

void Mapping::map(int file, int flags, size_t bytes, uint64_t offset) {
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, static_cast<off_t>(offset));
  if (memory == MAP_FAILED) fail_system(concat("map ", bytes, " bytes of memory"));
  data_ = {static_cast<std::byte*>(memory), Unmap{bytes, {}}};
}

void Mapping::Unmap::operator()(std::byte* data) const {
  if (only_at_fork_depth.value_or(fork_depth()) == fork_depth()) munmap(data, bytes);
}

}  // namespace mesh
