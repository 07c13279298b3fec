#pragma once

#include <atomic>
#include <thread>

#include "base/clock.h"

namespace mesh {

// A lock that is released by a plain store. A mutex needs a second atomic instruction to find its
// sleepers, and on a small call those add up to a tenth of the time. In return, a thread that finds
// this lock taken must poll, so its holder must never sleep.
class SpinLock {
 public:
  bool try_lock() { return !is_locked_.exchange(true, std::memory_order_acquire); }
  void lock() {
    if (!try_lock()) [[unlikely]]
      await();
  }
  void unlock() { is_locked_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void await() {
    // Yielding does not give the core to a holder of lower priority, but sleeping does.
    constexpr size_t kYields = 256;
    for (size_t turn = 0; is_locked_.load(std::memory_order_relaxed) || !try_lock(); ++turn)
      turn < kYields ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
  }

  std::atomic<bool> is_locked_{false};
};

}  // namespace mesh
