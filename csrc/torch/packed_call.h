#pragma once

#include "comm/communicator.h"
#include "torch/operand.h"

namespace mesh {

// One all_reduce or broadcast for several tensors, which are laid end to end in `room`.
// A single tensor is used where it lies.
class PackedCall final : public Procedure {
 public:
  PackedCall(Signature signature, std::vector<Operand> operands,
             std::shared_ptr<Arena::Allocation> room, int divisor = 0)
      : signature_(signature),
        operands_(std::move(operands)),
        room_(std::move(room)),
        divisor_(divisor) {
    for (const Operand& operand : operands_) bytes_ += operand.block().size();
    signature_.count = bytes_ / size_of(signature.dtype);
  }

  Signature signature() const override { return signature_; }

  void perform(Steps& steps) override {
    const bool is_root = signature_.root == steps.group().me;
    const bool gives = signature_.kind == Kind::all_reduce || is_root;
    const bool packs = operands_.size() > 1;
    const Block data = packs ? room_->block.first(bytes_) : operands_[0].block();
    if (gives) {
      for_each_part(data, [&](Operand& operand, std::byte* part) {
        operand.gather_inputs();
        if (packs) copy_bytes(part, operand.block().data(), operand.block().size());
      });
    }
    Collective call =
        make_collective(signature_, {&data, gives}, {&data, !is_root}, steps.group().me);
    call.divisor = divisor_;
    steps.run(call);
    if (is_root) return;
    for_each_part(data, [&](Operand& operand, std::byte* part) {
      if (packs) copy_bytes(operand.block().data(), part, operand.block().size());
      operand.scatter_outputs();
    });
  }

 private:
  template <class Visit>
  void for_each_part(Block data, Visit visit) {
    std::byte* part = data.data();
    for (Operand& operand : operands_) visit(operand, part), part += operand.block().size();
  }

  Signature signature_;
  std::vector<Operand> operands_;
  std::shared_ptr<Arena::Allocation> room_;
  int divisor_;
  size_t bytes_ = 0;
};

}  // namespace mesh
