#pragma once

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "base/descriptor.h"
#include "base/error.h"

namespace mesh {

// A set of sockets that are watched with edge-triggered epoll. It is for any thread.
class Epoll {
 public:
  Epoll() : fd_(epoll_create1(EPOLL_CLOEXEC)), raiser_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!fd_ || !raiser_) fail_system("watch connections");
    add(raiser_.get(), false);
  }

  int fd() const { return fd_.get(); }

  void add(int socket, bool reports_room) {
    if (!change(EPOLL_CTL_ADD, socket, reports_room)) fail_system("watch a connection");
  }
  void remove(int socket) { change(EPOLL_CTL_DEL, socket, false); }
  // Has a socket served again, even if the kernel finds it neither readable nor writable. An event
  // for which is_raised() holds stands for all the sockets of take_raised().
  void raise(int socket) {
    const std::lock_guard lock(mutex_);
    if (raised_.empty()) eventfd_write(raiser_.get(), 1);
    if (std::ranges::count(raised_, socket) == 0) raised_.push_back(socket);
  }
  bool is_raised(const epoll_event& event) const { return event.data.fd == raiser_.get(); }
  std::vector<int> take_raised() {
    const std::lock_guard lock(mutex_);
    return std::exchange(raised_, {});
  }

  // Returns the front of `buffer`, filled with the events.
  std::span<epoll_event> wait(std::span<epoll_event> buffer, int milliseconds) {
    const int count = epoll_wait(fd(), buffer.data(), int(buffer.size()), milliseconds);
    return buffer.first(count < 0 ? 0 : count);
  }
  static bool may_have_ended(const epoll_event& event) {
    return (event.events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
  }

 private:
  bool change(int operation, int socket, bool reports_room) {
    epoll_event event{EPOLLIN | EPOLLRDHUP | EPOLLET | (reports_room ? uint32_t{EPOLLOUT} : 0), {}};
    event.data.fd = socket;
    return epoll_ctl(fd(), operation, socket, &event) == 0;
  }

  const Descriptor fd_;
  const Descriptor raiser_;  // Each write is an edge, so it is never read.
  std::mutex mutex_;
  std::vector<int> raised_;
};

}  // namespace mesh
