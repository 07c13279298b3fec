#pragma once

// The two ways in which the data of a small call rides in the first phase.

#include "collective/network/recursive_doubling.h"

namespace mesh {

// all_reduce and reduce. The partners of an exchange reduce the same two values in the same order,
// so all members get the same bits.
class PartialResult final : public Payload {
 public:
  explicit PartialResult(const HostMap& hosts) : hosts_(hosts) {}

  void begin(const Collective& call);
  size_t pack(const Hop& hop, Block room) override;
  void unpack(const Hop& hop, Block bytes) override;
  void deliver() override;

 private:
  void reduce_into(Block target, bool is_last);

  const HostMap& hosts_;
  const Collective* call_ = nullptr;
  StepReducer reducer_;
  // These are reduced only when they move on, so the last step writes straight into the output.
  std::vector<const std::byte*> sources_;
  bool is_final_ = false;
};

// All other calls. Each block is labelled with its sender and its receiver, and is stored and
// forwarded along the hypercube. That is a binomial tree for broadcast, gather and scatter, and
// for all_to_all it moves as much as Bruck's algorithm does.
class RoutedBlocks final : public Payload {
 public:
  explicit RoutedBlocks(const HostMap& hosts) : hosts_(hosts) {}

  // How large blocks may be, if so many must fit into one message.
  static size_t largest_block(size_t capacity, size_t blocks);

  // Blocks over the limit are left out.
  void begin(const Collective& call, size_t limit);
  size_t pack(const Hop& hop, Block room) override;
  void unpack(const Hop& hop, Block bytes) override;
  void deliver() override;

 private:
  static constexpr int kEveryone = -1;

  // Blocks are padded to a multiple of its size, which aligns them for every dtype.
  struct Label {
    int32_t from, to;  // Members.
    uint64_t bytes;
  };
  struct Held {
    Label label;
    const std::byte* data;
  };

  bool takes(const Hop& hop, const Label& label) const;

  const HostMap& hosts_;
  const Collective* call_ = nullptr;
  std::vector<Held> held_;
  std::vector<const std::byte*> sources_;
};

}  // namespace mesh
