#pragma once

// Argument handling for the functions that Python calls without pybind11, whose dispatch would cost
// as much as a small message.

#include <pybind11/pybind11.h>

#include <array>
#include <optional>

#include "torch/collective_call.h"

namespace mesh {

namespace py = pybind11;

// What Python passed to a METH_FASTCALL | METH_KEYWORDS function.
struct RawArguments {
  PyObject* const* values;
  Py_ssize_t positional;
  PyObject* keywords;
};

// A function's parameters, read from the signature that starts its docstring.
class Parameters {
 public:
  explicit Parameters(const char* docstring);

  // One value per parameter. An omitted one is None, and so must mean its default.
  template <size_t kCount>
  std::array<PyObject*, kCount> bind(const RawArguments& arguments) const {
    std::array<PyObject*, kCount> bound;
    if (arguments.keywords || arguments.positional < required_ ||
        arguments.positional > positional_) {
      bind_slowly(arguments, bound);
    } else {
      for (size_t i = 0; i < kCount; ++i)
        bound[i] = Py_ssize_t(i) < arguments.positional ? arguments.values[i] : Py_None;
    }
    return bound;
  }

  const char* function() const { return function_.c_str(); }

 private:
  void bind_slowly(const RawArguments& arguments, std::span<PyObject*> bound) const;

  std::string function_;
  std::vector<PyObject*> names_;  // Interned, and never released.
  Py_ssize_t required_ = 0;
  Py_ssize_t positional_ = 0;
};

// One call of such a function.
struct Invocation {
  template <size_t kCount>
  std::array<PyObject*, kCount> bind() const {
    return parameters.bind<kCount>(arguments);
  }

  const Parameters& parameters;
  RawArguments arguments;
};

// Sets Python's error from the exception being handled.
void raise_in_python();

// Calls `body`, as an event in the traces of torch's profiler while that runs.
PyObject* call_profiled(PyObject* (*body)(const Invocation&), const Invocation& invocation);

// Adds `kBody` to the module, under the name and signature that start its docstring.
template <py::object (*kBody)(const Invocation&)>
void define(py::module_& module, const char* docstring) {
  static const Parameters parameters(docstring);
  const auto entry = +[](PyObject*, PyObject* const* values, Py_ssize_t positional,
                         PyObject* keywords) -> PyObject* {
    try {
      return call_profiled([](const Invocation& call) { return kBody(call).release().ptr(); },
                           {parameters, {values, positional, keywords}});
    } catch (const std::exception&) {
      raise_in_python();
      return nullptr;
    }
  };
  static PyMethodDef method{parameters.function(),
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
                            METH_FASTCALL | METH_KEYWORDS, docstring};
  module.attr(method.ml_name) = py::reinterpret_steal<py::object>(
      PyCFunction_NewEx(&method, module.ptr(), module.attr("__name__").ptr()));
}

// Keeps a communicator alive through its Python object, whose count needs no atomic instruction.
// It is null for None. Copying and destroying it need the GIL.
class CommunicatorRef {
 public:
  CommunicatorRef() = default;
  explicit CommunicatorRef(py::object object);

  explicit operator bool() const { return communicator_; }
  Communicator& operator*() const { return *communicator_; }
  Communicator* operator->() const { return communicator_; }
  const py::object& object() const { return object_; }

 private:
  py::object object_;
  Communicator* communicator_ = nullptr;
};

// Makes `world` the communicator of group=None. `resolve` maps any other group to its communicator,
// or to None if this rank is no member. Without a world it is given each call's name instead, and
// the call does nothing unless that raises.
void set_world(py::object world, py::object resolve);
// Null if this rank is no member.
CommunicatorRef to_communicator(PyObject* group, const char* function);

int64_t to_integer(PyObject* value, const char* name);
bool to_flag(PyObject* value);
int to_tag(PyObject* tag);
Duration to_timeout(PyObject* timeout, Duration otherwise);
Reduction to_reduction(PyObject* op);
c10::SmallVector<int64_t, 8> to_sizes(PyObject* sizes, const char* name);
// None is an empty list.
Arrays to_arrays(PyObject* list, const char* name);

// The index in the group of the member given as the global rank `name` or as `group_<name>`.
std::optional<int> to_member(const Communicator& communicator, PyObject* rank, PyObject* group_rank,
                             const char* name);
int to_required_member(const Communicator& communicator, PyObject* rank, PyObject* group_rank,
                       const char* name);

// With neither, the global rank 0, as in torch's gather and scatter.
int to_root(const Communicator& communicator, PyObject* rank, PyObject* group_rank,
            const char* name);

}  // namespace mesh
