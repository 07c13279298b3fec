#include "rdma/window.h"

#include "base/error.h"

namespace mesh {

std::string Window::call(std::string_view, std::shared_ptr<void>&) {
  fail(Failure::other, "this buffer can only be read and written");
}

void MemoryWindow::require_current() const {
  if (has_moved_ && has_moved_()) {
    fail(Failure::other,
         "the buffer's tensor has other memory by now, as after resize_() or share_memory_(); its "
         "owner must make a new RDMABuffer");
  }
}

}  // namespace mesh
