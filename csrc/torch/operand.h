#pragma once

#include <Python.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>

#include <memory>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/strided.h"
#include "core/work.h"
#include "torch/gpu_array.h"

namespace mesh {

// A borrowed argument: a tensor, or else any Python object, which should be an array.
struct Array {
  Array(const at::TensorBase& tensor) : tensor(&tensor) {}
  Array(PyObject* object);

  bool is_sparse() const;

  const at::TensorBase* tensor;
  PyObject* object = nullptr;
};

enum class Use : uint8_t { read, write, update };

// An array as one contiguous block: its own memory where the layout allows, else a packed copy.
class Operand final : public Attachment {
 public:
  // `name` is the argument's, for errors.
  Operand(Array array, Use use, const char* name);
  Operand(Operand&&) = default;
  Operand& operator=(Operand&&) = default;

  DType dtype() const { return dtype_; }
  Block block() const { return block_; }
  size_t count() const { return block_.size() / size_of(dtype_); }
  int64_t rows() const { return rows_; }  // The size of the first dimension; 1 if there is none.
  bool is_packed() const { return packing_ != nullptr; }  // On the host.
  int gpu() const { return on_gpu_ ? on_gpu_->ordinal() : kOnHost; }

  void gather_inputs() {
    if (use_ == Use::write) return;
    if (packing_) pack();
    if (on_gpu_) on_gpu_->pack();
  }
  void deliver() override { scatter_outputs(); }
  void scatter_outputs() {
    if (packing_ && use_ != Use::read) unpack();
    if (!on_gpu_) return;
    if (use_ != Use::read) on_gpu_->unpack();
    on_gpu_->hand_back();
  }

 private:
  struct Packing {
    Strided layout;
    Bytes packed;
    bool conjugated = false;  // torch's lazy bits, which the memory does not show.
    bool negated = false;
  };

  void from_tensor(const at::TensorBase& tensor, const char* name);
  void from_buffer(PyObject* object, const char* name);
  void from_dlpack(PyObject* object, const char* name);
  void use_packing(Strided layout, const char* name);
  void flip_signs();
  void pack();
  void unpack();

  Use use_;
  DType dtype_;
  Block block_;
  int64_t rows_ = 1;
  c10::Storage storage_;
  std::shared_ptr<Py_buffer> buffer_;
  std::unique_ptr<Packing> packing_;
  std::unique_ptr<GpuArray> on_gpu_;
};

DType dtype_of(c10::ScalarType type);
c10::ScalarType torch_type_of(DType dtype);

}  // namespace mesh
