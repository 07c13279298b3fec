#pragma once

// torch's side of the GPU. It goes through torch's device-neutral interfaces, so that the same
// source compiles against a torch without CUDA.

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include "p2p/gpu.h"

namespace mesh {

// The tests' simulated GPU is a device type of its own.
void set_gpu_type(c10::DeviceType type);
bool is_gpu(c10::Device device);
c10::Device gpu_device(int ordinal);

c10::Stream current_stream(int ordinal);
inline GpuStream handle_of(c10::Stream stream) {
  return static_cast<GpuStream>(stream.native_handle());
}
inline Side current_side(int ordinal) {
  return ordinal == kOnHost ? Side() : handle_of(current_stream(ordinal));
}

// Throws if the current stream is being captured in a CUDA graph. `what` names the operation.
void require_not_capturing(int ordinal, const char* what);

// The stream of a group's asynchronous collectives, or of the messages to or from one peer. It is
// not given to another user while the pointer is held, unless torch has no further stream.
struct StreamUser {
  enum Kind { group, sends, receives } kind;
  uint64_t id;
  bool operator==(const StreamUser&) const = default;
};
std::shared_ptr<const c10::Stream> side_stream(int ordinal, StreamUser user);

// On the host, or on a GPU in the order of its current stream.
void copy_on(int ordinal, Block to, Block from);

// Uninitialised memory for the length of a call, on the host or from torch's allocator for a GPU.
class Spare {
 public:
  Spare() = default;
  Spare(int ordinal, size_t bytes);

  Block block() const { return block_; }

 private:
  Bytes on_host_;
  c10::Storage on_gpu_;
  Block block_;
};

}  // namespace mesh
