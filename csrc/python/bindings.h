#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "p2p/work.h"

namespace at {
class TensorBase;
}

namespace mesh {

// Each adds one part of the module mesh._C. They run once, so the compiler need not inline there.
[[gnu::cold]] void bind_errors(pybind11::module_& module);
[[gnu::cold]] void bind_engine(pybind11::module_& module);
[[gnu::cold]] void bind_scopes(pybind11::module_& module);
[[gnu::cold]] void bind_work(pybind11::module_& module);
[[gnu::cold]] void bind_messages(pybind11::module_& module);
[[gnu::cold]] void bind_collectives(pybind11::module_& module);
[[gnu::cold]] void bind_signals(pybind11::module_& module);
[[gnu::cold]] void bind_tensors(pybind11::module_& module);
[[gnu::cold]] void bind_connections(pybind11::module_& module);
[[gnu::cold]] void bind_gpu(pybind11::module_& module);
[[gnu::cold]] void bind_rdma(pybind11::module_& module);
[[gnu::cold]] void bind_weights(pybind11::module_& module);
[[gnu::cold]] void bind_status(pybind11::module_& module);
[[gnu::cold]] void bind_backend(pybind11::module_& module);
[[gnu::cold]] void bind_objects(pybind11::module_& module);
[[gnu::cold]] void bind_benchmark(pybind11::module_& module);

// The handle that Python gets. `outputs`, one or a list of them, is its future's value.
// For a send they are inputs. Only a future on a GPU has those, since it finds its streams by them.
pybind11::object wrap_work(std::shared_ptr<Work> work, PyObject* outputs, bool are_outputs = true);

pybind11::object wrap_tensor(const at::TensorBase& tensor);
// A tensor of bytes over memory of this GPU, or of the host, which keeps `owner` alive.
pybind11::object wrap_memory(Block memory, int gpu, std::shared_ptr<void> owner);

// The Python exception for a C++ one.
pybind11::object to_python(std::exception_ptr error);

}  // namespace mesh
