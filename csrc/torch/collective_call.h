#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include "torch/gpu_work.h"
#include "torch/python_caller.h"

namespace mesh {

using Arrays = c10::SmallVector<Array, 8>;

// Checks a collective's arguments and turns them into blocks. Call one of the named methods, once.
// Roots are indices into the group.
class CollectiveCall final : public TensorProcedure {
 public:
  explicit CollectiveCall(const Group& group, Pinning pinning = Pinning::now)
      : members_(group.size()), me_(group.me), pinning_(pinning) {}
  CollectiveCall(const CollectiveCall&) = delete;

  // If the rank has used its GPU, this first waits for what the current stream has so far.
  void barrier(Engine& engine);
  void broadcast(Array tensor, int root);
  void all_reduce(Array tensor, Reduction reduction);
  void reduce(Array tensor, int root, Reduction reduction);
  void all_gather(const Arrays& outputs, Array input);
  void all_gather_single(Array output, Array input);
  void gather(Array input, const Arrays& outputs, int root);
  void scatter(Array output, const Arrays& inputs, int root);
  void reduce_scatter(Array output, const Arrays& inputs, Reduction reduction);
  void reduce_scatter_single(Array output, Array input, Reduction reduction);
  void all_to_all(const Arrays& outputs, const Arrays& inputs);
  // No splits means equal ones.
  void all_to_all_single(Array output, Array input, c10::IntArrayRef output_splits,
                         c10::IntArrayRef input_splits);

  // Makes this call differ from one that is followed by another number of calls in its batch.
  void mark_followers(size_t count) { collective_.signature.digest += count; }

  void mark_purpose(Purpose purpose, int root = -1, uint64_t detail = 0) {
    collective_.signature.purpose = purpose;
    if (root >= 0) collective_.signature.root = root;
    collective_.signature.digest += detail;
  }

  Signature signature() const override { return collective_.signature; }
  void perform(Steps& steps) override;
  // What perform() does before and after the collective.
  const Collective& prepare();
  void deliver_outputs();
  bool only_enqueues() const override { return true; }
  int gpu() const override { return operands_.empty() ? kOnHost : operands_[0].gpu(); }
  void for_each_operand(const std::function<void(Operand&)>& visit) override {
    for (Operand& operand : operands_) visit(operand);
  }
  // A blocking call ends with this.
  void require_unmoved() const {
    for (const Operand& operand : operands_) operand.require_unmoved();
  }

 private:
  using Blocks = c10::SmallVector<Block, 8>;

  const Operand& add(Array array, Use use, const char* name);
  void add_list(Blocks& blocks, const Arrays& arrays, Use use, const char* name);
  void add_root_list(Blocks& blocks, const Arrays& arrays, Use use, const char* name, int root,
                     Block like);
  void add_parts(Blocks& blocks, Block whole, const char* whole_name, Block part,
                 const char* part_name);
  void add_splits(Blocks& blocks, const Operand& whole, c10::IntArrayRef splits, const char* name);
  void require_size(Block block, const char* name, Block like, const char* like_name) const;
  void require_distinct_outputs(size_t first) const;
  void seal(Kind kind, int root = -1, Reduction reduction = Reduction::none);

  const int members_;
  const int me_;
  const Pinning pinning_;
  c10::SmallVector<Operand, 2> operands_;
  Blocks inputs_, outputs_;
  std::vector<Block> overlapped_inputs_;  // Copied into `snapshot_`, since outputs overlap them.
  Spare snapshot_;
  std::unique_ptr<GpuEvent> awaited_work_;
  bool in_one_buffer_ = false;
  Collective collective_{};
};

// Runs the collective that `describe_call` sets up, or starts it and returns its work.
template <class Describe>
std::shared_ptr<Work> perform(Communicator& communicator, PythonCaller& caller, bool asynchronous,
                              Describe describe_call) {
  if (asynchronous) {
    auto call = std::make_unique<CollectiveCall>(communicator.group());
    describe_call(*call);
    return start_procedure(communicator, caller, std::move(call));
  }
  CollectiveCall call(communicator.group(), Pinning::by_caller);
  describe_call(call);
  const auto pin = [&] { call.for_each_operand(&Operand::pin); };
  caller.before_release = pin;
  communicator.run(caller, call);
  caller.before_release.reset();
  call.require_unmoved();
  return nullptr;
}

// all_reduce of a sparse COO tensor, in place.
std::unique_ptr<TensorProcedure> make_sparse_all_reduce(const at::TensorBase& tensor,
                                                        Reduction reduction);

}  // namespace mesh
