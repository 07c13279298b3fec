#include "torch/python_caller.h"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

namespace mesh {
namespace {

template <class Acquire>
void acquire_or_park(Acquire acquire) {
  try {
    acquire();
  } catch (...) {  // Only pthread_exit's unwinding comes out of Python.
    for (;;) pause();
  }
}

bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

}  // namespace

void PythonCaller::release() {
  if (const auto step = std::exchange(before_release, std::nullopt)) (*step)();
  if (!saved_ && PyGILState_Check()) saved_ = PyEval_SaveThread();
}

void PythonCaller::reacquire() {
  acquire_or_park([&] { PyEval_RestoreThread(std::exchange(saved_, nullptr)); });
}

void PythonCaller::check_interrupt() {
  if (!is_main_thread()) return;
  const Gil gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

std::string PythonCaller::place() {
  const Gil gil;
  return pybind11::module_::import("mesh._errors").attr("user_place")().cast<std::string>();
}

void PythonCaller::warn(const std::string& text) {
  const Gil gil;
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "mesh: %s", text.c_str()) != 0)
    throw pybind11::error_already_set();
}

Gil::Gil() {
  acquire_or_park([&] { state_ = PyGILState_Ensure(); });
}

std::shared_ptr<PyObject> hold(PyObject* object) {
  return {Py_NewRef(object), [](PyObject* held) {
            if (!Py_IsInitialized()) return;
            const Gil gil;
            Py_DECREF(held);
          }};
}

}  // namespace mesh
