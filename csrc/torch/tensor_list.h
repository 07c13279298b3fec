#pragma once

#include <ATen/core/TensorBase.h>

#include <functional>
#include <string>
#include <vector>

#include "torch/operand.h"

namespace mesh {

// The tensors of a state dict, checked and pinned. A state may have thousands, so Python looks at
// each only when signature() is new to it.
class TensorList {
 public:
  // `name_of` gives the key at an index, for errors.
  TensorList(std::vector<at::TensorBase> tensors, Use use,
             const std::function<std::string(size_t)>& name_of);

  size_t size() const { return entries_.size(); }
  // This is the same for two lists if their dtypes, shapes, devices and the next two results are.
  const std::string& signature() const { return signature_; }
  // The index of the first tensor that has exactly the same elements, as tied weights do.
  size_t first_alias(size_t index) const { return entries_.at(index).first_alias; }
  // The tensor's bytes. This is empty unless it is contiguous, on the host, and no lazy view.
  Block block(size_t index) const { return entries_.at(index).block; }

  // Call after writing. It tells autograd, and throws if a storage has been moved meanwhile.
  void finish_writing() const;

 private:
  struct Entry {
    at::TensorBase tensor;
    StoragePin pin{};
    const void* storage_data = nullptr;
    Block block{};
    size_t first_alias = 0;
  };

  std::vector<Entry> entries_;
  std::string signature_;
};

}  // namespace mesh
