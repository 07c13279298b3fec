#include "weights/file_server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/threads.h"
#include "transport/handshake.h"

namespace mesh {

std::unique_ptr<FileServer> FileServer::join(const std::string& socket_name, Duration patience) {
  const Descriptor socket = dial({.socket_name = socket_name});
  if (!socket) return nullptr;
  pollfd readable{socket.get(), POLLIN, 0};
  ::poll(&readable, 1, static_cast<int>(patience / 1ms));
  IncomingHello incoming;
  // If the process that took the call has died, another may answer the next one.
  if (incoming.read(socket.get()) != HandshakeStatus::complete)
    fail(Failure::timeout, "no process has passed the store's shared memory on");
  if (incoming.files.size() != incoming.hello.sender) {
    errno = EMFILE;
    fail_system("receive shared memory");
  }
  Files files;
  for (Descriptor& file : std::span(incoming.files).subspan(1))
    files.push_back(std::make_shared<Descriptor>(std::move(file)));
  return std::make_unique<FileServer>(std::move(incoming.files[0]), std::move(files));
}

FileServer::FileServer(Descriptor listener, Files files)
    : listener_(std::move(listener)), stop_(eventfd(0, EFD_CLOEXEC)), files_(std::move(files)) {
  if (!stop_) fail_system("share memory");
  thread_ = std::make_unique<std::thread>(start_thread("mesh-files", [this] { run(); }));
}

FileServer::~FileServer() {
  if (fork_depth_ != fork_depth()) {
    (void)thread_.release();  // A forked child has no such thread.
    return;
  }
  eventfd_write(stop_.get(), 1);
  end_thread(*thread_);
}

void FileServer::run() {
  std::vector<int> passed{listener_.get()};
  for (const auto& file : files_) passed.push_back(file->get());
  for (;;) {
    pollfd events[] = {{listener_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}};
    ::poll(events, std::size(events), -1);
    if (events[1].revents != 0) return;
    const Descriptor caller(
        accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!caller && errno != EAGAIN) std::this_thread::sleep_for(kTick);  // No descriptor is left.
    if (caller && is_own_user(caller.get()))
      send_hello(caller.get(), {.sender = passed.size()}, passed);
  }
}

}  // namespace mesh
