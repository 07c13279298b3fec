#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "torch/backend.h"

namespace mesh {

void bind_backend(py::module_& module) {
  // split_group copies the parent's options, which torch's base class does not allow.
  using Options = Backend::OwnOptions;
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "BackendOptions")
      .def("__deepcopy__",
           [](const Options& self, py::handle) { return c10::make_intrusive<Options>(self); });
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](std::shared_ptr<Communicator> communicator, Backend::OnShutdown on_shutdown,
                       Backend::MakeGroup make_group) {
        return c10::make_intrusive<Backend>(std::move(communicator), std::move(on_shutdown),
                                            std::move(make_group));
      }))
      .def(py::init([](int rank, int size, double timeout,
                       decltype(Backend::Reconfiguration::handle) handle,
                       decltype(Backend::Reconfiguration::reconfigure) reconfigure,
                       Backend::OnShutdown on_shutdown) {
        return c10::make_intrusive<Backend>(
            rank, size, from_seconds(timeout),
            Backend::Reconfiguration{std::move(handle), std::move(reconfigure)},
            std::move(on_shutdown));
      }))
      // torch calls this on the ranks that are not in a new group. They have nothing to do here.
      .def("perform_nocolor_split", [](Backend&, py::handle) {})
      .def("_set_default_timeout", &Backend::setTimeout)
      .def("get_error", &Backend::getError)
      .def_property_readonly("communicator", &Backend::communicator)
      .def_property_readonly("options", &Backend::getBackendOptions);
}

}  // namespace mesh
