#include "device/cuda/device_memory.h"

#include <random>

#include "memory/arena.h"

namespace mesh {
namespace {

constexpr size_t kTokenRoom = 256;
// A handle names a whole block of the driver's, which packs smaller allocations together.
constexpr size_t kDriverBlock = 2 << 20;

// Allocated and freed in the order of a stream, so neither waits for the GPU.
class StreamOrderedBuffer final : public GpuBuffer {
 public:
  StreamOrderedBuffer(Gpu& gpu, size_t bytes)
      : gpu_(gpu), latest_(gpu.free_stream()), block_(gpu.allocate(bytes)) {}
  ~StreamOrderedBuffer() override {
    gpu_.attempt(&cu::Driver::cuMemFreeAsync, address_of(block_), latest_);
  }

  Block block() const override { return block_; }
  void copy_from(Block from, Side side) override {
    side ? gpu_.copy(block_, from, use(*side)) : gpu_.upload(block_, from, latest_);
  }
  void copy_to(Block to, Side side) override {
    side ? gpu_.copy(to, block_, use(*side)) : gpu_.download(to, block_, latest_);
  }
  GpuStream stream_from(int peer) override {
    return use(gpu_.stream_for(peer, Gpu::Purpose::buffered_receive));
  }
  GpuStream stream_to(int peer) override {
    return use(gpu_.stream_for(peer, Gpu::Purpose::buffered_send));
  }

 private:
  GpuStream use(GpuStream stream) {
    gpu_.order(stream, latest_);
    return latest_ = stream;
  }

  Gpu& gpu_;
  GpuStream latest_;
  Block block_;
};

class PinnedDownload final : public GpuDownload {
 public:
  PinnedDownload(Gpu& gpu, size_t bytes)
      : gpu_(gpu), landing_(std::make_shared<Landing>(gpu, bytes)) {}
  ~PinnedDownload() override {
    gpu_.retire(landing_, [landing = landing_.get()] { return landing->copied.over(); });
  }

  Block fetch(uint64_t message, Block whole, size_t offset, GpuStream stream) override {
    if (!landing_->copied.done()) return {};
    if (message == message_ && offset - start_ < held_.size())
      return held_.subspan(offset - start_);
    const Block piece = clip(whole, offset, landing_->pages->block.size());
    held_ = landing_->pages->block.first(piece.size());
    message_ = message;
    start_ = offset;
    gpu_.call("copy from the GPU", &cu::Driver::cuMemcpyDtoHAsync, held_.data(), address_of(piece),
              piece.size(), stream);
    landing_->copied.record(stream);
    return {};
  }

 private:
  struct Landing {
    Landing(Gpu& gpu, size_t bytes)
        : pages(std::make_shared<Arena>("mesh-pinned")->allocate(round_up(bytes, kPage))),
          pinned(gpu, pages->block),
          copied(gpu) {}

    std::unique_ptr<Arena::Allocation> pages;
    Pinned pinned;
    GpuEvent copied;
  };

  Gpu& gpu_;
  std::shared_ptr<Landing> landing_;
  uint64_t message_ = 0;
  size_t start_ = 0;
  Block held_;
};

}  // namespace

DeviceMemory::DeviceMemory(Gpu& gpu, size_t bytes) : gpu_(gpu), bytes_(bytes) {
  const size_t total = round_up(kTokenRoom + bytes, kDriverBlock);
  gpu.call(concat("allocate ", total >> 20, " MiB of staging memory on the GPU").c_str(),
           &cu::Driver::cuMemAlloc, &base_, total);
}

Block DeviceMemory::block() const { return block_at(base_ + kTokenRoom, bytes_); }

MemoryTicket DeviceMemory::share() const {
  MemoryTicket ticket{{}, bytes_, uint64_t{std::random_device()()} << 32 | std::random_device()()};
  gpu_.call("share memory of the GPU", &cu::Driver::cuIpcGetMemHandle, &ticket.handle, base_);
  gpu_.upload(block_at(base_, sizeof ticket.token), bytes_of(ticket.token), gpu_.free_stream());
  return ticket;
}

PeerMemory::PeerMemory(Gpu& gpu, const MemoryTicket& ticket, const std::string& owner)
    : gpu_(gpu), bytes_(ticket.bytes) {
  bool opened = false;
  try {
    gpu.call("open it", &cu::Driver::cuIpcOpenMemHandle, &base_, ticket.handle,
             cu::kLazyPeerAccess);
    opened = true;
    // Some machines claim peer access and then deliver other bytes, so only a real read counts.
    uint64_t token = 0;
    gpu.download(bytes_of(token), block_at(base_, sizeof token), gpu.free_stream());
    if (token != ticket.token) fail(Failure::other, "a test read gave the wrong bytes");
  } catch (const Error& error) {
    if (opened) gpu.attempt(&cu::Driver::cuIpcCloseMemHandle, base_);
    fail(Failure::other, "this GPU has no peer access to the memory of ", owner, " (", error.what(),
         "). Keep all GPUs visible to every process; if they cannot reach each other, set "
         "MESH_CUDA_IPC=0");
  }
}

Block PeerMemory::block() const { return block_at(base_ + kTokenRoom, bytes_); }

Pinned::Pinned(Gpu& gpu, Block pages) : gpu_(gpu), pages_(pages) {
  gpu.call("pin host memory", &cu::Driver::cuMemHostRegister, pages.data(), pages.size(),
           cu::kRegisterPortable | cu::kRegisterMapped);
  const cu::Result result =
      gpu.attempt(&cu::Driver::cuMemHostGetDevicePointer, &on_gpu_, pages.data(), 0u);
  if (result != cu::kSuccess) gpu.attempt(&cu::Driver::cuMemHostUnregister, pages.data());
  cu::check(result, "map host memory for the GPU");
}

std::unique_ptr<GpuBuffer> make_gpu_buffer(Gpu& gpu, size_t bytes) {
  return std::make_unique<StreamOrderedBuffer>(gpu, bytes);
}

std::unique_ptr<GpuDownload> make_gpu_download(Gpu& gpu, size_t piece_bytes) {
  return std::make_unique<PinnedDownload>(gpu, piece_bytes);
}

}  // namespace mesh
