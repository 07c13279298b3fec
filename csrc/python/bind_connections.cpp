// What actors' calls travel through. The GIL keeps a channel's users apart.

#include <pybind11/stl.h>

#include "kernels/parallel_copy.h"
#include "memory/arena.h"
#include "python/bindings.h"
#include "torch/operand.h"
#include "torch/python_caller.h"
#include "transport/shm/channel.h"

namespace mesh {
namespace {

namespace py = pybind11;

struct Channels {
  std::vector<std::shared_ptr<Channel>> all;
};

struct SharedBuffer {
  std::shared_ptr<Arena::Allocation> allocation;
};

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

}  // namespace

void bind_channels(py::module_& module) {
  py::class_<Channel, std::shared_ptr<Channel>>(module, "Channel")
      .def(py::init([](int socket) { return std::make_shared<Channel>(Descriptor(socket)); }))
      .def(py::init([](int socket, int rings) {
        return std::make_shared<Channel>(Descriptor(socket), Descriptor(rings));
      }))
      .def_readonly_static("LONGEST_LETTER", &Channel::kLongestLetter)
      .def("fileno", &Channel::socket)
      .def_property_readonly("rings_file", &Channel::rings_file)
      .def("try_post",
           [](Channel& self, std::string_view letter) {
             return self.try_post(std::as_bytes(std::span(letter)));
           })
      .def_property_readonly("letters_posted", &Channel::letters_posted)
      .def_property_readonly("letters_taken", &Channel::letters_taken)
      .def("peek",
           [](const Channel& self) -> py::object {
             if (!self.has_letter()) return py::none();
             const Frame frame = self.front();
             return py::bytes(reinterpret_cast<const char*>(frame.payload), frame.bytes);
           })
      .def("pop", &Channel::pop)
      .def("set_asleep",
           [](Channel& self, bool asleep) { return self.set_asleep(asleep), self.has_letter(); })
      .def("set_peer_heap", [](Channel& self, int file) { self.set_peer_heap(Descriptor(file)); })
      .def("in_peer_heap", [](Channel& self, uint64_t offset, size_t bytes) {
        return py::memoryview::from_memory(self.in_peer_heap(offset, bytes).data(),
                                           static_cast<py::ssize_t>(bytes), true);
      });
  // Made once, since converting a list would cost each wait as much as the rest of it.
  py::class_<Channels>(module, "Channels")
      .def(py::init(
          [](std::vector<std::shared_ptr<Channel>> all) { return Channels{std::move(all)}; }))
      .def("await_letters", [](const Channels& self, size_t count, double seconds) {
        if (await_letters(self.all, count, 0ns)) return true;
        PythonCaller caller;
        if (seconds > 0) caller.release();
        return await_letters(self.all, count, from_seconds(seconds));
      });

  py::class_<SharedBuffer>(module, "SharedBuffer", py::buffer_protocol())
      .def(py::init([](size_t bytes) { return SharedBuffer{shared_heap()->allocate(bytes)}; }))
      .def_property_readonly("offset",
                             [](const SharedBuffer& self) { return self.allocation->offset; })
      .def_property_readonly("heap_file",
                             [](const SharedBuffer&) { return shared_heap()->segment().fd(); })
      .def_buffer([](SharedBuffer& self) {
        const Block block = self.allocation->block;
        return py::buffer_info(reinterpret_cast<uint8_t*>(block.data()),
                               static_cast<py::ssize_t>(block.size()));
      });
  module.def("keep_heap_contents", [] { shared_heap()->keep_contents(); });
  module.def("copy_array", &copy_array);
}

}  // namespace mesh
