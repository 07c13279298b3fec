#pragma once

#include <thread>

#include "transport/endpoint.h"

namespace mesh {

// One TCP port for all the Unix listeners of a host.
//
// A caller proves the key here, and names a listener in its hello. The gateway then passes the
// socket itself to that listener, and has no part in what follows. So a caller from another host
// queues for a process that is busy, starting or restarting, just as a local one does.
class Gateway {
 public:
  // Takes over the listening socket, and serves it on a thread of its own.
  Gateway(Descriptor listener, const Key& key);
  Gateway(const Gateway&) = delete;
  ~Gateway() { close(); }

  void close();

 private:
  const std::shared_ptr<Endpoint> endpoint_;
  const Descriptor stop_;
  std::thread thread_;
};

}  // namespace mesh
