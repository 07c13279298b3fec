#pragma once

#include "collective/network/selector.h"
#include "collective/transfers.h"

namespace mesh {

// Memory that is kept between calls, so that they cause no page faults.
class Scratch {
 public:
  // The block of the previous call becomes invalid.
  Block take(size_t bytes) {
    if (memory_.size() < bytes) free(), memory_ = Bytes(bytes);
    return memory_.block().first(bytes);
  }
  void free() { memory_ = {}; }

 private:
  Bytes memory_;
};

// What the algorithms between hosts work with.
struct Network {
  explicit Network(GroupControl& control)
      : call{control},
        hosts(control.group(), control.progress().peers().world()),
        selector(hosts, control.settings().tuning) {}

  RunningCall call;
  const HostMap hosts;
  const Selector selector;
  Scratch scratch;
};

// Carries out a call's reduction in several steps. Only the last one divides, for avg.
class StepReducer {
 public:
  StepReducer() = default;
  StepReducer(const Collective& call, int members)
      : last_(call.kernel),
        earlier_(call.signature.reduction == Reduction::avg
                     ? require_kernel(call.signature.dtype, Reduction::sum)
                     : call.kernel),
        element_bytes_(size_of(call.signature.dtype)),
        divisor_(call.divisor_for(members)) {}

  // The target may be one of the sources.
  void operator()(std::span<const std::byte* const> sources, Block target, bool is_last) const {
    std::byte* const data = target.data();
    (is_last ? last_ : earlier_)({&data, 1, sources.data(), static_cast<int>(sources.size()),
                                  target.size() / element_bytes_, divisor_});
  }

 private:
  ReduceKernel last_ = nullptr, earlier_ = nullptr;
  size_t element_bytes_ = 1;
  int divisor_ = 1;
};

}  // namespace mesh
