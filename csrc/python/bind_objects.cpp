// What lets Python objects travel quickly. mesh/_runtime/pickling.py has their format.

#include "python/arguments.h"
#include "python/bindings.h"
#include "torch/message_call.h"
#include "torch/python_caller.h"

namespace mesh {
namespace {

// A value is plain if it is small, and made only of types that pickle knows by itself.
bool is_plain(PyObject* value, int& budget) {
  constexpr Py_ssize_t kLongest = 16 << 10;
  if (--budget < 0) return false;
  if (value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
      PyFloat_CheckExact(value) || PyUnicode_CheckExact(value))
    return true;
  if (PyBytes_CheckExact(value)) return PyBytes_GET_SIZE(value) <= kLongest;
  if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
    const std::span items(PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value));
    return std::ranges::all_of(items, [&](PyObject* item) { return is_plain(item, budget); });
  }
  if (!PyDict_CheckExact(value)) return false;
  PyObject *key, *item;
  for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item);) {
    if (!is_plain(key, budget) || !is_plain(item, budget)) return false;
  }
  return true;
}

PyObject* is_plain_value(PyObject*, PyObject* value) {
  int budget = 256;
  return PyBool_FromLong(is_plain(value, budget));
}

// Returns uninitialised bytes or a bytearray, and a tensor through which that can be filled.
py::tuple make_blank(size_t size, bool is_mutable) {
  const auto made = py::reinterpret_steal<py::object>(
      (is_mutable ? PyByteArray_FromStringAndSize : PyBytes_FromStringAndSize)(nullptr, size));
  if (!made) throw py::error_already_set();
  char* data = is_mutable ? PyByteArray_AS_STRING(made.ptr()) : PyBytes_AS_STRING(made.ptr());
  const Block block(reinterpret_cast<std::byte*>(data), size);
  prefer_huge_pages(block);
  return py::make_tuple(made, wrap_memory(block, kOnHost, hold(made.ptr())));
}

// The GPU tensors of an object, in a message of their own. The pickle has its `number`.
py::object start_attached(Communicator& communicator, bool sends, py::handle tensor, int peer,
                          int number) {
  std::shared_ptr<Work> work;
  {
    PythonCaller caller;
    const auto direction = sends ? Request::Direction::send : Request::Direction::receive;
    work = start_request(
        communicator, caller,
        make_request(caller, direction, communicator.group(), make_operand(direction, tensor.ptr()),
                     peer, kBlockTag - 1 - number));
  }
  return wrap_work(std::move(work), Py_None);
}

// The first step of a call that Python builds from several. Each member gives a word, and perhaps
// a few bytes that may make further steps needless.
struct Opening {
  static constexpr size_t kRoom = 112;

  int64_t word;
  int64_t bytes = -1;
  char data[kRoom];
};

std::vector<Opening> gather_openings(Communicator& communicator, std::string_view call_name,
                                     int root, uint64_t detail, Opening& own, py::handle timeout) {
  auto purpose = Purpose::none;
  while (purpose < Purpose::join && call_name != name_of(purpose))
    purpose = static_cast<Purpose>(static_cast<int>(purpose) + 1);
  const Group& group = communicator.group();
  std::vector<Opening> all(group.size());
  std::vector<Block> outputs;
  outputs.reserve(all.size());
  for (Opening& opening : all) outputs.push_back(bytes_of(opening));
  const Block input = bytes_of(own);
  Collective call = make_collective({.kind = Kind::all_gather, .purpose = purpose, .root = root},
                                    {&input, 1}, outputs, group.me);
  call.signature.digest += detail;
  SingleCall procedure(call);
  PythonCaller caller(to_timeout(timeout.ptr(), communicator.timeout()));
  communicator.run(caller, procedure);
  return all;
}

py::list words_of(const std::vector<Opening>& all) {
  py::list words(all.size());
  for (size_t member = 0; member < all.size(); ++member) words[member] = all[member].word;
  return words;
}

// Returns every member's `word`, once all are known to be in this same call.
py::list gather_sizes(Communicator& communicator, std::string_view call_name, int root,
                      uint64_t detail, int64_t word, py::handle timeout) {
  Opening own{word, -1, {}};
  return words_of(gather_openings(communicator, call_name, root, detail, own, timeout));
}

// The same, but if every member gives a `small` that fits, it returns those in place of the words.
py::list gather_small(Communicator& communicator, std::string_view call_name, int root,
                      uint64_t detail, int64_t word, py::handle small, py::handle timeout) {
  Opening own{word, -1, {}};
  if (PyBytes_Check(small.ptr()) && size_t(PyBytes_GET_SIZE(small.ptr())) <= Opening::kRoom) {
    own.bytes = PyBytes_GET_SIZE(small.ptr());
    std::memcpy(own.data, PyBytes_AS_STRING(small.ptr()), own.bytes);
  }
  const auto all = gather_openings(communicator, call_name, root, detail, own, timeout);
  const auto fits = [](const Opening& one) { return size_t(one.bytes) <= Opening::kRoom; };
  if (!std::ranges::all_of(all, fits)) return words_of(all);
  py::list contents(all.size());
  for (size_t member = 0; member < all.size(); ++member)
    contents[member] = py::bytes(all[member].data, all[member].bytes);
  return contents;
}

}  // namespace

void bind_objects(py::module_& module) {
  static PyMethodDef functions[] = {{"is_plain", is_plain_value, METH_O, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
  module.def("make_blank", &make_blank);
  module.def("prefer_huge_pages", [](uintptr_t address, size_t bytes) {
    prefer_huge_pages({reinterpret_cast<std::byte*>(address), bytes});
  });
  module.def("start_attached", &start_attached);
  module.def("gather_sizes", &gather_sizes);
  module.def("gather_small", &gather_small);
}

}  // namespace mesh
