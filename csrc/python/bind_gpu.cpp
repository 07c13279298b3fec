// The GPU memory in which actors pass tensors, and what `mesh doctor` asks.

#include <pybind11/stl.h>

#include "device/cuda/device_memory.h"
#include "device/nccl/library.h"
#include "python/bindings.h"
#include "torch/operand.h"

namespace mesh {
namespace {

namespace py = pybind11;

class GpuSharedBuffer {
 public:
  GpuSharedBuffer(int ordinal, size_t bytes)
      : ordinal_(ordinal), memory_(Gpu::of(ordinal), bytes), ticket_(memory_.share()) {}

  Block block() const { return memory_.block(); }
  int ordinal() const { return ordinal_; }
  py::bytes ticket() const { return {reinterpret_cast<const char*>(&ticket_), sizeof ticket_}; }

 private:
  const int ordinal_;
  const DeviceMemory memory_;
  const MemoryTicket ticket_;
};

MemoryTicket unpack_ticket(const std::string& packed) {
  MemoryTicket ticket;
  if (packed.size() != sizeof ticket) fail(Failure::bad_value, "a ticket has the wrong length");
  std::memcpy(&ticket, packed.data(), sizeof ticket);
  return ticket;
}

// The buffer stays open for as long as the tensor lives.
py::object open_gpu_shared_buffer(const std::string& packed, int ordinal) {
  const auto memory =
      std::make_shared<PeerMemory>(Gpu::of(ordinal), unpack_ticket(packed), "its sender");
  return wrap_memory(memory->block(), ordinal, memory);
}

}  // namespace

void bind_gpu(py::module_& module) {
  py::class_<GpuSharedBuffer, std::shared_ptr<GpuSharedBuffer>>(module, "GpuSharedBuffer")
      .def(py::init<int, size_t>())
      .def_property_readonly("ticket", &GpuSharedBuffer::ticket)
      .def("as_tensor",
           [](const std::shared_ptr<GpuSharedBuffer>& self) {
             return wrap_memory(self->block(), self->ordinal(), self);
           })
      .def("keep_for_good", [](const std::shared_ptr<GpuSharedBuffer>& self) {
        Gpu::of(self->ordinal()).retire(self, [] { return false; });
      });
  module.def("open_gpu_shared_buffer", &open_gpu_shared_buffer);
  module.def("synchronize_current_stream", [](int ordinal) {
    require_not_capturing(ordinal, "a transfer of weights or of an actor's tensors");
    const py::gil_scoped_release release;
    Gpu::of(ordinal).synchronize(*current_side(ordinal));
  });
  module.def("set_gpu_type",
             [](const std::string& name) { set_gpu_type(c10::Device(name).type()); });
  module.def("load_cuda_driver", [] { cu::driver(); });
  module.def("nccl_version", [] { return nccl::library().version; });
}

}  // namespace mesh
