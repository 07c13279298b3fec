#include "torch/storage_pin.h"

#include <c10/core/impl/COW.h>
#include <libshm.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "base/error.h"

namespace mesh {
namespace {

// A host allocation that has been pinned at least once. Its storage and its pins share it.
struct HostAllocation {
  HostAllocation(void* context, c10::DeleterFnPtr deleter) : context(context), deleter(deleter) {}
  HostAllocation(const HostAllocation&) = delete;
  ~HostAllocation() { deleter(context); }

  void* const context;
  const c10::DeleterFnPtr deleter;
};

struct PinTable {
  PinTable() { pthread_atfork(lock, unlock, unlock); }

  // A forked child frees tensors too, so it must not inherit the mutex in a locked state.
  static void lock();
  static void unlock();

  std::mutex mutex;
  // The storages' own references, by the context that their deleter gets.
  std::unordered_multimap<void*, std::shared_ptr<HostAllocation>> allocations;
  std::unordered_map<c10::StorageImpl*, size_t> resize_locks;
};
// It is never destroyed, because tensors are freed during exit too.
PinTable& pins = *new PinTable;

void PinTable::lock() { pins.mutex.lock(); }
void PinTable::unlock() { pins.mutex.unlock(); }

void drop_storage_reference(void* context) {
  std::unique_lock lock(pins.mutex);
  const auto dropped = pins.allocations.extract(context);
  lock.unlock();  // The real deleter may run Python code.
}

// Only the deleter is exchanged, since allocators find their blocks by the context. It is never
// put back, because that could race with a thread that is moving the storage.
std::shared_ptr<void> share_ownership(c10::DataPtr& data) {
  void* const context = data.get_context();
  if (!context) return nullptr;  // The storage does not own this memory.
  const std::lock_guard lock(pins.mutex);
  const c10::DeleterFnPtr deleter = data.get_deleter();
  if (deleter == drop_storage_reference) return pins.allocations.find(context)->second;
  const auto entry =
      pins.allocations.emplace(context, std::make_shared<HostAllocation>(context, deleter));
  (void)data.compare_exchange_deleter(deleter, drop_storage_reference);
  return entry->second;
}

std::shared_ptr<void> lock_size(const c10::Storage& storage) {
  c10::StorageImpl* const impl = storage.unsafeGetStorageImpl();
  {
    const std::lock_guard lock(pins.mutex);
    if (!impl->resizable() && !pins.resize_locks.contains(impl)) return nullptr;
    ++pins.resize_locks[impl];
    impl->set_resizable(false);
  }
  return {impl, [storage](c10::StorageImpl* locked) {
            const std::lock_guard lock(pins.mutex);
            if (--pins.resize_locks[locked] != 0) return;
            pins.resize_locks.erase(locked);
            locked->set_resizable(true);
          }};
}

bool is_shared_memory(const c10::DataPtr& data) {
  return at::MapAllocator::fromDataPtr(data) || THManagedMapAllocator::fromDataPtr(data);
}

}  // namespace

void StoragePin::pin(const c10::Storage& storage) {
  if (hold_) return;
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  c10::DataPtr& data = impl._mutable_data_ptr_no_checks();
  if (!data.device().is_cpu()) {
    hold_ = lock_size(storage);
  } else if (data.get_deleter() == drop_storage_reference) [[likely]] {
    hold_ = share_ownership(data);
  } else if (c10::impl::cow::is_cow_data_ptr(data)) {
    hold_ = std::make_shared<c10::Storage>(c10::impl::cow::lazy_clone_storage(impl));
  } else if (is_shared_memory(data)) {
    impl.set_resizable(false);  // This is for good: torch documents that it cannot be resized.
  } else {
    hold_ = share_ownership(data);
  }
}

void OutputPlace::require_unmoved() const {
  const auto storage = storage_.lock();
  if (storage && storage->data() != data_) fail_moved(name_);
}

void fail_moved(const char* name) {
  fail(Failure::other, "the result may not be in '", name,
       "', because its storage was resized or moved while the call was under way, as by resize_(), "
       "share_memory_() or a multiprocessing queue. Wait for the call first");
}

}  // namespace mesh
