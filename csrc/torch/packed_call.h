#pragma once

#include "torch/gpu_work.h"

namespace mesh {

// One all_reduce or broadcast for several tensors, which are laid end to end: in `room`, or on
// their GPU. A single tensor is used where it lies.
class PackedCall final : public TensorProcedure {
 public:
  PackedCall(Signature signature, std::vector<Operand> operands,
             std::shared_ptr<Arena::Allocation> room, int divisor = 0)
      : signature_(signature),
        operands_(std::move(operands)),
        room_(std::move(room)),
        divisor_(divisor) {
    for (const Operand& operand : operands_) bytes_ += operand.block().size();
    signature_.count = bytes_ / size_of(signature.dtype);
    signature_.on_gpu = gpu() != kOnHost;
    if (signature_.on_gpu && operands_.size() > 1) room_on_gpu_ = Spare(gpu(), bytes_);
  }

  Signature signature() const override { return signature_; }

  int gpu() const override { return operands_[0].gpu(); }

  void perform(Steps& steps) override {
    const bool is_root = signature_.root == steps.group().me;
    const bool gives = signature_.kind == Kind::all_reduce || is_root;
    const bool packs = operands_.size() > 1;
    const Block data = !packs              ? operands_[0].block()
                       : signature_.on_gpu ? room_on_gpu_.block()
                                           : room_->block.first(bytes_);
    if (gives) {
      for_each_part(data, [&](Operand& operand, Block part) {
        operand.gather_inputs();
        if (packs) copy_on(gpu(), part, operand.block());
      });
    }
    Collective call =
        make_collective(signature_, {&data, gives}, {&data, !is_root}, steps.group().me);
    call.divisor = divisor_;
    call.stream = current_side(gpu()).value_or(nullptr);
    steps.run(call);
    if (is_root) return;
    for_each_part(data, [&](Operand& operand, Block part) {
      if (packs) copy_on(gpu(), operand.block(), part);
      operand.scatter_outputs();
    });
  }

 private:
  template <class Visit>
  void for_each_part(Block data, Visit visit) {
    for (Operand& operand : operands_) {
      visit(operand, data.first(operand.block().size()));
      data = data.subspan(operand.block().size());
    }
  }

  Signature signature_;
  std::vector<Operand> operands_;
  std::shared_ptr<Arena::Allocation> room_;
  Spare room_on_gpu_;
  int divisor_;
  size_t bytes_ = 0;
};

}  // namespace mesh
