// The engine, its errors and its work handles, as Python sees them.

#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "python/arguments.h"
#include "python/bindings.h"
#include "torch/gpu_reduce.h"
#include "torch/python_caller.h"
#include "transport/ucx/ucx_worker.h"

namespace mesh {
namespace {

bool exiting = false;  // Guarded by the GIL.

void set_python_error(const Error& error) {
  // A daemon thread that printed a traceback now could abort the interpreter on its way out.
  if (exiting && syscall(SYS_gettid) != getpid()) return PyErr_SetNone(PyExc_SystemExit);
  if (error.voids_results) GpuTransport::unreported.clear();
  if (error.failure == Failure::bad_type) return PyErr_SetString(PyExc_TypeError, error.what());
  if (error.failure == Failure::bad_value) return PyErr_SetString(PyExc_ValueError, error.what());
  // Text that was cut short may end inside a character.
  const py::object text = py::bytes(error.what()).attr("decode")("utf-8", "replace");
  const py::module_ errors = py::module_::import("mesh._errors");
  const py::object raised =
      error.failure == Failure::peer_died  ? errors.attr("PeerDiedError")(text, error.rank)
      : error.failure == Failure::mismatch ? errors.attr("MismatchError")(text)
      : error.failure == Failure::deadlock ? errors.attr("DeadlockError")(text)
      : error.failure == Failure::timeout  ? errors.attr("MeshTimeoutError")(text)
                                           : errors.attr("MeshError")(text);
  if (error.peer_left_in_order) raised.attr("_left_in_order") = true;
  PyErr_SetObject(py::type::handle_of(raised).ptr(), raised.ptr());
}

struct WorkHandle {
  std::shared_ptr<Work> work;
  py::object outputs;
  py::object future;

  void wait(py::handle timeout) {
    PythonCaller caller(to_timeout(timeout.ptr(), kForever));
    work->wait(caller);
    if (const auto error = work->outcome()) std::rethrow_exception(error);
  }

  bool is_completed() {
    PythonCaller caller;
    if (!work->poll(caller)) return false;
    work->outcome();  // From now on the user may move the outputs.
    return true;
  }

  py::list result() const {
    if (outputs.is_none()) return py::list();
    return py::isinstance<py::list>(outputs) || py::isinstance<py::tuple>(outputs)
               ? py::list(outputs)
               : py::list(py::make_tuple(outputs));
  }

  py::object get_future() {
    if (future) return future;
    py::list devices;  // Without them, a future would not order its callbacks' streams.
    if (const auto gpu = gpu_of(work.get())) devices.append(gpu->str());
    future = py::module_::import("torch.futures").attr("Future")(py::arg("devices") = devices);
    // The callback belongs to the work, so a plain pointer to that is enough.
    work->then([work = work.get(), future = hold(future.ptr()), value = hold(result().ptr())] {
      const Gil gil;
      try {
        const py::handle target(future.get());
        after_results(work, [&] {
          work->outcome() ? target.attr("set_exception")(to_python(work->outcome()))
                          : target.attr("set_result")(py::handle(value.get()));
        });
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("completing a future of mesh");
      }
    });
    return future;
  }

  int source_rank() const {
    const auto* request = request_of(work.get());
    if (!request || request->is_send() || !request->done() || request->error()) {
      fail(Failure::other, "only a receive that has succeeded has a source");
    }
    return request->source;
  }
};

Settings to_settings(py::handle settings, bool crowded) {
  const py::object tuning = settings.attr("tuning");
  const auto size = [&](const char* name) { return tuning.attr(name).cast<uint64_t>(); };
  return {{size("ring_bytes"), size("eager_bytes"), size("frame_bytes"), size("chunk_bytes"),
           size("stage_bytes"), size("slice_bytes"), size("direct_bytes"), size("shared_bytes"),
           size("network_bytes"), size("bucket_bytes"), size("gpu_piece_bytes"),
           size("gpu_stage_bytes"), size("gpu_bucket_bytes"), size("piggyback_bytes"),
           size("network_piece_bytes")},
          settings.attr("buffer_limit").cast<uint64_t>(),
          from_seconds(settings.attr("warn_after").cast<double>()),
          settings.attr("direct_copy").cast<bool>(),
          settings.attr("agree_between_hosts").cast<bool>(),
          settings.attr("cuda_ipc").cast<bool>(),
          crowded,
          settings.attr("transport").cast<std::string>() == "ucx"};
}

PeerInfo to_peer_info(int host, uint64_t process, std::string socket_name, std::string ip,
                      uint16_t port, const std::string& key) {
  PeerInfo info{host, process, {std::move(socket_name), std::move(ip), port}};
  if (key.size() != sizeof(Key)) fail(Failure::bad_value, "a key has ", sizeof(Key), " bytes");
  std::memcpy(static_cast<void*>(&info.address.key), key.data(), sizeof(Key));
  return info;
}

std::shared_ptr<Engine> start_engine(uint64_t generation, int rank, std::vector<PeerInfo> peers,
                                     const std::vector<int>& listeners, std::string gpu_kernel,
                                     py::handle settings, bool crowded) {
  std::vector<Descriptor> owned;
  for (const int listener : listeners) owned.emplace_back(listener);
  return std::make_shared<Engine>(World{generation, rank, std::move(peers)}, std::move(owned),
                                  to_settings(settings, crowded),
                                  Engine::GpuOptions{reduce_in_torch, std::move(gpu_kernel)});
}

}  // namespace

void raise_in_python() {
  try {
    throw;
  } catch (const Error& error) {
    set_python_error(error);
  } catch (...) {
    py::detail::try_translate_exceptions();
  }
}

py::object to_python(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const std::exception&) {
    raise_in_python();
  }
  return py::error_already_set().value();
}

void bind_errors(py::module_&) {
  // Not module-local, so that our errors keep their class when they pass through torch.distributed.
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      set_python_error(error);
    }
  });
}

py::object wrap_work(std::shared_ptr<Work> work, PyObject* outputs, bool are_outputs) {
  if (!work) return py::none();
  if (!are_outputs && !gpu_of(work.get())) outputs = Py_None;
  return py::cast(WorkHandle{std::move(work), py::reinterpret_borrow<py::object>(outputs), {}});
}

void bind_work(py::module_& module) {
  py::class_<WorkHandle>(module, "Work",
                         "An asynchronous call. It finishes whether or not anybody waits for it.")
      .def(
          "wait", [](WorkHandle& handle, py::handle timeout) { return handle.wait(timeout), true; },
          py::arg("timeout") = py::none(),
          "Wait for the end, and raise the call's error if it failed. After a timeout the call "
          "goes on.")
      .def("is_completed", &WorkHandle::is_completed,
           "Whether the call has ended, in success or in an error.")
      .def("get_future", &WorkHandle::get_future, "A torch future of the list of output tensors.")
      .def(
          "result", [](WorkHandle& handle) { return handle.wait(py::none()), handle.result(); },
          "Wait, and return the output tensors.")
      .def("_cancel",
           [](WorkHandle& handle) {
             const py::gil_scoped_release release;
             handle.work->cancel(
                 std::make_exception_ptr(Error(Failure::other, "this call was given up")));
           })
      .def("_succeeded",
           [](WorkHandle& handle) { return handle.work->done() && !handle.work->error(); })
      .def("source_rank", &WorkHandle::source_rank,
           "The global rank whose message a finished irecv got.");
}

void bind_scopes(py::module_& module) {
  using Handle = std::shared_ptr<CancelScope>;
  py::class_<CancelScope, Handle>(module, "CancelScope")
      .def(py::init([](uint64_t id, std::vector<uint64_t> processes) {
        std::ranges::sort(processes);
        return std::make_shared<CancelScope>(CancelScope{id, std::move(processes), Clock::now()});
      }))
      .def_readonly("id", &CancelScope::id)
      .def_readonly("processes", &CancelScope::processes);
  module.def("set_scope_of_thread", [](Handle scope) { set_scope_of_thread(std::move(scope)); });
  module.def("set_default_scope", [](Handle scope) { set_default_scope(std::move(scope)); });
}

void bind_engine(py::module_& module) {
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def_property_readonly("ranks", [](const Communicator& self) { return self.group().ranks; })
      .def_property_readonly("context",
                             [](const Communicator& self) { return self.group().context; })
      .def_property_readonly("me", [](const Communicator& self) { return self.group().me; })
      .def_property_readonly("size", [](const Communicator& self) { return self.group().size(); })
      .def_property_readonly("spans_hosts", &Communicator::spans_hosts)
      .def_property_readonly("gpu_route", &Communicator::gpu_route)
      .def_property_readonly("gpu_rendezvous_count", &Communicator::gpu_rendezvous_count)
      .def("root",
           [](const Communicator& self, py::handle rank, py::handle group_rank, const char* name) {
             return to_root(self, rank.ptr(), group_rank.ptr(), name);
           })
      .def_property(
          "timeout", [](const Communicator& self) { return to_seconds(self.timeout()); },
          [](Communicator& self, double seconds) { self.set_timeout(from_seconds(seconds)); })
      .def("close", [](Communicator& self, double linger) {
        PythonCaller caller(from_seconds(linger));
        self.engine().close(self, caller);
      });

  using namespace py::literals;
  module.def("ucx_version", [] { return std::to_array(ucp::library().version); });
  module.def("describe_ucx", [] { return UcxWorker().describe(); });

  py::class_<PeerInfo>(module, "PeerInfo")
      .def(py::init(&to_peer_info), "host"_a, "process"_a, "socket_name"_a, "ip"_a, "port"_a,
           "key"_a);

  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def(py::init(&start_engine), "generation"_a, "rank"_a, "peers"_a, "listeners"_a,
           "gpu_kernel"_a, "settings"_a, "crowded"_a)
      .def_property_readonly("generation",
                             [](const Engine& self) { return self.world().generation; })
      .def("await_neighbours",
           [](Engine& self, double seconds) {
             PythonCaller caller(from_seconds(seconds));
             return self.await_neighbours(caller);
           })
      .def("gone",
           [](Engine& self) {
             std::set<uint64_t> ranks;
             for (size_t i = 0; i < self.peers().notice_count(); ++i)
               ranks.insert(self.peers().notice(i).peer);
             return std::vector(ranks.begin(), ranks.end());
           })
      .def("open",
           [](Engine& self, uint64_t context, std::vector<int> ranks, double timeout) {
             return self.open(context, std::move(ranks), from_seconds(timeout));
           })
      .def("copies_directly",
           [](Engine& self, int rank) {
             PythonCaller caller;
             const auto local = self.await_local(caller, rank);
             return local && local->copies_directly();
           })
      .def("gpu_message_route",
           [](Engine& self, int rank) -> const char* {
             const py::gil_scoped_release release;
             const Progress::QuietLock lock(self.progress());
             const Peer* peer = lock->protocol.find(rank);
             return peer && peer->outbox.gpu.made ? peer->outbox.gpu.made->route() : nullptr;
           })
      .def("confirm_gpu_results",
           [](Engine& self) {
             if (!self.gpu().in_use()) return;
             PythonCaller caller;
             self.confirm_gpu_results(caller, *current_side(self.gpu().gpu().ordinal()));
           })
      .def("use_gpu", [](Engine& self, int ordinal) { self.gpu().use(ordinal); })
      .def_property_readonly(
          "gpu",
          [](Engine& self) {
            return self.gpu().in_use() ? std::optional(self.gpu().gpu().ordinal()) : std::nullopt;
          })
      .def_property_readonly(
          "has_fused_kernel",
          [](Engine& self) { return self.gpu().in_use() && self.gpu().reducer().is_fused(); })
      .def("poll",
           [](Engine& self) {
             PythonCaller caller;
             if (!self.messenger().inherited()) self.progress().poll(caller);
           })
      .def("cancel_scope",
           [](Engine& self, std::shared_ptr<CancelScope> scope, const std::string& reason) {
             PythonCaller caller;
             caller.release();
             self.cancel(scope, reason);
           })
      .def("is_cancelled", &Engine::is_cancelled)
      .def("note_left", &Engine::note_left)
      .def(
          "count_name",
          [](Engine& self, uint64_t name, bool advance) {
            PythonCaller caller;
            return self.count_name(caller, name, advance);
          },
          "name"_a, "advance"_a)
      .def("shutdown", [](Engine& self, double linger, bool crashed) {
        PythonCaller caller(from_seconds(linger));
        auto warnings = self.shutdown(caller, crashed ? PeerState::crashed : PeerState::shut_down);
        release_finished_work();
        return warnings;
      });

  module.def("set_world", &set_world, py::arg("world").none(), py::arg("resolve"));
  module.def("communicator", [](py::handle group, const char* function) {
    return to_communicator(group.ptr(), function).object();
  });
  module.def("note_exit", [] { exiting = true; });
  module.def("simd", [] { return name_of(best_simd()); });
}

}  // namespace mesh
