#pragma once

#include <Python.h>

#include <memory>
#include <optional>

#include "base/caller.h"
#include "base/function_ref.h"

namespace mesh {

// A caller that keeps the GIL while the call is quick, and lets Python's signal handlers run while
// it waits. It also suits threads that come without the GIL, as torch's do.
class PythonCaller final : public Caller {
 public:
  using Caller::Caller;
  ~PythonCaller() override { resume(); }

  // Takes the GIL back, if it was released.
  void resume() {
    if (saved_) reacquire();
  }

  // It runs once, before the GIL is first released.
  std::optional<FunctionRef<void>> before_release;

  void release() override;
  void check_interrupt() override;
  std::string place() override;
  void warn(const std::string& text) override;

 private:
  void reacquire();

  PyThreadState* saved_ = nullptr;
};

// Takes the GIL on any thread. During the interpreter's exit it parks the thread for good, where
// Python would unwind it through code that cannot throw.
class Gil {
 public:
  Gil();
  Gil(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// A reference that may be dropped without the GIL.
std::shared_ptr<PyObject> hold(PyObject* object);

}  // namespace mesh
