#include "device/cuda/device.h"

#include <map>
#include <utility>

namespace mesh {

using cu::Driver;

Gpu& Gpu::of(int ordinal) {
  // Never destroyed: the driver may be gone by the time that static destructors run.
  static auto& all = *new std::map<int, Gpu*>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = all[ordinal];
  if (!gpu) gpu = new Gpu(ordinal);
  return *gpu;
}

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  int device;
  cu::check(cu::driver().cuDeviceGet(&device, ordinal), "find the GPU");
  cu::check(cu::driver().cuDeviceGetUuid_v2(&uuid_, device), "identify the GPU");
  cu::check(cu::driver().cuDevicePrimaryCtxRetain(&context_, device), "open the GPU");
  free_ = new_stream();
  // The default pool gives everything back at each synchronisation, and is slow to grow again.
  const cu::PoolProperties properties{.device = device};
  uint64_t kept_bytes = 32 << 20;
  call("create a memory pool", &Driver::cuMemPoolCreate, &pool_, &properties);
  call("set up a memory pool", &Driver::cuMemPoolSetAttribute, pool_, cu::kReleaseThreshold,
       &kept_bytes);
  // Or the driver could make the free stream wait for a user's, to reuse what was freed there.
  int is_allowed = 0;
  call("set up a memory pool", &Driver::cuMemPoolSetAttribute, pool_, cu::kReuseByWaiting,
       &is_allowed);
}

Block Gpu::allocate(size_t bytes) const {
  cu::Pointer address;
  call("buffer a message on the GPU", &Driver::cuMemAllocFromPoolAsync, &address, bytes, pool_,
       free_);
  return block_at(address, bytes);
}

GpuStream Gpu::new_stream() const {
  GpuStream stream;
  call("create a stream", &Driver::cuStreamCreate, &stream, cu::kNonBlockingStream);
  return stream;
}

GpuStream Gpu::stream_for(int peer, Purpose purpose) {
  std::unique_lock lock(mutex_);
  if (const auto found = streams_.find({peer, purpose}); found != streams_.end())
    return found->second;
  lock.unlock();
  const GpuStream made = new_stream();
  lock.lock();
  return streams_.try_emplace({peer, purpose}, made).first->second;
}

void Gpu::copy(Block to, Block from, GpuStream stream) const {
  if (from.empty() || to.data() == from.data()) return;
  call("copy on the GPU", &Driver::cuMemcpyDtoDAsync, address_of(to), address_of(from), from.size(),
       stream);
}

void Gpu::upload(Block to, Block from, GpuStream stream) const {
  call("copy to the GPU", &Driver::cuMemcpyHtoDAsync, address_of(to), from.data(), from.size(),
       stream);
  synchronize(stream);
}

void Gpu::download(Block to, Block from, GpuStream stream) const {
  call("copy from the GPU", &Driver::cuMemcpyDtoHAsync, to.data(), address_of(from), from.size(),
       stream);
  synchronize(stream);
}

void Gpu::synchronize(GpuStream stream) const {
  call("wait for a stream", &Driver::cuStreamSynchronize, stream);
}

void Gpu::order(GpuStream follower, GpuStream leader) {
  if (follower == leader) return;
  GpuEvent event(*this);
  event.record(leader);
  event.hold_up(follower);
}

bool Gpu::is_capturing(GpuStream stream) const {
  int status;
  call("inspect a stream", &Driver::cuStreamIsCapturing, stream, &status);
  return status != cu::kNotCapturing;
}

void Gpu::retire(std::shared_ptr<void> thing, std::function<bool()> is_idle) {
  const std::lock_guard lock(mutex_);
  retired_.emplace_back(std::move(thing), std::move(is_idle));
}

void Gpu::free_retired() {
  std::unique_lock lock(mutex_);
  auto candidates = std::exchange(retired_, {});
  lock.unlock();
  for (auto& [thing, is_idle] : candidates) {
    if (!is_idle()) retire(std::move(thing), std::move(is_idle));
  }
}

GpuEvent::GpuEvent(Gpu& gpu) : gpu_(gpu) {
  if (const std::lock_guard lock(gpu.mutex_); !gpu.spare_events_.empty()) {
    event_ = gpu.spare_events_.back();
    gpu.spare_events_.pop_back();
    return;
  }
  gpu.call("create an event", &Driver::cuEventCreate, &event_, cu::kEventWithoutTiming);
}

GpuEvent::~GpuEvent() {
  constexpr size_t kMostSpare = 1024;
  if (const std::lock_guard lock(gpu_.mutex_); gpu_.spare_events_.size() < kMostSpare) {
    gpu_.spare_events_.push_back(event_);
    return;
  }
  gpu_.attempt(&Driver::cuEventDestroy, event_);
}

void GpuEvent::record(GpuStream stream) {
  gpu_.call("record an event", &Driver::cuEventRecord, event_, stream);
  is_recorded_.store(true);
}

void GpuEvent::hold_up(GpuStream stream) const {
  if (is_recorded_.load())
    gpu_.call("wait for an event", &Driver::cuStreamWaitEvent, stream, event_, 0u);
}

bool GpuEvent::done() const {
  const cu::Result result = query();
  if (result != cu::kNotReady) cu::check(result, "finish work on the GPU");
  return result == cu::kSuccess;
}

}  // namespace mesh
