#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "base/error.h"

namespace mesh {

// Says that results on the GPU are not valid, and why. Any thread may use it.
class VoidResults {
 public:
  void set(const Error& reason) {
    const std::lock_guard lock(mutex_);
    reason_ = reason;
    is_set_.store(true, std::memory_order_release);
  }

  std::optional<Error> get() const {
    if (!is_set_.load(std::memory_order_acquire)) return std::nullopt;
    const std::lock_guard lock(mutex_);
    return reason_;
  }

  void clear() { is_set_.store(false); }

 private:
  mutable std::mutex mutex_;
  std::atomic<bool> is_set_{false};
  std::optional<Error> reason_;
};

}  // namespace mesh
