#include "base/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace mesh {

void Doorbell::sleep(uint32_t armed, Duration longest) {
  if (longest <= 0ns) return;
  const timespec span{longest / 1s, (longest % 1s).count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT, armed, &span, nullptr, 0);
}

void Doorbell::wake(uint32_t word) {
  // Adding one disarms the bell, so that a burst of messages pays for one system call.
  if (word_.compare_exchange_strong(word, word + 1, std::memory_order_relaxed)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace mesh
