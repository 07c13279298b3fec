#include "weights/file_locks.h"

#include <fcntl.h>

#include "base/error.h"

namespace mesh {
namespace {

struct flock lock_of_byte(uint64_t byte, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(byte);
  lock.l_len = 1;
  return lock;
}

}  // namespace

// These locks belong to an open file description, which only a new open() gives.
FileLocks::FileLocks(const Descriptor& file)
    : file_(open(concat("/proc/self/fd/", file.get()).c_str(), O_RDWR | O_CLOEXEC)) {
  if (!file_) fail_system("open shared memory");
}

bool FileLocks::try_lock(uint64_t byte, bool is_exclusive) {
  auto lock = lock_of_byte(byte, is_exclusive ? F_WRLCK : F_RDLCK);
  if (fcntl(file_.get(), F_OFD_SETLK, &lock) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) fail_system("lock shared memory");
  return false;
}

void FileLocks::unlock(uint64_t byte) {
  auto lock = lock_of_byte(byte, F_UNLCK);
  if (fcntl(file_.get(), F_OFD_SETLK, &lock) != 0) fail_system("unlock shared memory");
}

bool FileLocks::is_held_by_another(uint64_t byte) const {
  auto lock = lock_of_byte(byte, F_WRLCK);
  if (fcntl(file_.get(), F_OFD_GETLK, &lock) != 0) fail_system("inspect a lock");
  return lock.l_type != F_UNLCK;
}

}  // namespace mesh
