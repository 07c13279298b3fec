// One-sided access, on which mesh.rdma and the WeightStore are built.

#include <pybind11/stl.h>

#include "python/bindings.h"
#include "python/rdma_handles.h"
#include "torch/operand.h"
#include "torch/python_caller.h"
#include "transport/ucx/ucx_worker.h"

namespace mesh {
namespace {

namespace py = pybind11;

std::shared_ptr<Operand> contiguous_operand(py::handle array, Use use, const char* name) {
  const auto operand = std::make_shared<Operand>(array.ptr(), use, name);
  if (operand->is_packed()) fail(Failure::bad_value, "'", name, "' must be contiguous");
  return operand;
}

std::shared_ptr<Operand> host_operand(py::handle array, Use use, const char* name) {
  const auto operand = contiguous_operand(array, use, name);
  if (operand->gpu() != kOnHost) fail(Failure::bad_value, "'", name, "' must be on the host");
  return operand;
}

RdmaServicePtr start_rdma_service(std::string_view key, bool uses_ucx) {
  return {new RdmaService(to_key(key), uses_ucx ? std::make_shared<UcxWorker>() : nullptr),
          [](RdmaService* service) {
            if (!service->inherited()) delete service;
          }};
}

std::unique_ptr<Exposure> expose_array(const RdmaServicePtr& service, uint64_t id, py::handle array,
                                       bool is_writable) {
  const auto operand = contiguous_operand(array, is_writable ? Use::update : Use::read, "data");
  // The operand outlives the window, and the service's thread must never hold the last reference.
  const auto has_moved = [borrowed = operand.get()] { return borrowed->has_moved(); };
  const auto window =
      std::make_shared<MemoryWindow>(operand->block(), operand->gpu(), is_writable, has_moved);
  return std::make_unique<Exposure>(service, id, window, operand);
}

void bind_link(py::module_& module) {
  using Link = std::shared_ptr<LinkHandle>;
  py::class_<LinkHandle, Link>(module, "RdmaLink")
      .def("has_ended", [](const Link& self) { return self->service->has_ended(self->link); })
      .def("close", &LinkHandle::close)
      .def("get",
           [](const Link& self, uint64_t window, uint64_t bytes, py::handle array, uint64_t token) {
             const auto to = host_operand(array, Use::write, "dst");
             if (to->block().size() < bytes) fail(Failure::bad_value, "'dst' is too small");
             const ByteRange range{0, bytes};
             return std::make_unique<TransferHandle>(
                 self, RdmaTransfer::get(window, {&range, 1}, {to->block().first(bytes)}), token,
                 to, [to] { to->require_unmoved(); });
           })
      .def("put",
           [](const Link& self, uint64_t window, py::handle array, uint64_t token) {
             const auto from = host_operand(array, Use::read, "src");
             return std::make_unique<TransferHandle>(self, RdmaTransfer::put(window, from->block()),
                                                     token, from);
           })
      .def("copy_by_ipc",
           [](const Link& self, uint64_t window, bool is_put, uint64_t bytes, std::string ticket,
              uint64_t token) {
             const RdmaVerb verb = is_put ? RdmaVerb::put_by_ipc : RdmaVerb::get_by_ipc;
             return std::make_unique<TransferHandle>(
                 self, RdmaTransfer::with_text({verb, window, bytes}, std::move(ticket)), token);
           })
      .def("drop", [](const Link& self, uint64_t window, uint64_t token) {
        return std::make_unique<TransferHandle>(
            self, RdmaTransfer::with_text({RdmaVerb::drop, window}, ""), token);
      });
}

}  // namespace

void bind_rdma(py::module_& module) {
  py::class_<Exposure>(module, "Exposure").def("withdraw", &Exposure::withdraw);
  py::class_<TransferHandle>(module, "RdmaTransfer")
      .def("is_done", &TransferHandle::is_done)
      .def("wait",
           [](const TransferHandle& self, double seconds) {
             PythonCaller caller;
             if (!self.is_done()) caller.release();
             return self.wait(from_seconds(seconds));
           })
      .def("cancel", &TransferHandle::cancel)
      .def("result", [](const TransferHandle& self) { return py::bytes(self.result()); });
  bind_link(module);
  py::class_<RdmaService, RdmaServicePtr>(module, "RdmaService")
      .def(py::init(&start_rdma_service))
      .def("stop", &RdmaService::stop)
      .def("listen", [](RdmaService& self, int listener) { self.listen(Descriptor(listener)); })
      .def("expose", &expose_array)
      .def("connect",
           [](const RdmaServicePtr& self, std::string socket_name, std::string ip, uint16_t port,
              std::string_view key) {
             const Address address{std::move(socket_name), std::move(ip), port, to_key(key)};
             return std::shared_ptr<LinkHandle>(new LinkHandle{self, self->connect(address)});
           })
      .def("take_finished", &RdmaService::take_finished)
      .def("fileno", &RdmaService::finished_fd);
}

}  // namespace mesh
