#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/caller.h"

namespace mesh {

// Keeps the user's buffers alive for as long as an asynchronous call needs them.
class Attachment {
 public:
  virtual ~Attachment() = default;
  // A receive has succeeded: puts what arrived where the user expects it.
  virtual void deliver() {}
  // The work has ended, with this error or none. No lock is held.
  virtual void conclude(std::exception_ptr) {}
};

// The outcome of an asynchronous call.
class Work {
 public:
  virtual ~Work() = default;

  // Returns once the work has succeeded, or throws its error. If the caller's own timeout passes
  // first, this throws and the work goes on.
  virtual void wait(Caller& caller) = 0;
  // Helps the work along without waiting; true if it has ended.
  virtual bool poll(Caller& caller) = 0;
  // Ends the work early with this error, where that is still possible.
  virtual void cancel(std::exception_ptr /*reason*/) {}

  // Somebody depends on the end, but may never call wait().
  virtual void expect_no_wait() {}

  // Results on a GPU may turn out to be void after the work has succeeded on the host.
  virtual std::exception_ptr late_failure() { return nullptr; }

  bool done() const { return done_.load(std::memory_order_acquire); }
  std::exception_ptr error() const { return done() ? error_ : nullptr; }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // For the user's handle, once the work has ended: its error, or else what `check_result` throws.
  // The check runs only once, so that the user may do anything with the tensors afterwards.
  std::exception_ptr outcome();

  void finish(std::exception_ptr error = nullptr) {
    error_ = std::move(error);
    done_.store(true, std::memory_order_release);
  }

  // Runs `callback` once the work has ended. It must not throw.
  void then(std::function<void()> callback);

  // After finish(): runs the callbacks and lets go of the buffers, once. Both may run Python code,
  // so no lock may be held.
  // Given a caller, this also waits for another thread that is at it.
  void settle(Caller* caller = nullptr);

  std::unique_ptr<Attachment> attachment;
  std::function<void()> check_result;

 private:
  std::atomic<bool> done_{false};
  std::exception_ptr error_;
  std::exception_ptr failed_check_;
  std::mutex mutex_;
  std::recursive_mutex settling_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace mesh
