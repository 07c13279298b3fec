#include "core/memory.h"

#include <sys/mman.h>

#include <cerrno>

#include "core/error.h"

namespace mesh {

Bytes::Bytes(size_t size) : size_(size) {
  constexpr size_t kHugePage = 2 << 20;
  if (size == 0) return;
  // Page faults cost more than the copy that fills a fresh buffer, so large ones take huge pages.
  const bool huge = size >= 2 * kHugePage;
  void* data = huge ? std::aligned_alloc(kHugePage, round_up(size, kHugePage)) : std::malloc(size);
  if (data == nullptr) {
    errno = ENOMEM;
    fail_system(concat("allocate ", size, " bytes"));
  }
  if (huge) madvise(data, size, MADV_HUGEPAGE);
  data_.reset(static_cast<std::byte*>(data));
}

}  // namespace mesh
