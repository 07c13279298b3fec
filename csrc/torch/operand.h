#pragma once

#include <Python.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>

#include <memory>

#include "base/bytes.h"
#include "base/dtype.h"
#include "kernels/strided.h"
#include "p2p/work.h"
#include "torch/gpu_array.h"
#include "torch/storage_pin.h"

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

// While a call keeps the GIL, no other Python thread can move a storage. Most small blocking calls
// never release it, and so save the pin, which would cost them a tenth of their time.
enum class Pinning : bool { now, by_caller };

// An array as one contiguous block: its own memory where the layout allows, else a packed copy.
class Operand final : public Attachment {
 public:
  // `name` is the argument's, for errors.
  Operand(Array array, Use use, const char* name, Pinning pinning = Pinning::now);
  Operand(Operand&&) = default;
  Operand& operator=(Operand&&) = default;

  DType dtype() const { return dtype_; }
  Block block() const { return block_; }
  size_t count() const { return block_.size() / size_of(dtype_); }
  int64_t rows() const { return rows_; }  // The size of the first dimension; 1 if there is none.
  bool is_packed() const { return copy_ && !on_gpu_; }  // On the host.
  int gpu() const { return on_gpu_ ? on_gpu_->ordinal() : kOnHost; }

  bool is_output() const { return use_ != Use::read; }
  const char* name() const { return name_; }
  // Where the array's own elements lie.
  Strided footprint() const {
    return copy_ ? copy_->layout : Strided(block_.data(), block_.size());
  }
  // Makes an input go through a copy, because the same call overwrites it.
  void use_snapshot();
  // Gives such an input its old contents back, after the call has failed.
  void restore_snapshot();

  void pin() {
    if (storage_) pin_.pin(storage_);
  }
  bool has_moved() const { return storage_data_ && storage_.data() != storage_data_; }
  // A blocking call ends with this. It throws if another thread has moved an output's storage.
  void require_unmoved() const {
    if (is_movable_output() && has_moved()) fail_moved(name_);
  }
  // For an asynchronous call, which makes the same check when its user first hears of its end.
  std::optional<OutputPlace> output_place() const;
  std::shared_ptr<void> take_resize_lock() { return on_gpu_ ? pin_.take_resize_lock() : nullptr; }

  void gather_inputs() {
    if (use_ == Use::write) return;
    if (copy_) pack();
    if (on_gpu_) on_gpu_->pack();
  }
  void deliver() override { scatter_outputs(); }
  void scatter_outputs() {
    if (is_packed() && use_ != Use::read) unpack();
    if (!on_gpu_) return;
    if (use_ != Use::read) on_gpu_->unpack();
    on_gpu_->hand_back();
  }

 private:
  // What an array needs if block() is not its own memory.
  struct Copy {
    Strided layout;
    Spare memory{};           // Empty for a strided tensor on a GPU, whose copy GpuArray keeps.
    bool conjugated = false;  // torch's lazy bits, which the memory does not show.
    bool negated = false;
  };

  bool is_movable_output() const { return storage_data_ && is_output() && !on_gpu_; }
  void from_tensor(const at::TensorBase& tensor);
  void from_buffer(PyObject* object);
  void from_dlpack(PyObject* object);
  void use_packing(Strided layout);
  void flip_signs();
  void pack();
  void unpack();

  const char* name_;
  Use use_;
  DType dtype_;
  Block block_;
  int64_t rows_ = 1;
  c10::Storage storage_;
  StoragePin pin_;
  const void* storage_data_ = nullptr;
  std::shared_ptr<Py_buffer> buffer_;
  std::unique_ptr<Copy> copy_;
  std::unique_ptr<GpuArray> on_gpu_;
};

// Where the elements of a dense tensor lie, given the address of its first.
Strided layout_of(const at::TensorBase& tensor, const void* first);

DType dtype_of(c10::ScalarType type);
c10::ScalarType torch_type_of(DType dtype);

}  // namespace mesh
