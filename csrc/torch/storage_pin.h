#pragma once

// A reference to a storage does not keep its memory: resize_() and share_memory_() give the storage
// new memory and free the old. These classes make that safe while a call of mesh is under way.

#include <c10/core/Storage.h>

#include <memory>

namespace mesh {

// Keeps the memory that a storage has now for as long as this lives.
//
// Ordinary host memory may still be moved, and is then freed once the last pin has gone. For shared
// and GPU memory torch must find its own deleter, so those storages refuse to be resized instead.
class StoragePin {
 public:
  // It does nothing if this pins a storage already.
  void pin(const c10::Storage& storage);
  // For a GPU's storage: it refuses to be resized until the returned object is dropped.
  std::shared_ptr<void> take_resize_lock() { return std::move(hold_); }

 private:
  std::shared_ptr<void> hold_;
};

// Remembers where an output's memory was, to tell later whether the result went into it.
class OutputPlace {
 public:
  OutputPlace(const c10::Storage& storage, const void* data, const char* name)
      : storage_(storage.getWeakStorageImpl()), data_(data), name_(name) {}

  // Throws if the storage still exists, and has other memory by now.
  void require_unmoved() const;

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const void* data_;
  const char* name_;
};

[[noreturn]] void fail_moved(const char* name);

}  // namespace mesh
