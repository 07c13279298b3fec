#pragma once

#include "base/descriptor.h"

namespace mesh {

// Advisory locks on single bytes of a shared file, which stand for whatever the users agree on.
//
// Each object is an owner of its own, also within one process. The kernel releases its locks when
// it is destroyed or its process dies. Nothing waits, since a holder may be stopped.
class FileLocks {
 public:
  explicit FileLocks(const Descriptor& file);

  // Also converts a lock that this object holds. After a failure that one is held as before.
  bool try_lock(uint64_t byte, bool is_exclusive);
  void unlock(uint64_t byte);
  void close() { file_ = {}; }
  bool is_held_by_another(uint64_t byte) const;

 private:
  Descriptor file_;
};

}  // namespace mesh
