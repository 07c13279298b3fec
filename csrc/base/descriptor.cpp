#include "base/descriptor.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace mesh {

std::atomic<uint32_t> detail::forks{0};

namespace {

struct Registry {
  std::mutex mutex;
  std::vector<int> open;
};

// Never destroyed: descriptors may outlive static destructors.
Registry& registry = *new Registry;

void after_fork_in_child() {
  for (const int fd : registry.open) close(fd);
  registry.open.clear();
  detail::forks.fetch_add(1, std::memory_order_relaxed);
  registry.mutex.unlock();
}

[[maybe_unused]] const int registered = pthread_atfork(
    [] { registry.mutex.lock(); }, [] { registry.mutex.unlock(); }, after_fork_in_child);

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd), fork_depth_(fork_depth()) {
  if (fd < 0) return;
  const std::lock_guard lock(registry.mutex);
  registry.open.push_back(fd);
}

Descriptor::~Descriptor() {
  if (fd_ < 0 || fork_depth_ != fork_depth()) return;
  const std::lock_guard lock(registry.mutex);
  std::erase(registry.open, fd_);
  close(fd_);
}

bool has_hung_up(int socket) {
  pollfd request{socket, POLLRDHUP, 0};
  return poll(&request, 1, 0) > 0;
}

}  // namespace mesh
