#include "base/threads.h"

#include <pthread.h>

#include <csignal>

#include "base/cancel_scope.h"
#include "base/clock.h"
#include "base/error.h"

namespace mesh {

void UserThreads::count_this_thread() {
  struct Counted {
    Counted() { count_.fetch_add(1); }
    ~Counted() { count_.fetch_sub(1); }
  };
  static thread_local const Counted counted;
  is_known_ = true;
}

void ProgressThread::unpark() {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  try {
    if (!thread_.joinable()) thread_ = start_thread("mesh-progress", [this] { run(); });
  } catch (const Error&) {
    return;  // We are called from destructors. Waiting threads still do all the work.
  }
  parked_.store(false);
  changed_.notify_one();
}

void ProgressThread::run() {
  constexpr int kIdleNaps = 20;
  std::unique_lock lock(mutex_);
  int idle_naps = 0;
  while (!changed_.wait_for(lock, 1ms, [&] { return stopped_; })) {
    // The last look comes after parking, so that work which raced with it is seen.
    const bool parking = ++idle_naps == kIdleNaps;
    if (parking) parked_.store(true);
    lock.unlock();
    const bool found = step_();
    lock.lock();
    if (found) parked_.store(false);
    if (parking) changed_.wait(lock, [&] { return stopped_ || !parked_.load(); });
    if (found || parking) idle_naps = 0;
  }
}

void ProgressThread::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_one();
  end_thread(thread_);
}

std::thread start_thread(const char* name, std::function<void()> body) try {
  return std::thread([name, body = std::move(body)] {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    UserThreads::exclude_this_thread();
    set_scope_of_thread(nullptr);
    body();
  });
} catch (const std::system_error& error) {
  fail(Failure::other, "could not start a thread: ", error.what(),
       "; check ulimit -u and pids.max");
}

void end_thread(std::thread& thread) {
  if (!thread.joinable()) return;
  if (thread.get_id() == std::this_thread::get_id()) return thread.detach();
  thread.join();
}

}  // namespace mesh
