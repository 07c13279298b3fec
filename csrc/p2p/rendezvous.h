#pragma once

#include "transport/frame.h"

namespace mesh {

// The payload of a `ready_to_send` frame.
struct ReadyToSend {
  static constexpr uint32_t kStreamed = ~uint32_t{0};
  static constexpr uint32_t kOnGpu = kStreamed - 1;  // Then `source` has the address of the pipe.

  bool is_direct() const { return copy < kOnGpu; }

  uint64_t id;
  // With an index into Ring::copies here, the receiver copies from `source` by itself.
  uint32_t copy;
  uint32_t gathered;  // Unless this is zero, `source` is a GatherList with so many entries.
  Location source;
};

// A peer has at most one eager message in transit, which is filed under this id.
inline constexpr uint64_t kEagerId = ~uint64_t{0};

}  // namespace mesh
