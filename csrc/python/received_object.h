#pragma once

#include <atomic>

#include "python/bindings.h"

namespace mesh {

// The message of an object. Its large tensors and arrays go on living in it, so they are not copied
// again. Each gives its own pages back when it dies, so that one does not keep all the rest alive.
class ReceivedObject {
 public:
  explicit ReceivedObject(Bytes bytes) { memory_->bytes = std::move(bytes); }

  Block block() const { return memory_->bytes.block(); }
  // A tensor of bytes that shares this range, and can be resized like any other.
  py::object view(size_t offset, size_t bytes) const;
  // Call this once the object has been unpacked. From then on, the views own the memory.
  void hand_over();
  // The message, whole, for another receive.
  Bytes take_back();

 private:
  struct Memory {
    Bytes bytes;
    std::atomic<bool> is_handed_over{false};
  };

  std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();
};

}  // namespace mesh
