// What actors' calls travel through: connections, and buffers in the shared heap.

#include <pybind11/stl.h>

#include "kernels/parallel_copy.h"
#include "memory/arena.h"
#include "python/bindings.h"
#include "python/rpc_client.h"
#include "python/rpc_server.h"
#include "torch/operand.h"
#include "torch/python_caller.h"
#include "transport/gateway.h"

namespace mesh {
namespace {

namespace py = pybind11;

struct SharedBuffer {
  std::shared_ptr<Arena::Allocation> allocation;
};

// `lease` is None, or a Lease of mesh/actor/_rpc/buffers.py.
RpcBuffers to_buffers(py::handle lease, size_t bytes) {
  RpcBuffers buffers{lease, bytes};
  if (lease.is_none()) return buffers;
  for (const py::handle part : lease.attr("attachments")) {
    const auto [buffer, offset, size] =
        part.cast<std::tuple<const SharedBuffer&, size_t, size_t>>();
    buffers.attachments.push_back(clip(buffer.allocation->block, offset, size));
  }
  return buffers;
}

void copy_array(py::handle to, py::handle from) {
  const Operand target(to.ptr(), Use::write, "to"), source(from.ptr(), Use::read, "from");
  const size_t bytes = source.block().size();
  if (target.block().size() != bytes || target.is_packed() || source.is_packed() ||
      target.gpu() != kOnHost || source.gpu() != kOnHost)
    fail(Failure::bad_value, "both arrays must be contiguous, on the host, and of one size");
  PythonCaller caller;
  caller.before_copy(bytes);
  copy_in_parallel(target.block(), source.block());
}

void bind_rpc_client(py::module_& module) {
  py::class_<RpcClient>(module, "RpcClient")
      .def(py::init(
          [](uint64_t token, py::object on_reply, py::object on_loss, py::object after_failures) {
            return std::make_unique<RpcClient>(
                token, RpcClient::Handlers{on_reply, on_loss, after_failures});
          }))
      .def("send",
           [](RpcClient& self, py::handle call, const std::vector<std::string>& names,
              bool is_constructor, uint8_t kind, std::string_view envelope, uint8_t form,
              std::string_view body, py::handle buffers, size_t buffer_bytes) {
             using enum RpcMessage::Role;
             return self.send(
                 call, names,
                 {is_constructor ? constructor : ordinary, kind, form, 0, envelope, body},
                 to_buffers(buffers, buffer_bytes));
           })
      .def("is_full", &RpcClient::is_full)
      .def("count_pending", &RpcClient::count_pending)
      .def("identify_connection", &RpcClient::identify_connection)
      .def("set_host_lost", &RpcClient::set_host_lost)
      .def("set_key", [](RpcClient& self, std::string_view key) { self.key = to_key(key); })
      .def("list_undelivered", &RpcClient::list_undelivered)
      .def("list_pending", &RpcClient::list_pending)
      .def("spin", &RpcClient::spin)
      .def("wait", &RpcClient::wait)
      .def("catch_up", &RpcClient::catch_up)
      .def("await_unattended_calls", &RpcClient::await_unattended_calls)
      .def("hurry", &RpcClient::hurry)
      .def_readwrite("buffer_limit", &RpcClient::buffer_limit);
}

void bind_rpc_server(py::module_& module) {
  py::class_<RpcServer>(module, "RpcServer")
      .def(py::init([](int listener) { return std::make_unique<RpcServer>(Descriptor(listener)); }))
      .def("fileno", &RpcServer::fd)
      .def("poll", &RpcServer::poll)
      .def("needs_polling", &RpcServer::needs_polling)
      .def("has_refused", &RpcServer::has_refused)
      .def("set_sleeping", &RpcServer::set_sleeping)
      .def("spin", &RpcServer::spin)
      .def("spin_for_rest", &RpcServer::spin_for_rest)
      .def("peek", &RpcServer::peek)
      .def("take", &RpcServer::take)
      .def("reply",
           [](RpcServer& self, const RpcConnectionPtr& connection, uint64_t number, uint8_t kind,
              uint8_t form, std::string_view body, py::handle buffers, size_t buffer_bytes) {
             return self.reply(connection, number, kind, form, body,
                               to_buffers(buffers, buffer_bytes));
           })
      .def("has_delivered", &RpcServer::has_delivered)
      .def("may_bring", &RpcServer::may_bring);
}

}  // namespace

void bind_connections(py::module_& module) {
  module.attr("MOST_RPC_BYTES") = RpcMessage::kMostBytes;
  py::class_<RpcConnection, RpcConnectionPtr>(module, "RpcConnection")
      .def_property_readonly("is_remote", &RpcConnection::is_remote)
      .def_property_readonly("is_alive", &RpcConnection::is_alive)
      .def("attachments", &RpcConnection::attachments)
      .def("in_peer_heap", &RpcConnection::in_peer_heap);
  py::class_<Gateway>(module, "Gateway")
      .def(py::init([](int listener, std::string_view key) {
        Descriptor owned(listener);
        return std::make_unique<Gateway>(std::move(owned), to_key(key));
      }))
      .def("close", &Gateway::close);
  bind_rpc_client(module);
  bind_rpc_server(module);

  py::class_<SharedBuffer>(module, "SharedBuffer", py::buffer_protocol())
      .def(py::init([](size_t bytes) { return SharedBuffer{shared_heap()->allocate(bytes)}; }))
      .def_property_readonly("offset",
                             [](const SharedBuffer& self) { return self.allocation->offset; })
      .def_buffer([](SharedBuffer& self) {
        const Block block = self.allocation->block;
        return py::buffer_info(reinterpret_cast<uint8_t*>(block.data()),
                               static_cast<py::ssize_t>(block.size()));
      });
  module.def("keep_heap_contents", [] { shared_heap()->keep_contents(); });
  module.def("copy_array", &copy_array);
}

}  // namespace mesh
