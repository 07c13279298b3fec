#include "torch/gpu_streams.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <list>

#include "device/cuda/device.h"

namespace mesh {
namespace {

c10::DeviceType gpu_type = c10::DeviceType::CUDA;

}  // namespace

void set_gpu_type(c10::DeviceType type) { gpu_type = type; }
bool is_gpu(c10::Device device) { return device.type() == gpu_type; }
c10::Device gpu_device(int ordinal) { return {gpu_type, static_cast<c10::DeviceIndex>(ordinal)}; }

c10::Stream current_stream(int ordinal) {
  return c10::impl::VirtualGuardImpl(gpu_type).getStream(gpu_device(ordinal));
}

void require_not_capturing(int ordinal, const char* what) {
  if (ordinal == kOnHost || !Gpu::of(ordinal).is_capturing(*current_side(ordinal))) return;
  fail(Failure::other, what,
       " cannot be captured in a CUDA graph, because the hosts take part in it. Collectives over "
       "NCCL can");
}

std::shared_ptr<const c10::Stream> side_stream(int ordinal, StreamUser user) {
  constexpr size_t kStreamsInTorchsPool = 32;
  struct Assignment {
    StreamUser user;
    std::shared_ptr<const c10::Stream> stream;
  };
  static std::mutex mutex;
  static auto& all = *new std::map<int, std::list<Assignment>>;
  const std::lock_guard lock(mutex);
  std::list<Assignment>& by_age = all[ordinal];
  auto found = std::ranges::find(by_age, user, &Assignment::user);
  if (found == by_age.end() && by_age.size() < kStreamsInTorchsPool) {
    const c10::Stream stream =
        c10::impl::VirtualGuardImpl(gpu_type).getStreamFromGlobalPool(gpu_device(ordinal), true);
    found = by_age.insert(found, {user, std::make_shared<const c10::Stream>(stream)});
  } else if (found == by_age.end()) {
    found =
        std::ranges::min_element(by_age, {}, [](auto& held) { return held.stream.use_count(); });
    found->user = user;
  }
  by_age.splice(by_age.end(), by_age, found);
  return found->stream;
}

void copy_on(int ordinal, Block to, Block from) {
  if (ordinal == kOnHost) return copy_bytes(to.data(), from.data(), from.size());
  Gpu::of(ordinal).copy(to, from, *current_side(ordinal));
}

Spare::Spare(int ordinal, size_t bytes) {
  if (ordinal == kOnHost) {
    on_host_ = Bytes(bytes);
    block_ = on_host_.block();
    return;
  }
  on_gpu_ = at::empty({static_cast<int64_t>(bytes)},
                      at::TensorOptions(at::kByte).device(gpu_device(ordinal)))
                .storage();
  block_ = {static_cast<std::byte*>(on_gpu_.mutable_data()), bytes};
}

}  // namespace mesh
