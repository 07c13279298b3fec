// Sparse all-reduce: every member gathers all entries and adds them up, in the same order.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/hash.h>

#include "torch/collective_call.h"

namespace mesh {
namespace {

// Every member's rows, one after another.
at::Tensor gather_rows(Steps& steps, const at::Tensor& own, const std::vector<int64_t>& rows) {
  std::vector<int64_t> shape = own.sizes().vec();
  shape[0] = std::reduce(rows.begin(), rows.end());
  at::Tensor all = at::empty(shape, own.options());
  const std::vector<at::Tensor> parts = all.split_with_sizes(rows);
  CollectiveCall call(steps.group());
  call.all_gather(Arrays(parts.begin(), parts.end()), own);
  call.perform(steps);
  return all;
}

class SparseAllReduce final : public TensorProcedure {
 public:
  SparseAllReduce(at::Tensor tensor, Reduction reduction)
      : tensor_(std::move(tensor)), reduction_(reduction) {}

  Signature signature() const override {
    return {.kind = Kind::barrier,
            .dtype = dtype_of(tensor_.scalar_type()),
            .reduction = reduction_,
            .purpose = Purpose::sparse_all_reduce,
            .count = static_cast<uint64_t>(tensor_.numel())};
  }

  int gpu() const override { return tensor_.is_cpu() ? kOnHost : tensor_.device().index(); }

  void perform(Steps& steps) override {
    const c10::InferenceMode inference(tensor_.is_inference());
    const c10::NoGradGuard no_grad;
    // A collective without data, so that members with another call or shape all raise.
    Signature agreed = signature();
    agreed.digest = c10::get_hash(tensor_.sizes().vec(), tensor_.sparse_dim());
    steps.run({agreed});

    const int members = steps.group().size();
    const at::Tensor own = tensor_.coalesce();
    const at::Tensor counts =
        gather_rows(steps, at::tensor({own._nnz()}), std::vector<int64_t>(members, 1));
    const std::vector<int64_t> rows(counts.const_data_ptr<int64_t>(),
                                    counts.const_data_ptr<int64_t>() + members);
    const at::Tensor indices = gather_rows(steps, own._indices().t(), rows).t().contiguous();
    const at::Tensor values = gather_rows(steps, own._values(), rows);
    at::Tensor total =
        at::_sparse_coo_tensor_unsafe(indices, values, tensor_.sizes(), tensor_.options())
            .coalesce();
    if (reduction_ == Reduction::avg) total._values().div_(members);
    tensor_.copy_(total);
  }

 private:
  at::Tensor tensor_;
  Reduction reduction_;
};

}  // namespace

std::unique_ptr<TensorProcedure> make_sparse_all_reduce(const at::TensorBase& tensor,
                                                        Reduction reduction) {
  if (!tensor.is_sparse() || tensor.key_set().has(c10::DispatchKey::Python))
    fail(Failure::bad_type, "a sparse all_reduce takes a plain tensor in the COO layout");
  if (!tensor.is_cpu() && !is_gpu(tensor.device()))
    fail(Failure::bad_value, "a sparse tensor must be on the CPU or a CUDA GPU, not on ",
         tensor.device());
  if (reduction != Reduction::sum && reduction != Reduction::avg) {
    fail(Failure::bad_value, "a sparse all_reduce can only sum or avg, not ", name_of(reduction));
  }
  require_kernel(dtype_of(tensor.scalar_type()), reduction);
  return std::make_unique<SparseAllReduce>(at::Tensor(tensor), reduction);
}

}  // namespace mesh
