#include "torch/gpu_streams.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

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
