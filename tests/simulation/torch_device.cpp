// The simulated GPU as a device of torch's. Copies and fills are asynchronous, and memory is freed
// in the order of the stream that allocated it, as on CUDA. Other operations wait for the current
// stream, and run on the CPU.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <thread>

#include "simulation.h"

namespace {

using namespace sim;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr int kMostGpus = 8;

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kMostGpus];

struct InContext {
  explicit InContext(int ordinal) { cuCtxPushCurrent_v2(context_of(ordinal)); }
  ~InContext() {
    cu::Context left;
    cuCtxPopCurrent_v2(&left);
  }
};

c10::Device device_at(int index) {
  return {kType, index < 0 ? current_device : static_cast<c10::DeviceIndex>(index)};
}

// Ids are no handles, so that a cast of one fails.
cu::Stream handle_of(c10::StreamId id) {
  return reinterpret_cast<cu::Stream>(id ? id ^ 0x5555 : 0);
}

c10::Stream stream_on(c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, device_at(device.index()),
                     current_streams[device_at(device.index()).index()]);
}

void enqueue_on(c10::Stream stream, std::function<void()> work) {
  const InContext context(stream.device_index());
  enqueue(handle_of(stream.id()), std::move(work));
}

struct Allocation {
  cu::Pointer address;
  c10::Stream stream;
  std::vector<c10::Stream> also_used_on;
};

void free_allocation(void* erased) {
  const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(erased));
  const InContext context(allocation->stream.device_index());
  // torch keeps a graph's memory for its replays.
  if (is_capturing(handle_of(allocation->stream.id())) ||
      is_capturing(handle_of(current_streams[allocation->stream.device_index()])))
    return;
  for (const c10::Stream other : allocation->also_used_on) {
    const InContext same(other.device_index());
    cuStreamSynchronize(handle_of(other.id()));
  }
  cuMemFreeAsync(allocation->address, handle_of(allocation->stream.id()));
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, device_at(-1)};
    const InContext context(current_device);
    auto* allocation = new Allocation{allocate_unlimited(bytes), stream_on(device_at(-1)), {}};
    return {reinterpret_cast<void*>(allocation->address), allocation, free_allocation,
            device_at(-1)};
  }
  void copy_data(void*, const void*, size_t) const override {
    violation("copy_data is not simulated");
  }
} allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device device) const override {
    return device_at(std::exchange(current_device, device.index()));
  }
  c10::Device getDevice() const override { return device_at(-1); }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(cards().size());
  }
  c10::Stream getStream(c10::Device device) const override { return stream_on(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    const InContext context(device_at(device.index()).index());
    cu::Stream stream;
    cuStreamCreate(&stream, cu::kNonBlockingStream);
    return c10::Stream(c10::Stream::UNSAFE, device_at(device.index()),
                       reinterpret_cast<c10::StreamId>(stream) ^ 0x5555);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    static std::mutex mutex;
    static std::map<int, std::vector<c10::Stream>> pools;
    static size_t next = 0;
    const std::lock_guard lock(mutex);
    auto& pool = pools[device.index()];
    return pool.size() < 32 ? pool.emplace_back(getNewStream(device, 0))
                            : pool[next++ % pool.size()];
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = stream_on(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return handle_of(stream.id());
  }
  bool queryStream(const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    return is_idle(handle_of(stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    cuStreamSynchronize(handle_of(stream.id()));
  }
  void synchronizeDevice(const c10::DeviceIndex) const override { synchronize_device(); }
  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex,
              const c10::EventFlag) const override {
    const InContext context(stream.device_index());
    if (!*event) cuEventCreate(reinterpret_cast<cu::Event*>(event), 0);
    cuEventRecord(static_cast<cu::Event>(*event), handle_of(stream.id()));
  }
  void block(void* event, const c10::Stream& stream) const override {
    const InContext context(stream.device_index());
    if (event) cuStreamWaitEvent(handle_of(stream.id()), static_cast<cu::Event>(event), 0);
  }
  bool queryEvent(void* event) const override {
    return !event || cuEventQuery(static_cast<cu::Event>(event)) == 0;
  }
  void synchronizeEvent(void* event) const override {
    while (!queryEvent(event)) nap();
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    cuEventDestroy_v2(static_cast<cu::Event>(event));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    if (auto* allocation = data.cast_context<Allocation>(free_allocation))
      allocation->also_used_on.push_back(stream);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Device getDeviceFromPtr(void*) const override { return device_at(-1); }
};

[[maybe_unused]] const bool registered =
    (c10::SetAllocator(kType, &allocator), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// Makes a CPU tensor over the same memory, when the stream gets there. It keeps nothing alive.
std::function<at::Tensor()> later(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return [copy = tensor.detach().clone()] { return copy; };
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return [bytes, data = tensor.const_data_ptr(), sizes = tensor.sizes().vec(),
          strides = tensor.strides().vec(), type = tensor.scalar_type(), conj = tensor.is_conj(),
          neg = tensor.is_neg()] {
    at::Tensor alias = at::from_blob(resolve(data, bytes), sizes, strides, at::TensorOptions(type));
    alias._set_conj(conj), alias._set_neg(neg);
    return alias;
  };
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  if (to.numel() == 0) return to;
  if (to.is_cpu()) {
    stream_on(from.device()).synchronize();
    return to.copy_(later(from)());
  }
  enqueue_on(stream_on(to.device()), [from = later(from), to = later(to)] { to().copy_(from()); });
  return to;
}

void set_layout(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                int64_t offset) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  strides.data() ? impl.set_sizes_and_strides(sizes, strides) : impl.set_sizes_contiguous(sizes);
  const size_t bytes =
      at::detail::computeStorageNbytes(impl.sizes(), impl.strides(), impl.itemsize(), offset);
  if (bytes <= tensor.storage().nbytes()) return;
  const c10::DeviceGuard guard(tensor.device());
  tensor.storage().set_data_ptr_noswap(allocator.allocate(bytes));
  tensor.storage().set_nbytes(bytes);
}

at::Tensor make_empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type,
                      std::optional<at::Layout>, std::optional<at::Device> device,
                      std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device_at(device->index()));
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor make_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::optional<at::ScalarType> type, std::optional<at::Layout>,
                        std::optional<at::Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(device_at(device->index()));
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(type));
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) set_layout(tensor, sizes, {}, tensor.storage_offset());
  return tensor;
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  set_layout(tensor, sizes, strides, offset);
  return tensor;
}

at::Tensor& fill(at::Tensor& tensor, const at::Scalar& value) {
  if (tensor.numel() != 0)
    enqueue_on(stream_on(tensor.device()), [to = later(tensor), value] { to().fill_(value); });
  return tensor;
}

void on_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  at::native::cpu_fallback(operation, stack);
}

}  // namespace

extern "C" {

void sim_set_device(int ordinal) { current_device = static_cast<c10::DeviceIndex>(ordinal); }
int sim_current_device() { return current_device; }
void* sim_current_stream() { return handle_of(stream_on(device_at(-1)).id()); }

// Makes CUDA's per-thread default stream the current one, or else the legacy one.
void sim_use_per_thread_stream(bool on) { current_streams[current_device] = on ? 2 ^ 0x5555 : 0; }

// Keeps the current stream busy.
void sim_sleep(double seconds) {
  enqueue_on(stream_on(device_at(-1)),
             [=] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
}

}  // extern "C"

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("fill_.Scalar", fill);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

// Or these fallbacks would resolve the lazy bits by a copy, and so call themselves.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
