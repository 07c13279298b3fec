#include "python/arguments.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "torch/message_call.h"

namespace mesh {
namespace {

// Guarded by the GIL, and never destroyed: that would run after Python has ended.
struct DefaultGroup {
  CommunicatorRef communicator;
  py::object resolve;
};
DefaultGroup& world = *new DefaultGroup;

// torch's ReduceOp members are singletons, so most calls are answered by comparing pointers.
const std::array<py::handle, 8>& reduce_op_members() {
  static std::array<py::handle, 8> members;
  if (!members.back()) {
    const py::object type = py::module_::import("torch.distributed").attr("ReduceOp");
    constexpr const char* kNames[] = {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"};
    for (size_t i = 0; i < members.size(); ++i)
      members[i] = py::object(type.attr(kNames[i])).release();
  }
  return members;
}

std::string repr(PyObject* value) { return py::repr(value); }

}  // namespace

Parameters::Parameters(const char* docstring) {
  const std::string_view text(docstring);
  function_ = text.substr(0, text.find('('));
  std::string_view list = text.substr(function_.size() + 1);
  list = list.substr(0, list.find(")\n--"));
  bool keyword_only = false;
  while (!list.empty()) {
    const std::string_view parameter = list.substr(0, list.find(", "));
    list.remove_prefix(std::min(list.size(), parameter.size() + 2));
    if (parameter == "*") {
      keyword_only = true;
      continue;
    }
    const std::string name(parameter.substr(0, parameter.find('=')));
    names_.push_back(PyUnicode_InternFromString(name.c_str()));
    required_ += name.size() == parameter.size();
    positional_ += !keyword_only;
  }
}

void Parameters::bind_slowly(const RawArguments& arguments, std::span<PyObject*> bound) const {
  if (arguments.positional > positional_) {
    fail(Failure::bad_type, function_, "() takes at most ", positional_,
         " positional arguments, but got ", arguments.positional);
  }
  std::ranges::fill(bound, nullptr);
  std::copy_n(arguments.values, arguments.positional, bound.begin());
  for (Py_ssize_t i = 0; arguments.keywords && i < PyTuple_GET_SIZE(arguments.keywords); ++i) {
    PyObject* keyword = PyTuple_GET_ITEM(arguments.keywords, i);
    auto name = std::ranges::find(names_, keyword);
    if (name == names_.end())
      name = std::ranges::find_if(
          names_, [&](PyObject* known) { return PyUnicode_Compare(known, keyword) == 0; });
    if (name == names_.end())
      fail(Failure::bad_type, function_, "() got an unexpected keyword argument ", repr(keyword));
    PyObject*& value = bound[name - names_.begin()];
    if (value)
      fail(Failure::bad_type, function_, "() got multiple values for argument ", repr(keyword));
    value = arguments.values[arguments.positional + i];
  }
  for (Py_ssize_t i = 0; i < std::ssize(bound); ++i) {
    if (!bound[i] && i < required_)
      fail(Failure::bad_type, function_, "() is missing the argument ", repr(names_[i]));
    if (!bound[i]) bound[i] = Py_None;
  }
}

CommunicatorRef::CommunicatorRef(py::object object)
    : object_(std::move(object)), communicator_(object_.cast<Communicator*>()) {}

void set_world(py::object communicator, py::object resolve) {
  world = {CommunicatorRef(std::move(communicator)), std::move(resolve)};
}

CommunicatorRef to_communicator(PyObject* group, const char* function) {
  if (!world.communicator) [[unlikely]] {
    if (!world.resolve || world.resolve.is_none())
      fail(Failure::other, "mesh is not initialised: call mesh.init() before ", function, "()");
    world.resolve(function);
    return CommunicatorRef(py::none());
  }
  if (group == Py_None) return world.communicator;
  return CommunicatorRef(world.resolve(py::handle(group)));
}

int64_t to_integer(PyObject* value, const char* name) {
  if (!PyLong_CheckExact(value) && (!PyIndex_Check(value) || PyBool_Check(value))) {
    fail(Failure::bad_type, "'", name, "' must be an integer, not ", Py_TYPE(value)->tp_name);
  }
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow) fail(Failure::bad_value, "'", name, "' is out of range: ", repr(value));
  if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
  return number;
}

bool to_flag(PyObject* value) {
  if (value == Py_None) return false;
  const int truth = PyObject_IsTrue(value);
  if (truth < 0) throw py::error_already_set();
  return truth;
}

int to_tag(PyObject* tag) { return tag == Py_None ? 0 : checked_tag(to_integer(tag, "tag")); }

Duration to_timeout(PyObject* timeout, Duration otherwise) {
  if (timeout == Py_None) return otherwise;
  auto number = py::reinterpret_borrow<py::object>(timeout);
  if (!PyFloat_Check(timeout) && !PyLong_Check(timeout) && py::hasattr(number, "total_seconds"))
    number = number.attr("total_seconds")();
  const double seconds = PyFloat_AsDouble(number.ptr());
  if (PyErr_Occurred() || PyBool_Check(timeout)) {
    PyErr_Clear();
    fail(Failure::bad_type, "'timeout' must be seconds or a timedelta, not ",
         Py_TYPE(timeout)->tp_name);
  }
  if (!(seconds >= 0))
    fail(Failure::bad_value, "'timeout' must be zero or more, not ", repr(timeout));
  return from_seconds(seconds);
}

Reduction to_reduction(PyObject* op) {
  if (op == Py_None) return Reduction::sum;
  const auto& members = reduce_op_members();
  const bool is_name = PyUnicode_Check(op);
  for (size_t i = 0; i < members.size(); ++i) {
    const auto reduction = static_cast<Reduction>(i);
    if (is_name ? PyUnicode_CompareWithASCIIString(op, name_of(reduction)) == 0
                : op == members[i].ptr())
      return reduction;
  }
  const py::object wrapped = py::getattr(op, "op", op);  // ReduceOp(ReduceOp.SUM)
  const bool is_op = py::type::of(wrapped).is(py::type::of(members[0]));
  for (size_t i = 0; is_op && i < members.size(); ++i) {
    if (wrapped.equal(members[i])) return static_cast<Reduction>(i);
  }
  fail(is_name || is_op ? Failure::bad_value : Failure::bad_type,
       "'op' must be one of sum, avg, product, min, max, band, bor and bxor, as a ReduceOp or by "
       "name, not ",
       repr(op));
}

c10::SmallVector<int64_t, 8> to_sizes(PyObject* sizes, const char* name) {
  c10::SmallVector<int64_t, 8> numbers;
  if (sizes == Py_None) return numbers;
  if (!py::isinstance<py::iterable>(sizes))
    fail(Failure::bad_type, "'", name, "' must be a list of integers, not ",
         Py_TYPE(sizes)->tp_name);
  for (const py::handle size : py::handle(sizes)) numbers.push_back(to_integer(size.ptr(), name));
  return numbers;
}

Arrays to_arrays(PyObject* list, const char* name) {
  if (list == Py_None) return {};
  if (!PyList_Check(list) && !PyTuple_Check(list))
    fail(Failure::bad_type, "'", name, "' must be a list of tensors, not ", Py_TYPE(list)->tp_name);
  PyObject** items = PySequence_Fast_ITEMS(list);
  return Arrays(items, items + PySequence_Fast_GET_SIZE(list));
}

std::optional<int> to_member(const Communicator& communicator, PyObject* rank, PyObject* group_rank,
                             const char* name) {
  const Group& group = communicator.group();
  if (group_rank != Py_None) {
    if (rank != Py_None)
      fail(Failure::bad_value, "give '", name, "' or 'group_", name, "', not both");
    const int64_t member = to_integer(group_rank, concat("group_", name).c_str());
    if (member < 0 || member >= group.size()) {
      fail(Failure::bad_value, "group_", name, "=", member, " is out of range: the group has ",
           group.size(), " rank(s)");
    }
    return static_cast<int>(member);
  }
  if (rank == Py_None) return std::nullopt;
  const int64_t global = to_integer(rank, name);
  if (const int member = communicator.member_of(global); member >= 0) return member;
  const int world_size = communicator.engine().world_size();
  if (global < 0 || global >= world_size) {
    fail(Failure::bad_value, name, "=", global, " is out of range: the world has ", world_size,
         " rank(s), numbered from 0");
  }
  fail(Failure::bad_value, name, "=", global, " is not in this group, which has the global ",
       name_ranks(group.ranks));
}

int to_root(const Communicator& communicator, PyObject* rank, PyObject* group_rank,
            const char* name) {
  const py::int_ zero(0);
  return to_required_member(
      communicator, rank == Py_None && group_rank == Py_None ? zero.ptr() : rank, group_rank, name);
}

int to_required_member(const Communicator& communicator, PyObject* rank, PyObject* group_rank,
                       const char* name) {
  if (const auto member = to_member(communicator, rank, group_rank, name)) return *member;
  fail(Failure::bad_value, "'", name, "' (or 'group_", name, "') must be given");
}

}  // namespace mesh
