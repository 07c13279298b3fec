#include "python/arguments.h"
#include "python/bindings.h"
#include "torch/python_caller.h"

namespace mesh {
namespace {

// The arguments that every collective has.
struct Common {
  const Invocation& invocation;
  PyObject* group;
  PyObject* async_op;
  PyObject* timeout;
};

template <class Describe>
py::object dispatch(const Common& common, PyObject* outputs, Describe describe_call) {
  const auto communicator = to_communicator(common.group, common.invocation.parameters.function());
  if (!communicator) return py::none();
  const bool asynchronous = to_flag(common.async_op);
  std::shared_ptr<Work> work;
  {
    PythonCaller caller(to_timeout(common.timeout, communicator->timeout()));
    work = perform(*communicator, caller, asynchronous,
                   [&](CollectiveCall& call) { describe_call(call, *communicator); });
  }
  return wrap_work(std::move(work), outputs);
}

py::object barrier(const Invocation& invocation) {
  const auto a = invocation.bind<4>();
  return dispatch({invocation, a[0], a[1], a[3]}, Py_None,
                  [](CollectiveCall& call, Communicator& communicator) {
                    call.barrier(communicator.engine());
                  });
}

py::object broadcast(const Invocation& invocation) {
  const auto [tensor, src, group, async_op, group_src, timeout] = invocation.bind<6>();
  return dispatch({invocation, group, async_op, timeout}, tensor,
                  [&](CollectiveCall& call, Communicator& communicator) {
                    call.broadcast(tensor, to_required_member(communicator, src, group_src, "src"));
                  });
}

py::object all_reduce(const Invocation& invocation) {
  const auto [tensor, op, group, async_op, timeout] = invocation.bind<5>();
  const Array array(tensor);
  if (array.is_sparse()) {
    const auto communicator = to_communicator(group, "all_reduce");
    if (!communicator) return py::none();
    auto procedure = make_sparse_all_reduce(*array.tensor, to_reduction(op));
    const bool asynchronous = to_flag(async_op);
    PythonCaller caller(to_timeout(timeout, communicator->timeout()));
    const auto work =
        asynchronous ? start_procedure(*communicator, caller, std::move(procedure)) : nullptr;
    if (!asynchronous) communicator->run(caller, *procedure);
    caller.resume();
    return wrap_work(work, tensor);
  }
  return dispatch(
      {invocation, group, async_op, timeout}, tensor,
      [&](CollectiveCall& call, Communicator&) { call.all_reduce(array, to_reduction(op)); });
}

py::object reduce(const Invocation& invocation) {
  const auto [tensor, dst, op, group, async_op, group_dst, timeout] = invocation.bind<7>();
  return dispatch({invocation, group, async_op, timeout}, tensor,
                  [&](CollectiveCall& call, Communicator& communicator) {
                    call.reduce(tensor, to_required_member(communicator, dst, group_dst, "dst"),
                                to_reduction(op));
                  });
}

py::object all_gather(const Invocation& invocation) {
  const auto [tensor_list, tensor, group, async_op, timeout] = invocation.bind<5>();
  return dispatch({invocation, group, async_op, timeout}, tensor_list,
                  [&](CollectiveCall& call, Communicator&) {
                    call.all_gather(to_arrays(tensor_list, "tensor_list"), tensor);
                  });
}

template <int kAlias>
py::object all_gather_single(const Invocation& invocation) {
  const auto [output, input, group, async_op, timeout] = invocation.bind<5>();
  return dispatch(
      {invocation, group, async_op, timeout}, output,
      [&](CollectiveCall& call, Communicator&) { call.all_gather_single(output, input); });
}

py::object gather(const Invocation& invocation) {
  const auto [tensor, gather_list, dst, group, async_op, group_dst, timeout] = invocation.bind<7>();
  return dispatch({invocation, group, async_op, timeout}, gather_list,
                  [&](CollectiveCall& call, Communicator& communicator) {
                    const int root = to_root(communicator, dst, group_dst, "dst");
                    call.gather(tensor, to_arrays(gather_list, "gather_list"), root);
                  });
}

py::object scatter(const Invocation& invocation) {
  const auto [tensor, scatter_list, src, group, async_op, group_src, timeout] =
      invocation.bind<7>();
  return dispatch({invocation, group, async_op, timeout}, tensor,
                  [&](CollectiveCall& call, Communicator& communicator) {
                    const int root = to_root(communicator, src, group_src, "src");
                    call.scatter(tensor, to_arrays(scatter_list, "scatter_list"), root);
                  });
}

py::object reduce_scatter(const Invocation& invocation) {
  const auto [output, input_list, op, group, async_op, timeout] = invocation.bind<6>();
  return dispatch({invocation, group, async_op, timeout}, output,
                  [&](CollectiveCall& call, Communicator&) {
                    const Reduction reduction = to_reduction(op);
                    call.reduce_scatter(output, to_arrays(input_list, "input_list"), reduction);
                  });
}

template <int kAlias>
py::object reduce_scatter_single(const Invocation& invocation) {
  const auto [output, input, op, group, async_op, timeout] = invocation.bind<6>();
  return dispatch({invocation, group, async_op, timeout}, output,
                  [&](CollectiveCall& call, Communicator&) {
                    call.reduce_scatter_single(output, input, to_reduction(op));
                  });
}

py::object all_to_all(const Invocation& invocation) {
  const auto [outputs, inputs, group, async_op, timeout] = invocation.bind<5>();
  return dispatch({invocation, group, async_op, timeout}, outputs,
                  [&](CollectiveCall& call, Communicator&) {
                    call.all_to_all(to_arrays(outputs, "output_tensor_list"),
                                    to_arrays(inputs, "input_tensor_list"));
                  });
}

py::object all_to_all_single(const Invocation& invocation) {
  const auto [output, input, output_splits, input_splits, group, async_op, timeout] =
      invocation.bind<7>();
  return dispatch(
      {invocation, group, async_op, timeout}, output, [&](CollectiveCall& call, Communicator&) {
        call.all_to_all_single(output, input, to_sizes(output_splits, "output_split_sizes"),
                               to_sizes(input_splits, "input_split_sizes"));
      });
}

}  // namespace

void bind_collectives(py::module_& module) {
  define<barrier>(
      module,
      "barrier(group=None, async_op=False, device_ids=None, timeout=None)\n--\n\n"
      "Wait until every member has called this, and its current GPU stream has got there.");
  define<broadcast>(module,
                    "broadcast(tensor, src=None, group=None, async_op=False, group_src=None, *, "
                    "timeout=None)\n--\n\n"
                    "Copy the tensor of the global rank src into every member's.");
  define<all_reduce>(
      module,
      "all_reduce(tensor, op='sum', group=None, async_op=False, *, timeout=None)\n--\n\n"
      "Reduce the members' tensors in place. Every member gets the same bits.");
  define<reduce>(
      module,
      "reduce(tensor, dst=None, op='sum', group=None, async_op=False, group_dst=None, *, "
      "timeout=None)\n--\n\n"
      "Reduce the members' tensors into that of the global rank dst. The others stay as they are.");
  define<all_gather>(
      module,
      "all_gather(tensor_list, tensor, group=None, async_op=False, *, timeout=None)\n--\n\n"
      "Fill tensor_list with every member's tensor. The sizes may differ.");
  define<all_gather_single<0>>(
      module,
      "all_gather_single(output_tensor, input_tensor, group=None, async_op=False, *, "
      "timeout=None)\n--\n\n"
      "Fill output_tensor with every member's input_tensor, one after another.");
  define<all_gather_single<1>>(module,
                               "all_gather_into_tensor(output_tensor, input_tensor, group=None, "
                               "async_op=False, *, timeout=None)\n--\n\n"
                               "The same as all_gather_single.");
  define<gather>(
      module,
      "gather(tensor, gather_list=None, dst=None, group=None, async_op=False, group_dst=None, *, "
      "timeout=None)\n--\n\n"
      "Fill gather_list on the global rank dst, by default 0, with every member's tensor.");
  define<scatter>(
      module,
      "scatter(tensor, scatter_list=None, src=None, group=None, async_op=False, group_src=None, *, "
      "timeout=None)\n--\n\n"
      "Give each member its entry of the scatter_list of the global rank src, by default 0.");
  define<reduce_scatter>(module,
                         "reduce_scatter(output, input_list, op='sum', group=None, async_op=False, "
                         "*, timeout=None)\n--\n\n"
                         "Give member i the reduction of all members' input_list[i].");
  define<reduce_scatter_single<0>>(
      module,
      "reduce_scatter_single(output, input, op='sum', group=None, async_op=False, *, "
      "timeout=None)\n--\n\n"
      "Give member i the reduction of the i-th equal part of all members' input.");
  define<reduce_scatter_single<1>>(module,
                                   "reduce_scatter_tensor(output, input, op='sum', group=None, "
                                   "async_op=False, *, timeout=None)\n--\n\n"
                                   "The same as reduce_scatter_single.");
  define<all_to_all>(
      module,
      "all_to_all(output_tensor_list, input_tensor_list, group=None, async_op=False, *, "
      "timeout=None)\n--\n\n"
      "Send input_tensor_list[j] to member j, and receive output_tensor_list[j] from it.");
  define<all_to_all_single>(
      module,
      "all_to_all_single(output, input, output_split_sizes=None, input_split_sizes=None, "
      "group=None, async_op=False, *, timeout=None)\n--\n\n"
      "all_to_all on tensors that are split along their first dimension.");
}

}  // namespace mesh
