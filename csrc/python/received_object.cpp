#include "python/received_object.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

#include "python/arguments.h"

namespace mesh {

py::object ReceivedObject::view(size_t offset, size_t bytes) const {
  const Block range = clip(block(), offset, bytes);
  if (range.size() != bytes) fail(Failure::other, "an object's part lies outside its message");
  const auto release = [memory = memory_, range](void*) {
    if (memory->is_handed_over.load() && memory.use_count() > 1) release_whole_pages(range);
  };
  return wrap_tensor(at::for_blob(range.data(), static_cast<int64_t>(bytes))
                         .deleter(release)
                         .options(at::TensorOptions(at::kByte).device(c10::kCPU))
                         .allocator(c10::GetDefaultCPUAllocator())
                         .resizeable_storage()
                         .make_tensor());
}

void ReceivedObject::hand_over() {
  // The padding may be resident from an earlier use, and would stay so as long as any view lives.
  if (memory_.use_count() > 1) std::ranges::for_each(memory_->bytes.padding(), release_whole_pages);
  std::exchange(memory_, std::make_shared<Memory>())->is_handed_over.store(true);
}

Bytes ReceivedObject::take_back() {
  if (memory_.use_count() == 1) return std::move(memory_->bytes);
  // Code that ran while the object was being unpickled has kept a view.
  Bytes copy(block().size());
  copy_bytes(copy.data(), block().data(), copy.size());
  return copy;
}

}  // namespace mesh
