#include "torch/gpu_reduce.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>

#include "torch/operand.h"

namespace mesh {
namespace {

// How torch sees the elements, and what it computes in.
struct TorchFormat {
  at::ScalarType stored, wide;
  int64_t bias = 0;  // Flipping this bit orders unsigned numbers as signed ones.
};

TorchFormat format_of(DType dtype, Reduction reduction) {
  const bool in_parts = reduction != Reduction::product;
  const bool orders = reduction == Reduction::min || reduction == Reduction::max;
  switch (dtype) {
    case DType::boolean: return {at::kByte, at::kBool};
    case DType::uint16: return {at::kShort, at::kShort, orders ? INT16_MIN : 0};
    case DType::uint32: return {at::kInt, at::kInt, orders ? INT32_MIN : 0};
    case DType::uint64: return {at::kLong, at::kLong, orders ? INT64_MIN : 0};
    case DType::complex32:
      return in_parts ? TorchFormat{at::kHalf, at::kFloat}
                      : TorchFormat{at::kComplexHalf, at::kComplexFloat};
    case DType::bcomplex32:
      return {in_parts ? at::kBFloat16 : torch_type_of(dtype),
              in_parts ? at::kFloat : at::kComplexFloat};
    case DType::complex64:
      if (in_parts) return {at::kFloat, at::kFloat};
      break;
    case DType::complex128:
      if (in_parts) return {at::kDouble, at::kDouble};
      break;
    default: break;
  }
  const at::ScalarType type = torch_type_of(dtype);
  return {type, at::isFloatingType(type) && size_of(dtype) < 4 ? at::kFloat : type};
}

at::Tensor combine(Reduction reduction, const at::Tensor& a, const at::Tensor& b) {
  switch (reduction) {
    case Reduction::product: return a.mul(b);
    case Reduction::min: return a.minimum(b);
    case Reduction::max: return a.maximum(b);
    case Reduction::band: return a.bitwise_and(b);
    case Reduction::bor: return a.bitwise_or(b);
    case Reduction::bxor: return a.bitwise_xor(b);
    default: return a.add(b);
  }
}

}  // namespace

void reduce_in_torch(const Gpu& gpu, const Collective& call, std::span<const Block> sources,
                     Block target) try {
  const c10::InferenceMode inference;
  const Reduction reduction = call.signature.reduction;
  const TorchFormat format = format_of(call.signature.dtype, reduction);
  const c10::Device device = gpu_device(gpu.ordinal());
  const auto view = [&](Block block) {
    // With the device given, torch does not ask the driver whose memory this is.
    return at::for_blob(block.data(),
                        {static_cast<int64_t>(target.size() / c10::elementSize(format.stored))})
        .options(at::TensorOptions(format.stored).device(device))
        .target_device(device)
        .make_tensor();
  };
  const auto flip = [&](const at::Tensor& values) {
    return format.bias ? values.bitwise_xor(format.bias) : values;
  };
  at::Tensor total = flip(view(sources[0]).to(format.wide));
  for (const Block source : sources.subspan(1))
    total = combine(reduction, total, flip(view(source).to(format.wide)));
  // By a tensor, because a GPU would multiply by a number's reciprocal, which rounds differently.
  if (reduction == Reduction::avg)
    total = total.div(
        at::full({}, call.divisor_for(static_cast<int>(sources.size())), total.options()));
  view(target).copy_(flip(total));
} catch (const c10::Error& error) {
  fail(Failure::other, "could not reduce on the GPU: ", error.what_without_backtrace());
}

}  // namespace mesh
