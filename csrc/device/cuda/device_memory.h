#pragma once

#include "device/cuda/device.h"

namespace mesh {

// All that another process needs to open a DeviceMemory.
struct MemoryTicket {
  cu::IpcHandle handle;
  uint64_t bytes;
  uint64_t token;  // It lies in front of the contents.
};

// Memory of mesh's own. torch's cannot always be shared: not with expandable segments, for one.
class DeviceMemory {
 public:
  DeviceMemory(Gpu& gpu, size_t bytes);
  DeviceMemory(const DeviceMemory&) = delete;
  // Only after every process that opened it has closed it.
  ~DeviceMemory() { gpu_.attempt(&cu::Driver::cuMemFree, base_); }

  Block block() const;
  MemoryTicket share() const;

 private:
  Gpu& gpu_;
  const size_t bytes_;
  cu::Pointer base_;
};

// Another process's DeviceMemory.
class PeerMemory {
 public:
  // `owner` names that process, for errors.
  PeerMemory(Gpu& gpu, const MemoryTicket& ticket, const std::string& owner);
  PeerMemory(const PeerMemory&) = delete;
  ~PeerMemory() { gpu_.attempt(&cu::Driver::cuIpcCloseMemHandle, base_); }

  Block block() const;

 private:
  Gpu& gpu_;
  const size_t bytes_;
  cu::Pointer base_;
};

// Host memory that the GPU can reach, while this lives.
class Pinned {
 public:
  Pinned(Gpu& gpu, Block pages);
  Pinned(const Pinned&) = delete;
  ~Pinned() { gpu_.attempt(&cu::Driver::cuMemHostUnregister, pages_.data()); }

  cu::Pointer address_of(const void* inside) const {
    return on_gpu_ + (static_cast<const std::byte*>(inside) - pages_.data());
  }

 private:
  Gpu& gpu_;
  const Block pages_;
  cu::Pointer on_gpu_;
};

std::unique_ptr<GpuBuffer> make_gpu_buffer(Gpu& gpu, size_t bytes);
std::unique_ptr<GpuDownload> make_gpu_download(Gpu& gpu, size_t piece_bytes);

}  // namespace mesh
