#include "kernels/overlap.h"
#include "python/arguments.h"
#include "python/bindings.h"
#include "python/received_object.h"
#include "torch/message_call.h"
#include "torch/python_caller.h"

namespace mesh {
namespace {

using Direction = Request::Direction;

// Where a message goes to, or comes from. `communicator` is null if this rank is no member.
struct Route {
  Route(const Invocation& invocation, Direction direction, PyObject* group, PyObject* rank,
        PyObject* group_rank, PyObject* tag_object, PyObject* timeout_object)
      : communicator(to_communicator(group, invocation.parameters.function())),
        direction(direction) {
    if (!communicator) return;
    const auto member = direction == Direction::send
                            ? to_required_member(*communicator, rank, group_rank, "dst")
                            : to_member(*communicator, rank, group_rank, "src");
    if (member) peer = communicator->group().ranks[*member];
    tag = to_tag(tag_object);
    timeout = to_timeout(timeout_object, communicator->timeout());
  }

  Request request(DType dtype, Block data) const {
    return {direction, communicator->group(), peer, tag, dtype, data};
  }

  // For a blocking call, which goes on the current stream.
  void place(Request& request, const Operand& operand) const {
    if (operand.gpu() == kOnHost || request.data.empty()) [[likely]]
      return;
    communicator->engine().gpu().use(operand.gpu());
    require_not_capturing(operand.gpu(), "a message");
    request.side = current_side(operand.gpu());
  }

  CommunicatorRef communicator;
  Direction direction;
  int peer = kAnySource;
  int tag = 0;
  Duration timeout = kForever;
};

void gather(Caller& caller, Operand& operand) {
  caller.before_copy(operand.block().size());
  operand.gather_inputs();
}

template <bool kObject>
py::object send(const Invocation& invocation) {
  const auto [tensor, dst, group, tag, group_dst, timeout] = invocation.bind<6>();
  const Route route(invocation, Direction::send, group, dst, group_dst, tag, timeout);
  if (route.communicator) {
    Operand operand(tensor, Use::read, "tensor", Pinning::by_caller);
    Request request = route.request(kObject ? DType::object : operand.dtype(), operand.block());
    route.place(request, operand);
    const auto pin = [&] { operand.pin(); };
    PythonCaller caller(route.timeout);
    caller.before_release = pin;
    gather(caller, operand);
    route.communicator->run(caller, request);
    operand.scatter_outputs();
  }
  return py::none();
}

// Sends a list of contiguous buffers on the host as the message of one object.
py::object send_gathered(const Invocation& invocation) {
  const auto [buffers, dst, group, tag, group_dst, timeout] = invocation.bind<6>();
  const Route route(invocation, Direction::send, group, dst, group_dst, tag, timeout);
  if (!route.communicator) return py::none();
  std::vector<Operand> operands;
  GatherList list;
  for (const py::handle buffer : py::handle(buffers))
    list.add(operands.emplace_back(buffer.ptr(), Use::read, "a part of an object").block());
  Request request = route.request(DType::object, {});
  request.gathered = &list;
  {
    PythonCaller caller(route.timeout);
    route.communicator->run(caller, request);
  }
  return py::none();
}

py::object recv(const Invocation& invocation) {
  const auto [tensor, src, group, tag, group_src, timeout] = invocation.bind<6>();
  const Route route(invocation, Direction::receive, group, src, group_src, tag, timeout);
  if (!route.communicator) return py::int_(-1);
  Operand operand(tensor, Use::write, "tensor", Pinning::by_caller);
  Request request = route.request(operand.dtype(), operand.block());
  route.place(request, operand);
  {
    const auto pin = [&] { operand.pin(); };
    PythonCaller caller(route.timeout);
    caller.before_release = pin;
    route.communicator->run(caller, request);
    operand.scatter_outputs();
  }
  operand.require_unmoved();
  return py::int_(request.source);
}

void put_back(Communicator& communicator, Request& receive) {
  const py::gil_scoped_release release;
  communicator.engine().messenger().put_back(receive);
}

py::object recv_pickle(const Invocation& invocation) {
  const auto [src, group, tag, group_src, timeout] = invocation.bind<5>();
  const Route route(invocation, Direction::receive, group, src, group_src, tag, timeout);
  if (!route.communicator) return py::make_tuple(py::none(), -1);
  Request request = route.request(DType::object, {});
  {
    PythonCaller caller(route.timeout);
    route.communicator->run(caller, request);
  }
  // A small bare pickle becomes `bytes`, which is much quicker to make and to read.
  if (const Block data = request.object.block();
      !data.empty() && data.size() <= 4096 && data[0] == std::byte{0x80}) {
    return py::make_tuple(py::bytes(reinterpret_cast<const char*>(data.data()), data.size()),
                          request.source);
  }
  // A signal that came during a long copy would raise right after this call, and lose the object.
  if (PyErr_CheckSignals() != 0) {
    const py::error_already_set interruption;
    put_back(*route.communicator, request);
    throw interruption;
  }
  return py::make_tuple(ReceivedObject(std::move(request.object)), request.source);
}

// Makes an object that could not be unpacked the next message again.
void put_back_pickle(Communicator& communicator, ReceivedObject& object, int source, int tag) {
  Request request(Direction::receive, communicator.group(), source, tag, DType::object, {});
  request.source = source;
  request.object = object.take_back();
  put_back(communicator, request);
}

template <Direction kDirection, bool kObject = false>
py::object start(const Invocation& invocation) {
  const auto [tensor, rank, group, tag, group_rank, timeout] = invocation.bind<6>();
  const Route route(invocation, kDirection, group, rank, group_rank, tag, timeout);
  if (!route.communicator) return py::none();
  std::shared_ptr<Work> work;
  {
    PythonCaller caller(route.timeout);
    work = start_request(
        *route.communicator, caller,
        make_request(caller, kDirection, route.communicator->group(),
                     make_operand(kDirection, tensor), route.peer, route.tag, kObject));
  }
  return wrap_work(std::move(work), tensor, kDirection == Direction::receive);
}

py::object sendrecv(const Invocation& invocation) {
  const auto [send_tensor, dst, recv_tensor, src, group, tag, timeout] = invocation.bind<7>();
  const Route to(invocation, Direction::send, group, dst, Py_None, tag, timeout);
  if (!to.communicator) return py::int_(-1);
  const Route from(invocation, Direction::receive, group, src, Py_None, tag, timeout);
  Operand outgoing(send_tensor, Use::read, "send_tensor");
  Operand incoming(recv_tensor, Use::write, "recv_tensor");
  // A packed receive is written to its tensor only once the whole call has succeeded.
  const bool in_place = overlap(outgoing.footprint().extent(), incoming.block());
  if (in_place) outgoing.use_snapshot();
  Request send = to.request(outgoing.dtype(), outgoing.block());
  Request receive = from.request(incoming.dtype(), incoming.block());
  to.place(send, outgoing);
  from.place(receive, incoming);
  {
    PythonCaller caller(to.timeout);
    gather(caller, outgoing);
    try {
      to.communicator->run(caller, send, &receive);
    } catch (...) {
      if (in_place) outgoing.restore_snapshot();  // Otherwise a retry would send what has come in.
      outgoing.scatter_outputs();
      throw;
    }
    outgoing.scatter_outputs();
    incoming.scatter_outputs();
  }
  incoming.require_unmoved();
  return py::int_(receive.source);
}

struct BatchEntry {
  Route route;
  PyObject* tensor;
  std::unique_ptr<Operand> operand;
  std::shared_ptr<Request> request{};
};

// A send that shares memory with a receive goes through a copy, as in sendrecv.
void separate_operands(std::span<BatchEntry> entries) {
  std::vector<Strided> footprints;
  for (const BatchEntry& entry : entries) footprints.push_back(entry.operand->footprint());
  const auto writes = [&](size_t index) { return entries[index].operand->is_output(); };
  find_overlaps(
      footprints, [&](size_t a, size_t b) { return writes(a) || writes(b); },
      [&](size_t a, size_t b) {
        if (writes(a) && writes(b)) {
          fail(Failure::bad_value,
               "two receives of this batch share memory, so one message would "
               "overwrite the other");
        }
        entries[writes(a) ? b : a].operand->use_snapshot();
      });
}

py::object start_batch(const Invocation& invocation) {
  std::vector<BatchEntry> entries;
  const py::list operations = py::reinterpret_borrow<py::list>(invocation.bind<1>()[0]);
  // All are checked before any starts.
  for (const py::handle operation : operations) {
    const auto [sends, tensor, peer, group, tag] =
        operation.cast<std::tuple<bool, py::handle, py::handle, py::handle, py::handle>>();
    const Route route(invocation, sends ? Direction::send : Direction::receive, group.ptr(),
                      peer.ptr(), Py_None, tag.ptr(), Py_None);
    if (route.communicator)
      entries.push_back({route, tensor.ptr(), make_operand(route.direction, tensor.ptr())});
  }
  separate_operands(entries);
  for (auto& [route, tensor, operand, request] : entries) {
    PythonCaller caller;
    request = make_request(caller, route.direction, route.communicator->group(), std::move(operand),
                           route.peer, route.tag);
  }
  py::list works;
  for (const BatchEntry& entry : entries) {
    PythonCaller caller(entry.route.timeout);
    auto work = start_request(*entry.route.communicator, caller, entry.request);
    caller.resume();
    works.append(wrap_work(std::move(work), entry.tensor, !entry.request->is_send()));
  }
  return works;
}

py::object probe(const Invocation& invocation) {
  const auto [src, group, tag, group_src] = invocation.bind<4>();
  const Route route(invocation, Direction::receive, group, src, group_src, tag, Py_None);
  int sender = -1;
  if (route.communicator) {
    PythonCaller caller;
    sender = route.communicator->probe(caller, route.peer, route.tag);
  }
  return sender < 0 ? py::object(py::none()) : py::int_(sender);
}

}  // namespace

void bind_messages(py::module_& module) {
  py::class_<ReceivedObject>(module, "ReceivedObject", py::buffer_protocol())
      .def("view", &ReceivedObject::view)
      .def("take_back", [](ReceivedObject& object) { return ReceivedObject(object.take_back()); })
      .def("hand_over", &ReceivedObject::hand_over)
      .def_buffer([](ReceivedObject& object) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(object.block().data()),
                               static_cast<py::ssize_t>(object.block().size()));
      });

  define<send<false>>(
      module,
      "send(tensor, dst=None, group=None, tag=0, group_dst=None, *, timeout=None)\n--\n\n"
      "Send a tensor to the global rank dst. On return the tensor may be reused.");
  define<recv>(module,
               "recv(tensor, src=None, group=None, tag=0, group_src=None, *, timeout=None)\n--\n\n"
               "Receive into a tensor from the global rank src, or from any. Returns the sender.");
  define<start<Direction::send>>(
      module,
      "isend(tensor, dst=None, group=None, tag=0, group_dst=None, *, timeout=None)\n--\n\n"
      "Start a send. Leave the tensor alone until the returned Work has ended.");
  define<start<Direction::receive>>(
      module,
      "irecv(tensor, src=None, group=None, tag=0, group_src=None, *, timeout=None)\n--\n\n"
      "Start a receive, and return its Work.");
  define<sendrecv>(
      module,
      "sendrecv(send_tensor, dst, recv_tensor, src, group=None, tag=0, *, timeout=None)\n--\n\n"
      "Send and receive at once; the two may be one tensor. Returns the sender.");
  define<probe>(module,
                "probe(src=None, group=None, tag=0, group_src=None)\n--\n\n"
                "The rank whose message recv would get now, or None. Never waits.");
  module.def("put_back_object", &put_back_pickle);
  define<start_batch>(module, "batch_isend_irecv(operations)\n--\n\n");
  define<send<true>>(module, "send_object(pickle, dst, group, tag, group_dst, timeout)\n--\n\n");
  define<send_gathered>(module,
                        "send_gathered(buffers, dst, group, tag, group_dst, timeout)\n--\n\n");
  define<start<Direction::send, true>>(
      module, "isend_object(pickle, dst, group, tag, group_dst, timeout)\n--\n\n");
  define<recv_pickle>(module, "recv_object(src, group, tag, group_src, timeout)\n--\n\n");
}

}  // namespace mesh
