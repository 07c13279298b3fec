#include "torch/operand.h"

#include <ATen/core/TensorBase.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "base/error.h"
#include "kernels/overlap.h"
#include "torch/foreign_array.h"
#include "torch/python_caller.h"

namespace mesh {
namespace {

using DTypeTable = std::array<DType, static_cast<size_t>(c10::ScalarType::NumOptions)>;

// By name, so that no list here has to follow torch's enumeration.
DTypeTable match_dtypes() {
  DTypeTable table;
  table.fill(DType::object);
  for (size_t theirs = 0; theirs < static_cast<size_t>(c10::ScalarType::Undefined); ++theirs) {
    const std::string name(c10::getDtypeNames(static_cast<c10::ScalarType>(theirs)).first);
    for (size_t ours = 0; ours < std::size(kDTypes); ++ours) {
      if (name == kDTypes[ours].name) table[theirs] = static_cast<DType>(ours);
    }
  }
  return table;
}

const DTypeTable kFromTorch = match_dtypes();

bool is_complex(DType dtype) { return dtype >= DType::complex32 && dtype <= DType::complex128; }

bool is_aligned(const void* data, DType dtype) {
  const size_t alignment = size_of(dtype) / (is_complex(dtype) ? 2 : 1);
  return (reinterpret_cast<uintptr_t>(data) & (alignment - 1)) == 0;
}

// The tensors that torch.func and functionalization pass around only wrap the real ones.
constexpr c10::DispatchKeySet kTransformed({c10::DispatchKey::FuncTorchBatched,
                                            c10::DispatchKey::FuncTorchGradWrapper,
                                            c10::DispatchKey::Batched,
                                            c10::DispatchKey::Functionalize});

[[noreturn]] void refuse(const at::TensorBase& tensor, const char* name) {
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    fail(Failure::bad_type, "'", name,
         "' is a tensor subclass without memory of its own, such as a DTensor; pass its local "
         "tensor");
  }
  if (tensor.key_set().has_any(kTransformed)) {
    fail(Failure::bad_type, "'", name,
         "' belongs to a transform such as vmap, grad or functionalize, and has no memory of its "
         "own; communicate outside the transformed function");
  }
  if (!tensor.is_cpu() && !is_gpu(tensor.device()))
    fail(Failure::bad_value, "'", name, "' is on the device ", tensor.device(),
         "; mesh moves CPU and CUDA tensors");
  fail(Failure::bad_type, "'", name,
       "' is not a dense tensor; convert it with to_dense(), or send it as an object");
}

}  // namespace

DType dtype_of(c10::ScalarType type) {
  const DType dtype = kFromTorch[static_cast<size_t>(type)];
  if (dtype == DType::object)
    fail(Failure::bad_type, "this version of mesh does not know the dtype ", type);
  return dtype;
}

c10::ScalarType torch_type_of(DType dtype) {
  return static_cast<c10::ScalarType>(std::ranges::find(kFromTorch, dtype) - kFromTorch.begin());
}

bool Array::is_sparse() const { return tensor && tensor->is_sparse(); }

Strided layout_of(const at::TensorBase& tensor, const void* first) {
  const auto element = static_cast<int64_t>(tensor.itemsize());
  Strided layout(static_cast<std::byte*>(const_cast<void*>(first)), tensor.numel() ? element : 0);
  for (int64_t dim = tensor.dim(); dim-- > 0 && tensor.numel() != 0;)
    layout.add_outer(tensor.size(dim), tensor.stride(dim) * element);
  return layout;
}

Operand::Operand(Array array, Use use, const char* name, Pinning pinning) : name_(name), use_(use) {
  array.tensor ? from_tensor(*array.tensor) : from_buffer(array.object);
  if (pinning == Pinning::now) pin();
}

void Operand::from_tensor(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet kNotDense(
      {c10::DispatchKey::Python, c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr,
       c10::DispatchKey::NestedTensor, c10::DispatchKey::MkldnnCPU, c10::DispatchKey::ZeroTensor});
  if (tensor.key_set().has_any(kNotDense | kTransformed) || !tensor.has_storage())
    refuse(tensor, name_);
  if (!tensor.is_cpu()) [[unlikely]] {
    if (!is_gpu(tensor.device())) refuse(tensor, name_);
    on_gpu_ = std::make_unique<GpuArray>(tensor.device().index());
  }
  dtype_ = dtype_of(tensor.scalar_type());
  const size_t element = size_of(dtype_);
  const size_t bytes = tensor.numel() * element;
  if (tensor.dim() != 0) rows_ = tensor.sizes()[0];
  if (bytes == 0) return;
  // Asking for mutable data ends copy-on-write sharing, so only an output does.
  const c10::Storage& storage = tensor.storage();
  const void* start = storage_data_ = use_ == Use::read ? storage.data() : storage.mutable_data();
  const size_t offset = tensor.storage_offset() * element;
  size_t extent = bytes;
  const bool contiguous = tensor.is_contiguous();
  if (!contiguous) {
    extent = element;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      extent += (tensor.size(dim) - 1) * tensor.stride(dim) * element;
  }
  if (!start || offset + extent > storage.nbytes()) {
    fail(Failure::bad_value, "'", name_,
         "' has a storage that was freed or is too small for its shape");
  }
  storage_ = storage;
  block_ = {static_cast<std::byte*>(const_cast<void*>(start)) + offset, bytes};
  if (contiguous && !tensor.is_conj() && !tensor.is_neg() && is_aligned(block_.data(), dtype_))
    return;

  if (tensor.is_neg() && !(dtype_ >= DType::float16 && dtype_ <= DType::complex128)) {
    fail(Failure::bad_type, "'", name_, "' is a lazily negated view; call resolve_neg() on it");
  }
  use_packing(layout_of(tensor, block_.data()));
  if (on_gpu_) {
    block_ = on_gpu_->use_packing(tensor);
    return;
  }
  copy_->conjugated = tensor.is_conj();
  copy_->negated = tensor.is_neg();
}

void Operand::from_dlpack(PyObject* object) {
  namespace py = pybind11;
  if (PyObject* capsule = checked_host_capsule(object, is_output(), name_)) {
    const py::object tensor = py::module_::import("torch").attr("from_dlpack")(
        py::reinterpret_steal<py::object>(capsule));
    return from_tensor(*Array(tensor.ptr()).tensor);
  }
  from_tensor(GpuArray::adopt(object, is_output(), name_));
  if (on_gpu_) on_gpu_->note_owner(object);
}

void Operand::from_buffer(PyObject* object) {
  if (!PyObject_CheckBuffer(object) && PyObject_HasAttrString(object, "__dlpack__"))
    return from_dlpack(object);
  if (!PyObject_CheckBuffer(object)) {
    fail(Failure::bad_type, "'", name_, "' must be a tensor or a NumPy or CuPy array, not ",
         Py_TYPE(object)->tp_name,
         ". Other values travel with send_object and the *_object collectives");
  }
  require_plain_array(object, name_);
  struct Owned : Py_buffer {
    Owned() : Py_buffer{} {}
    ~Owned() {
      if (!obj || !Py_IsInitialized()) return;
      const Gil gil;
      PyBuffer_Release(this);
    }
  };
  buffer_ = std::make_shared<Owned>();
  Py_buffer& view = *buffer_;
  std::optional<DType> dtype;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) == 0) {
    dtype = dtype_of_buffer(view);
  } else {
    PyErr_Clear();
    // CuPy has the buffer protocol only for memory that the host can reach.
    if (PyObject_HasAttrString(object, "__cuda_array_interface__")) return from_dlpack(object);
  }
  if (!dtype)
    fail(Failure::bad_type, "'", name_,
         "' has a dtype or byte order that torch does not have; convert it, or send it as an "
         "object");
  if (view.readonly && is_output()) fail_read_only(name_);
  dtype_ = *dtype;
  block_ = {static_cast<std::byte*>(view.buf), static_cast<size_t>(view.len)};
  if (view.ndim != 0) rows_ = view.shape[0];
  if (block_.empty() || (PyBuffer_IsContiguous(&view, 'C') && is_aligned(view.buf, dtype_))) return;

  Strided layout(block_.data(), view.itemsize);
  if (!view.strides) layout.add_outer(view.len / view.itemsize, view.itemsize);
  for (int dim = view.strides ? view.ndim : 0; dim-- > 0;)
    layout.add_outer(view.shape[dim], view.strides[dim]);
  use_packing(std::move(layout));
}

void Operand::use_packing(Strided layout) {
  if (is_output() && overlaps_itself(layout)) {
    fail(Failure::bad_value, "'", name_,
         "' has elements that share memory, as after expand() or unfold(), but this call writes to "
         "it; clone it first");
  }
  copy_ = std::make_unique<Copy>(Copy{std::move(layout)});
  if (on_gpu_) return;
  copy_->memory = Spare(kOnHost, block_.size());
  block_ = copy_->memory.block();
}

void Operand::use_snapshot() {
  if (copy_) return;
  copy_ = std::make_unique<Copy>(Copy{footprint(), Spare(gpu(), block_.size())});
  block_ = copy_->memory.block();
}

void Operand::restore_snapshot() {
  if (!on_gpu_) return unpack();
  copy_->memory.block().empty() ? on_gpu_->unpack()
                                : copy_on(gpu(), copy_->layout.extent(), block_);
}

std::optional<OutputPlace> Operand::output_place() const {
  if (!is_movable_output()) return std::nullopt;
  return OutputPlace(storage_, storage_data_, name_);
}

void Operand::flip_signs() {
  if (!copy_->conjugated && !copy_->negated) return;
  const size_t parts = is_complex(dtype_) ? 2 : 1;
  const size_t part_bytes = size_of(dtype_) / parts;
  const size_t sign_byte = std::endian::native == std::endian::little ? part_bytes - 1 : 0;
  for (size_t part = 0; part < count() * parts; ++part) {
    const bool imaginary = part % parts == 1;
    if (copy_->negated != (imaginary && copy_->conjugated))
      block_[part * part_bytes + sign_byte] ^= std::byte{0x80};
  }
}

void Operand::pack() {
  if (on_gpu_) {
    if (!copy_->memory.block().empty()) copy_on(gpu(), block_, copy_->layout.extent());
    return;
  }
  copy_->layout.pack(block_.data());
  flip_signs();
}

void Operand::unpack() {
  flip_signs();
  copy_->layout.unpack(block_.data());
}

}  // namespace mesh
