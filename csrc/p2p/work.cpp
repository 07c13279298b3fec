#include "p2p/work.h"

#include <utility>

#include "diagnostics/monitor.h"

namespace mesh {

void Work::then(std::function<void()> callback) {
  expect_no_wait();
  {
    const std::lock_guard lock(mutex_);
    if (!done()) {
      Monitor::pending_callbacks.fetch_add(1);
      return callbacks_.push_back(std::move(callback));
    }
  }
  callback();
}

std::exception_ptr Work::outcome() {
  if (!done() || error_) return error();
  if (const auto failure = late_failure()) return failure;
  std::unique_lock lock(mutex_);
  const auto check = check_result;
  lock.unlock();  // The check may need the GIL.
  std::exception_ptr failure;
  try {
    if (check) check();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  lock.lock();
  if (std::exchange(check_result, nullptr)) failed_check_ = failure;
  return failed_check_;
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
  for (const auto& callback : callbacks) callback(), Monitor::pending_callbacks.fetch_sub(1);
}

}  // namespace mesh
