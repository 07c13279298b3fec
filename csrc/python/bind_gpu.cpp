// The GPU memory in which actors pass tensors, and what `mesh doctor` asks.

#include <pybind11/stl.h>

#include "device/cuda/device_memory.h"
#include "device/nccl/library.h"
#include "python/bindings.h"
#include "torch/operand.h"

namespace mesh {
namespace {

namespace py = pybind11;

// The copy has ended on return, so that the other process needs no order of streams.
void copy_now(int ordinal, Block to, Block from) {
  if (from.size() > to.size()) fail(Failure::bad_value, "a tensor does not fit its shared buffer");
  copy_on(ordinal, to, from);
  Gpu::of(ordinal).synchronize(*current_side(ordinal));
}

class GpuSharedBuffer {
 public:
  GpuSharedBuffer(int ordinal, size_t bytes)
      : ordinal_(ordinal), memory_(Gpu::of(ordinal), bytes), ticket_(memory_.share()) {}

  Block block() const { return memory_.block(); }
  int ordinal() const { return ordinal_; }
  py::bytes ticket() const { return {reinterpret_cast<const char*>(&ticket_), sizeof ticket_}; }
  void fill(py::handle tensor) const {
    const Operand from(tensor.ptr(), Use::read, "tensor");
    const py::gil_scoped_release release;
    copy_now(from.gpu(), memory_.block(), from.block());
  }
  // For its own process, which cannot open the ticket.
  void read(py::handle tensor) const {
    const Operand to(tensor.ptr(), Use::write, "tensor");
    const py::gil_scoped_release release;
    copy_now(to.gpu(), to.block(), clip(memory_.block(), 0, to.block().size()));
  }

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
      std::make_shared<PeerMemory>(Gpu::of(ordinal), unpack_ticket(packed), "the publisher");
  return wrap_memory(memory->block(), ordinal, memory);
}

void read_gpu_shared_buffer(const std::string& packed, py::handle tensor) {
  const MemoryTicket ticket = unpack_ticket(packed);
  const Operand to(tensor.ptr(), Use::write, "tensor");
  const py::gil_scoped_release release;
  const PeerMemory memory(Gpu::of(to.gpu()), ticket, "the sender");
  copy_now(to.gpu(), to.block(), clip(memory.block(), 0, to.block().size()));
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
      .def("fill", &GpuSharedBuffer::fill)
      .def("read", &GpuSharedBuffer::read);
  module.def("read_gpu_shared_buffer", &read_gpu_shared_buffer);
  module.def("open_gpu_shared_buffer", &open_gpu_shared_buffer);
  module.def("synchronize_current_stream", [](int ordinal) {
    const py::gil_scoped_release release;
    Gpu::of(ordinal).synchronize(*current_side(ordinal));
  });
  module.def("set_gpu_type",
             [](const std::string& name) { set_gpu_type(c10::Device(name).type()); });
  module.def("load_cuda_driver", [] { cu::driver(); });
  module.def("nccl_version", [] { return nccl::library().version; });
}

}  // namespace mesh
