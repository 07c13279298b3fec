#pragma once

// The frames of one-sided access. As in MPI, the process that asks is the origin, and the one whose
// window is accessed is the target.
//
// A connection carries transfers in order, and FrameHeader::count numbers them.
//
//   origin: `message` with an RdmaRequest, `data` with the input, `finished`
//   target: `data` with the output, `message` with the outcome
//
// `finished` has the tag 1 if the origin has given up. The outcome's tag is 0, or else 1 more than
// a Failure, whose text is in the payload.

#include <cstdint>

namespace mesh {

struct ByteRange {
  uint64_t offset, bytes;

  uint64_t end() const { return offset + bytes; }
  bool operator==(const ByteRange&) const = default;
};

enum class RdmaVerb : uint64_t {
  get,  // The input lists ByteRanges, and the output has their bytes.
  put,  // The input goes to the front of the window.
  // For these two, the input is the MemoryTicket of a GPU buffer of the origin's.
  get_by_ipc,
  put_by_ipc,
  drop,
  call,  // See Window::call().
};

struct RdmaRequest {
  RdmaVerb verb;
  uint64_t window;
  uint64_t bytes = 0;  // For `put` and the verbs of CUDA IPC.
};

}  // namespace mesh
