#include "torch/foreign_array.h"

#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>

#include <bit>
#include <string_view>

#include "base/error.h"

namespace mesh {
namespace {

namespace py = pybind11;

// From a format of Python's struct module.
std::optional<DType> dtype_of_format(std::string_view format, size_t bytes) {
  constexpr char kNativeOrder = std::endian::native == std::endian::little ? '<' : '>';
  if (format.starts_with('@') || format.starts_with('=') || format.starts_with(kNativeOrder))
    format.remove_prefix(1);
  if (format == "Zf") return DType::complex64;
  if (format == "Zd") return DType::complex128;
  if (format.size() != 1) return std::nullopt;
  switch (format[0]) {
    case 'f': return DType::float32;
    case 'd': return DType::float64;
    case 'e': return DType::float16;
    case '?': return DType::boolean;
    case 'b': return DType::int8;
    case 'B': return DType::uint8;
    case 'h': return DType::int16;
    case 'H': return DType::uint16;
    case 'i':
    case 'l':
    case 'q':
    case 'n': return bytes == 4 ? DType::int32 : DType::int64;
    case 'I':
    case 'L':
    case 'Q':
    case 'N': return bytes == 4 ? DType::uint32 : DType::uint64;
    default: return std::nullopt;
  }
}

py::object export_capsule(py::handle array) {
  try {
    return array.attr("__dlpack__")(py::arg("max_version") = py::make_tuple(1, 0));
  } catch (py::error_already_set& error) {
    // The standard has this as the way to tell that a library predates DLPack 1.0.
    if (!error.matches(PyExc_TypeError)) throw;
    return array.attr("__dlpack__")();
  }
}

}  // namespace

std::optional<DType> dtype_of_buffer(const Py_buffer& view) {
  const auto bytes = static_cast<size_t>(view.itemsize);
  const auto dtype = dtype_of_format(view.format ? view.format : "B", bytes);
  // ctypes gives the format of bytes to unions of any size.
  return dtype && size_of(*dtype) == bytes ? dtype : std::nullopt;
}

void require_plain_array(PyObject* array, const char* name) {
  // Only a class that was written in Python can be one, so plain arrays pay nothing for this.
  if (!PyType_HasFeature(Py_TYPE(array), Py_TPFLAGS_HEAPTYPE)) return;
  const py::handle masked_arrays = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy.ma");
  if (masked_arrays && py::isinstance(array, masked_arrays.attr("MaskedArray"))) {
    fail(Failure::bad_type, "'", name,
         "' is a masked array, whose mask would be lost. Pass its data or filled(), or send it as "
         "an object");
  }
}

PyObject* checked_host_capsule(PyObject* array, bool writes, const char* name) {
  const py::object device = py::handle(array).attr("__dlpack_device__")()[py::int_(0)];
  const int64_t type = py::int_(device);
  if (type != kDLCPU && type != kDLCUDAHost) return nullptr;
  py::object capsule = export_capsule(array);
  const DLTensor* tensor = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto* managed = static_cast<const DLManagedTensorVersioned*>(
        PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    // A write to a copy would never reach the array.
    constexpr uint64_t kNotWritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    if (writes && (managed->flags & kNotWritable)) fail_read_only(name);
    tensor = &managed->dl_tensor;
  } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    tensor = &static_cast<const DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))
                  ->dl_tensor;
  } else {
    fail(Failure::bad_type, "'", name, "' has a __dlpack__ that gives no DLPack capsule");
  }
  for (int dim = 0; tensor->strides && dim < tensor->ndim; ++dim) {
    if (tensor->strides[dim] < 0)
      fail(Failure::bad_value, "'", name,
           "' is a reversed view, which DLPack cannot bring into "
           "torch; copy it first");
  }
  return capsule.release().ptr();
}

void fail_read_only(const char* name) {
  fail(Failure::bad_value, "'", name, "' is read-only, but this call writes to it");
}

}  // namespace mesh
