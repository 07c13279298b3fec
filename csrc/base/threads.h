#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace mesh {

// Calls `step` every millisecond for as long as it finds work, and is parked otherwise.
//
// Napping, where a wake-up per request might be expected, keeps system calls out of the common
// pattern of isend or irecv followed at once by wait().
class ProgressThread {
 public:
  // `step` returns whether it found work.
  explicit ProgressThread(std::function<bool()> step) : step_(std::move(step)) {}
  ~ProgressThread() { stop(); }

  // Call after making work visible to `step`.
  void kick() {
    // Sequentially consistent, like the work flag and the store in run(): one side sees the other.
    if (parked_.load()) unpark();
  }

  void stop();

 private:
  void unpark();
  void run();

  std::function<bool()> step_;
  std::atomic<bool> parked_{true};
  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopped_ = false;
  std::thread thread_;
};

// Counts the living threads of the user's that have called mesh. Any of them might end what looks
// like a deadlock.
class UserThreads {
 public:
  static void note_this_thread() {
    if (!is_known_) count_this_thread();
  }
  static void exclude_this_thread() { is_known_ = true; }
  static int count() { return count_.load(); }

 private:
  static void count_this_thread();

  static inline thread_local bool is_known_ = false;
  static inline std::atomic<int> count_{0};
};

// Starts a thread that has a name, receives no signals and is in no cancel scope.
std::thread start_thread(const char* name, std::function<void()> body);

// Joins the thread, or lets it go if it is the calling one.
void end_thread(std::thread& thread);

}  // namespace mesh
