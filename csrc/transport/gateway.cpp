#include "transport/gateway.h"

#include <sys/eventfd.h>

#include "base/threads.h"

namespace mesh {

Gateway::Gateway(Descriptor listener, const Key& key)
    : endpoint_(std::make_shared<Endpoint>(Endpoint::Options{.name = "mesh-gateway",
                                                             .id = 0,
                                                             .key = key,
                                                             .local_ring_bytes = 0,
                                                             .remote_ring_bytes = 0,
                                                             .forwards = true},
                                           nullptr)),
      stop_(eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) fail_system("open a gateway");
  endpoint_->listen(std::move(listener));
  thread_ = start_thread("mesh-gateway", [this] {
    while (!endpoint_->await(stop_.get())) endpoint_->poll(0s);
    endpoint_->stop_listening();
  });
}

void Gateway::close() {
  if (!thread_.joinable()) return;
  // A forked child has no such thread to join.
  if (endpoint_->inherited()) return void(new std::thread(std::move(thread_)));
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

}  // namespace mesh
