#include "torch/gpu_array.h"

#include <ATen/dlpack.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <pybind11/pybind11.h>

#include "device/cuda/device.h"
#include "torch/foreign_array.h"
#include "torch/operand.h"
#include "torch/python_caller.h"

namespace mesh {
namespace {

namespace py = pybind11;

// A dtype of the same width that torch can copy on every device.
at::ScalarType plain_type(size_t bytes) {
  return bytes == 1   ? at::kByte
         : bytes == 2 ? at::kShort
         : bytes == 4 ? at::kInt
         : bytes == 8 ? at::kLong
                      : at::kComplexDouble;
}

py::object interface_field(PyObject* array, const char* field) {
  const py::object interface = py::getattr(array, "__cuda_array_interface__", py::none());
  return interface.is_none() ? interface : interface.attr("get")(field);
}

// torch refuses DLPack's type for managed memory, which a GPU uses like its own.
py::object relabel_managed(py::handle array, int ordinal) {
  // In DLPack, 1 stands for the default stream.
  const auto stream = reinterpret_cast<uintptr_t>(*current_side(ordinal));
  py::object capsule = array.attr("__dlpack__")(py::arg("stream") = stream ? stream : 1);
  auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!managed) throw py::error_already_set();
  managed->dl_tensor.device = {gpu_device(ordinal).is_cuda() ? kDLCUDA : kDLExtDev, ordinal};
  return capsule;
}

}  // namespace

Block GpuArray::use_packing(const at::TensorBase& tensor) {
  // A tensor of our own over the same memory, so that autograd does not see the writes.
  const c10::InferenceMode ordinary(false);
  const bool lazy = tensor.is_conj() || tensor.is_neg();
  const auto options =
      at::TensorOptions(lazy ? tensor.scalar_type() : plain_type(tensor.itemsize()))
          .device(tensor.device());
  strided_ = at::empty({0}, options)
                 .set_(tensor.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  strided_._set_conj(tensor.is_conj());
  strided_._set_neg(tensor.is_neg());
  packed_ = at::empty(tensor.sizes(), options);
  return {static_cast<std::byte*>(packed_.mutable_data_ptr()), packed_.nbytes()};
}

void GpuArray::pack() const {
  if (packed_.defined()) at::Tensor(packed_).copy_(at::Tensor(strided_));
}

void GpuArray::unpack() const {
  if (packed_.defined()) at::Tensor(strided_).copy_(at::Tensor(packed_));
}

at::TensorBase GpuArray::adopt(PyObject* array, bool writes, const char* name) {
  if (const py::object strides = interface_field(array, "strides"); !strides.is_none()) {
    for (const py::handle stride : strides) {
      if (stride.cast<int64_t>() < 0)
        fail(Failure::bad_value, "'", name, "' is a reversed view on a GPU; copy it first");
    }
  }
  const py::object data = interface_field(array, "data");
  if (writes && !data.is_none() && data[py::int_(1)].cast<bool>()) fail_read_only(name);
  auto source = py::reinterpret_borrow<py::object>(array);
  const py::object device = source.attr("__dlpack_device__")();
  if (static_cast<int>(py::int_(device[py::int_(0)])) == kDLCUDAManaged)
    source = relabel_managed(source, device[py::int_(1)].cast<int>());
  // The tensor's storage keeps the array alive.
  const py::object tensor = py::module_::import("torch").attr("from_dlpack")(source);
  return *Array(tensor.ptr()).tensor;
}

void GpuArray::note_owner(PyObject* array) {
  const py::object stream = interface_field(array, "stream");
  if (stream.is_none()) return;
  // The handle of a per-thread default stream means another stream on each thread, and mesh's own
  // thread may use it. All those streams wait for the legacy default stream, so that stands in.
  constexpr uintptr_t kLegacyStream = 1, kPerThreadStream = 2;
  const auto handle = stream.cast<uintptr_t>();
  owner_stream_ = reinterpret_cast<GpuStream>(handle == kPerThreadStream ? kLegacyStream : handle);
  // CuPy destroys a stream with its object.
  const py::object cupy = py::module_::import("sys").attr("modules").attr("get")("cupy");
  if (!cupy.is_none())
    owner_stream_object_ = hold(cupy.attr("cuda").attr("get_current_stream")().ptr());
}

void GpuArray::hand_back() const {
  if (owner_stream_) Gpu::of(ordinal_).order(*owner_stream_, *current_side(ordinal_));
}

}  // namespace mesh
