#pragma once

#include "runtime/messenger.h"

namespace mesh {

// Holds the messenger's lock, and brings its lock-free hints up to date on the way out.
class Messenger::Lock {
 public:
  Lock(Messenger& messenger, std::adopt_lock_t) : messenger_(messenger) {}

  explicit Lock(Messenger& messenger, Caller* caller = nullptr) : messenger_(messenger) {
    if (messenger.mutex_.try_lock()) return;
    if (caller) caller->release();
    // A thread that is copying retakes the lock after each chunk. The count makes it stand back.
    messenger.lock_waiters_.fetch_add(1, std::memory_order_relaxed);
    messenger.mutex_.lock();
    messenger.lock_waiters_.fetch_sub(1, std::memory_order_relaxed);
  }

  Lock(const Lock&) = delete;

  ~Lock() {
    if (changed) RankStatus::add(messenger_.monitor_.own().activity, 1);
    messenger_.publish_state();
    messenger_.mutex_.unlock();
    // A sleeper counts itself and arms the bell before its last look under this lock.
    if (changed && messenger_.waiters_.load(std::memory_order_relaxed) > own_waits) {
      messenger_.doorbell_->ring();
    }
  }

  bool changed = true;  // Whether other waiting threads of this rank should look again.
  int own_waits = 0;

 private:
  Messenger& messenger_;
};

}  // namespace mesh
