#include "torch/collective_call.h"

#include "kernels/overlap.h"

namespace mesh {

void CollectiveCall::barrier(Engine& engine) {
  collective_ = {{Kind::barrier}};
  if (!engine.gpu().in_use()) return;
  Gpu& gpu = engine.gpu().gpu();
  require_not_capturing(gpu.ordinal(), "a barrier");
  awaited_work_ = std::make_unique<GpuEvent>(gpu);
  awaited_work_->record(*current_side(gpu.ordinal()));
}

void CollectiveCall::broadcast(Array tensor, int root) {
  const bool sends = root == me_;
  (sends ? inputs_ : outputs_)
      .push_back(add(tensor, sends ? Use::read : Use::write, "tensor").block());
  seal(Kind::broadcast, root);
}

void CollectiveCall::all_reduce(Array tensor, Reduction reduction) {
  inputs_.push_back(add(tensor, Use::update, "tensor").block());
  outputs_.push_back(inputs_[0]);
  seal(Kind::all_reduce, -1, reduction);
}

void CollectiveCall::reduce(Array tensor, int root, Reduction reduction) {
  inputs_.push_back(add(tensor, root == me_ ? Use::update : Use::read, "tensor").block());
  if (root == me_) outputs_.push_back(inputs_[0]);
  seal(Kind::reduce, root, reduction);
}

void CollectiveCall::all_gather(const Arrays& outputs, Array input) {
  inputs_.push_back(add(input, Use::read, "tensor").block());
  add_list(outputs_, outputs, Use::write, "tensor_list");
  require_size(outputs_[me_], "this rank's entry of tensor_list", inputs_[0], "tensor");
  seal(Kind::all_gather);
}

void CollectiveCall::all_gather_single(Array output, Array input) {
  inputs_.push_back(add(input, Use::read, "input_tensor").block());
  add_parts(outputs_, add(output, Use::write, "output_tensor").block(), "output_tensor", inputs_[0],
            "input_tensor");
  seal(Kind::all_gather);
}

void CollectiveCall::gather(Array input, const Arrays& outputs, int root) {
  inputs_.push_back(add(input, Use::read, "tensor").block());
  add_root_list(outputs_, outputs, Use::write, "gather_list", root, inputs_[0]);
  seal(Kind::gather, root);
}

void CollectiveCall::scatter(Array output, const Arrays& inputs, int root) {
  outputs_.push_back(add(output, Use::write, "tensor").block());
  add_root_list(inputs_, inputs, Use::read, "scatter_list", root, outputs_[0]);
  seal(Kind::scatter, root);
}

void CollectiveCall::reduce_scatter(Array output, const Arrays& inputs, Reduction reduction) {
  outputs_.push_back(add(output, Use::write, "output").block());
  add_list(inputs_, inputs, Use::read, "input_list");
  require_size(inputs_[me_], "this rank's entry of input_list", outputs_[0], "output");
  seal(Kind::reduce_scatter, -1, reduction);
}

void CollectiveCall::reduce_scatter_single(Array output, Array input, Reduction reduction) {
  outputs_.push_back(add(output, Use::write, "output").block());
  add_parts(inputs_, add(input, Use::read, "input").block(), "input", outputs_[0], "output");
  seal(Kind::reduce_scatter, -1, reduction);
}

void CollectiveCall::all_to_all(const Arrays& outputs, const Arrays& inputs) {
  add_list(inputs_, inputs, Use::read, "input_tensor_list");
  add_list(outputs_, outputs, Use::write, "output_tensor_list");
  seal(Kind::all_to_all);
}

void CollectiveCall::all_to_all_single(Array output, Array input, c10::IntArrayRef output_splits,
                                       c10::IntArrayRef input_splits) {
  add_splits(inputs_, add(input, Use::read, "input"), input_splits, "input");
  add_splits(outputs_, add(output, Use::write, "output"), output_splits, "output");
  seal(Kind::all_to_all);
}

const Operand& CollectiveCall::add(Array array, Use use, const char* name) {
  const Operand& added = operands_.emplace_back(array, use, name, pinning_);
  if (added.dtype() != operands_[0].dtype()) {
    fail(Failure::bad_value, "'", name, "' has the dtype ", name_of(added.dtype()),
         ", but the call's other tensors have ", name_of(operands_[0].dtype()));
  }
  if (added.gpu() != operands_[0].gpu())
    fail(Failure::bad_value, "'", name, "' is on another device than the call's other tensors");
  return added;
}

void CollectiveCall::add_list(Blocks& blocks, const Arrays& arrays, Use use, const char* name) {
  if (std::ssize(arrays) != members_) {
    fail(Failure::bad_value, "'", name, "' must have one tensor for each of the group's ", members_,
         " rank(s), but has ", arrays.size());
  }
  for (const Array& array : arrays) blocks.push_back(add(array, use, name).block());
  if (use != Use::read) require_distinct_outputs(operands_.size() - arrays.size());
}

void CollectiveCall::require_distinct_outputs(size_t first) const {
  // Comparing a few plain blocks pair by pair is far quicker than the general search.
  constexpr size_t kFew = 16;
  bool are_distinct = operands_.size() - first <= kFew;
  for (size_t a = first; a < operands_.size() && are_distinct; ++a) {
    are_distinct = !operands_[a].is_packed() && operands_[a].gpu() == kOnHost;
    for (size_t b = first; b < a; ++b)
      are_distinct &= !overlap(operands_[a].block(), operands_[b].block());
  }
  if (are_distinct) return;
  c10::SmallVector<Strided, 8> outputs;
  for (size_t i = first; i < operands_.size(); ++i) outputs.push_back(operands_[i].footprint());
  find_overlaps(
      {outputs.data(), outputs.size()}, [](size_t, size_t) { return true; },
      [&](size_t a, size_t b) {
        fail(Failure::bad_value, "entries ", a, " and ", b, " of '", operands_[first].name(),
             "' share memory, as in [tensor] * n, but each gets a result of its own");
      });
}

void CollectiveCall::add_root_list(Blocks& blocks, const Arrays& arrays, Use use, const char* name,
                                   int root, Block like) {
  if (root != me_) {
    if (!arrays.empty())
      fail(Failure::bad_value, "'", name, "' must be given only on the root rank");
    return;
  }
  add_list(blocks, arrays, use, name);
  for (const Block block : blocks) require_size(block, name, like, "tensor");
}

void CollectiveCall::add_parts(Blocks& blocks, Block whole, const char* whole_name, Block part,
                               const char* part_name) {
  if (whole.size() != part.size() * members_) {
    const size_t element = size_of(operands_[0].dtype());
    fail(Failure::bad_value, "'", whole_name, "' has ", whole.size() / element,
         " elements, but must have ", members_, " times the ", part.size() / element, " of '",
         part_name, "'");
  }
  in_one_buffer_ = true;
  for (int member = 0; member < members_; ++member)
    blocks.push_back(whole.subspan(member * part.size(), part.size()));
}

void CollectiveCall::add_splits(Blocks& blocks, const Operand& whole, c10::IntArrayRef splits,
                                const char* name) {
  const int64_t rows = whole.rows();
  if (splits.empty() && rows % members_ != 0) {
    fail(Failure::bad_value, "'", name, "' has ", rows, " rows, which ", members_,
         " ranks cannot share equally; give ", name, "_split_sizes");
  }
  if (!splits.empty()) {
    int64_t total = 0;
    bool valid = std::ssize(splits) == members_;
    for (const int64_t split : splits) {
      valid = valid && split >= 0 && split <= rows;
      if (valid) total += split;
    }
    if (!valid || total != rows) {
      fail(Failure::bad_value, name, "_split_sizes is ", splits, ", but must be ", members_,
           " sizes that add up to the ", rows, " rows of '", name, "'");
    }
  }
  const size_t row_bytes = rows == 0 ? 0 : whole.block().size() / rows;
  size_t offset = 0;
  for (int member = 0; member < members_; ++member) {
    blocks.push_back(whole.block().subspan(
        offset, (splits.empty() ? rows / members_ : splits[member]) * row_bytes));
    offset += blocks.back().size();
  }
}

void CollectiveCall::require_size(Block block, const char* name, Block like,
                                  const char* like_name) const {
  if (block.size() == like.size()) return;
  const size_t element = size_of(operands_[0].dtype());
  fail(Failure::bad_value, name, " has ", block.size() / element, " elements where '", like_name,
       "' has ", like.size() / element);
}

void CollectiveCall::seal(Kind kind, int root, Reduction reduction) {
  collective_ =
      make_collective({.kind = kind,
                       .dtype = operands_[0].dtype(),
                       .reduction = reduction,
                       .on_gpu = gpu() != kOnHost,
                       .root = root},
                      {inputs_.data(), inputs_.size()}, {outputs_.data(), outputs_.size()}, me_);
  collective_.in_one_buffer = in_one_buffer_;
  if (operands_.size() == 1 || !clobbers_inputs(collective_, me_)) return;
  overlapped_inputs_.assign(inputs_.begin(), inputs_.end());
  size_t bytes = 0;
  for (const Block input : inputs_) bytes += input.size();
  snapshot_ = Spare(gpu(), bytes);
  size_t offset = 0;
  for (Block& input : inputs_) {
    input = snapshot_.block().subspan(offset, input.size());
    offset += input.size();
  }
}

const Collective& CollectiveCall::prepare() {
  for (Operand& operand : operands_) operand.gather_inputs();
  for (size_t i = 0; i < overlapped_inputs_.size(); ++i)
    copy_on(gpu(), inputs_[i], overlapped_inputs_[i]);
  if (collective_.signature.on_gpu) collective_.stream = *current_side(gpu());
  return collective_;
}

void CollectiveCall::deliver_outputs() {
  for (Operand& operand : operands_) operand.scatter_outputs();
}

void CollectiveCall::perform(Steps& steps) {
  if (awaited_work_) steps.await_gpu(signature(), [&] { return awaited_work_->done(); });
  steps.run(prepare());
  deliver_outputs();
}

}  // namespace mesh
