#pragma once

#include <ATen/core/TensorBase.h>
#include <Python.h>

#include "torch/gpu_streams.h"

namespace mesh {

// What an operand needs if it lies on a GPU. Its work goes on the current stream.
class GpuArray {
 public:
  explicit GpuArray(int ordinal) : ordinal_(ordinal) {}

  int ordinal() const { return ordinal_; }
  // Gives a tensor that is not contiguous a twin that is, and returns the twin's memory.
  Block use_packing(const at::TensorBase& tensor);
  void pack() const;
  void unpack() const;

  // For an array of another library, such as CuPy, which has a current stream of its own.
  // Returns a tensor that shares its memory, and is ready on torch's stream.
  static at::TensorBase adopt(PyObject* array, bool writes, const char* name);
  void note_owner(PyObject* array);
  // That library's stream goes on after torch's.
  void hand_back() const;

 private:
  const int ordinal_;
  at::TensorBase strided_, packed_;
  Side owner_stream_;
  std::shared_ptr<PyObject> owner_stream_object_;
};

}  // namespace mesh
