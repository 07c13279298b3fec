#include "torch/tensor_list.h"

#include <bit>

#include "base/error.h"

namespace mesh {
namespace {

// Returns what is wrong with the tensor's kind, or null.
const char* why_not_weights(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet kSpecial(
      {c10::DispatchKey::Python, c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr,
       c10::DispatchKey::NestedTensor, c10::DispatchKey::MkldnnCPU, c10::DispatchKey::ZeroTensor,
       c10::DispatchKey::Quantized});
  if (tensor.key_set().has_any(kSpecial) || !tensor.has_storage())
    return "is not a dense tensor with memory of its own";
  if (!tensor.is_cpu() && !is_gpu(tensor.device())) return "is neither on the CPU nor on a GPU";
  return nullptr;
}

// The same for a tensor that has elements, and their place.
const char* why_not_accessible(const at::TensorBase& tensor, Use use) {
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (use != Use::read && tensor.stride(dim) == 0 && tensor.size(dim) > 1)
      return "is an expanded view, whose elements share memory";
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  if (!tensor.storage().data() || (last + 1) * tensor.itemsize() > tensor.storage().nbytes())
    return "has a storage that was freed or is too small for its shape";
  return nullptr;
}

bool have_same_elements(const at::TensorBase& a, const at::TensorBase& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.device() == b.device() &&
         a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

}  // namespace

TensorList::TensorList(std::vector<at::TensorBase> tensors, Use use,
                       const std::function<std::string(size_t)>& name_of) {
  // This hash table has 1 more than the index of each distinct tensor, at its first element's slot.
  std::vector<uint32_t> table(std::bit_ceil(2 * tensors.size() + 1));
  entries_.reserve(tensors.size());
  for (at::TensorBase& given : tensors) {
    const size_t index = entries_.size();
    Entry& entry = entries_.emplace_back(Entry{.tensor = std::move(given), .first_alias = index});
    const at::TensorBase& tensor = entry.tensor;
    if (const char* why = why_not_weights(tensor))
      fail(Failure::bad_type, name_of(index), " ", why);
    if (tensor.numel() != 0) {
      if (const char* why = why_not_accessible(tensor, use))
        fail(Failure::bad_value, name_of(index), " ", why);
      // Asking for mutable data ends copy-on-write sharing, so only an output does.
      const void* data = use == Use::read ? tensor.const_data_ptr() : tensor.mutable_data_ptr();
      entry.storage_data = tensor.storage().data();
      entry.pin.pin(tensor.storage());
      if (tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg())
        entry.block = {static_cast<std::byte*>(const_cast<void*>(data)), tensor.nbytes()};

      size_t slot = reinterpret_cast<uintptr_t>(data) * 0x9e3779b97f4a7c15 >> 32;
      while (table[slot &= table.size() - 1] != 0 &&
             !have_same_elements(entries_[table[slot] - 1].tensor, tensor))
        ++slot;
      if (table[slot] == 0) table[slot] = index + 1;
      entry.first_alias = table[slot] - 1;
    }
    const int32_t traits[] = {static_cast<int32_t>(tensor.scalar_type()),
                              tensor.is_cpu() ? kOnHost : tensor.device().index(),
                              static_cast<int32_t>(entry.first_alias),
                              static_cast<int32_t>(2 * tensor.dim() + entry.block.empty())};
    signature_.append(reinterpret_cast<const char*>(traits), sizeof traits);
    signature_.append(reinterpret_cast<const char*>(tensor.sizes().data()),
                      tensor.dim() * sizeof(int64_t));
  }
}

void TensorList::finish_writing() const {
  for (const Entry& entry : entries_) {
    if (!entry.storage_data) continue;
    if (entry.tensor.storage().data() != entry.storage_data) fail_moved("state");
    if (!entry.tensor.is_inference()) entry.tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace mesh
