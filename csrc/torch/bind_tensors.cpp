// The few places where Python's tensor objects are opened or made. Their header is slow to compile.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/python_variable.h>

#include "shm/arena.h"
#include "torch/bindings.h"
#include "torch/operand.h"

namespace mesh {

Array::Array(PyObject* argument) : tensor(nullptr), object(argument) {
  if (THPVariable_CheckExact(argument) ||
      PyObject_TypeCheck(argument, reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
    tensor = &THPVariable_Unpack(argument);
  }
}

at::Tensor shared_empty(c10::IntArrayRef sizes, c10::ScalarType type) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(type));
  auto allocation = shared_heap()->allocate(bytes);
  void* data = allocation->block.data();
  return at::for_blob(data, sizes)
      .context(allocation.release(),
               [](void* owned) { delete static_cast<Arena::Allocation*>(owned); })
      .options(at::TensorOptions(type))
      .make_tensor();
}

void bind_tensors(py::module_& module) {
  module.def("empty_like", [](const at::Tensor& model) {
    return shared_empty(model.sizes(), model.scalar_type());
  });
  module.def("is_shared", [](const at::Tensor& tensor) {
    return shared_heap()
        ->segment()
        .find({static_cast<std::byte*>(tensor.data_ptr()), 1})
        .has_value();
  });
}

}  // namespace mesh
