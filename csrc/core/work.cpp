#include "core/work.h"

#include <utility>

namespace mesh {

void Work::then(std::function<void()> callback) {
  {
    const std::lock_guard lock(mutex_);
    if (!done()) {
      pending_callbacks.fetch_add(1);
      return callbacks_.push_back(std::move(callback));
    }
  }
  callback();
}

void Work::settle(Caller* caller) {
  std::unique_lock settling(settling_, std::try_to_lock);
  if (!settling) {
    if (!caller) return;
    caller->release();
    settling.lock();
  }
  std::unique_lock lock(mutex_);
  const auto callbacks = std::exchange(callbacks_, {});
  const auto released = std::move(attachment);
  lock.unlock();
  if (released) released->conclude(error_);
  for (const auto& callback : callbacks) callback(), pending_callbacks.fetch_sub(1);
}

}  // namespace mesh
