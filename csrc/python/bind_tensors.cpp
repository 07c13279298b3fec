// The few places where Python's tensor objects are opened or made. Their header is slow to compile.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/python_variable.h>

#include "memory/arena.h"
#include "python/bindings.h"
#include "torch/operand.h"
#include "torch/python_caller.h"
#include "torch/reducer.h"

namespace mesh {

Array::Array(PyObject* argument) : tensor(nullptr), object(argument) {
  if (THPVariable_CheckExact(argument) ||
      PyObject_TypeCheck(argument, reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
    tensor = &THPVariable_Unpack(argument);
  }
}

py::object wrap_tensor(const at::TensorBase& tensor) {
  PyObject* const wrapped = THPVariable_Wrap(tensor);
  if (!wrapped) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(wrapped);
}

py::object wrap_memory(Block memory, int gpu, std::shared_ptr<void> owner) {
  const c10::Device device = gpu == kOnHost ? c10::Device(c10::kCPU) : gpu_device(gpu);
  return wrap_tensor(at::for_blob(memory.data(), static_cast<int64_t>(memory.size()))
                         .deleter([owner = std::move(owner)](void*) {})
                         .options(at::TensorOptions(at::kByte).device(device))
                         .target_device(device)
                         .make_tensor());
}

namespace {

// None stands for a parameter that no longer exists.
Reducer::Tensors to_tensors(const py::list& list) {
  Reducer::Tensors tensors;
  tensors.reserve(list.size());
  for (const py::handle item : list)
    tensors.push_back(THPVariable_Check(item.ptr()) ? THPVariable_Unpack(item.ptr())
                                                    : at::Tensor());
  return tensors;
}

void bind_reducer(py::module_& module) {
  py::class_<Reducer>(module, "Reducer")
      .def(py::init<std::shared_ptr<Communicator>, std::shared_ptr<Communicator>, uint64_t>())
      .def("set_parameters", &Reducer::set_parameters)
      .def("abandon_pass",
           [](Reducer& self) {
             PythonCaller caller;
             self.abandon_pass(caller);
           })
      .def("note_gradient", &Reducer::note_gradient)
      .def("stop_predicting", &Reducer::stop_predicting)
      .def("on_gradient",
           [](Reducer& self, size_t index, const at::Tensor& parameter) {
             PythonCaller caller(self.timeout());
             self.on_gradient(caller, index, parameter);
           })
      .def("finish",
           [](Reducer& self, const py::list& parameters, const py::list& buffers, bool changed,
              std::optional<uint64_t> epoch, std::optional<std::tuple<int, int, bool>> join) {
             const auto known = to_tensors(parameters), followed = to_tensors(buffers);
             std::optional<Reducer::Participation> who;
             if (join) who = {std::get<0>(*join), std::get<1>(*join), std::get<2>(*join)};
             PythonCaller caller(self.timeout());
             return static_cast<int>(self.finish(caller, known, followed, changed, epoch, who));
           });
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

}  // namespace

void bind_tensors(py::module_& module) {
  bind_reducer(module);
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
