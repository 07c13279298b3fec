#pragma once

#include <sys/epoll.h>

#include <span>

#include "base/descriptor.h"
#include "base/error.h"

namespace mesh {

// A set of sockets that are watched with edge-triggered epoll. It is for any thread.
class Epoll {
 public:
  Epoll() : fd_(epoll_create1(EPOLL_CLOEXEC)) {
    if (!fd_) fail_system("watch connections");
  }

  int fd() const { return fd_.get(); }

  void add(int socket, bool reports_room) {
    if (!change(EPOLL_CTL_ADD, socket, reports_room)) fail_system("watch a connection");
  }
  void remove(int socket) { change(EPOLL_CTL_DEL, socket, false); }
  // Reports a TCP socket again if it is ready, as though that were new.
  void raise(int socket) { change(EPOLL_CTL_MOD, socket, true); }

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
};

}  // namespace mesh
