#include <ATen/record_function.h>

#include "python/arguments.h"

namespace mesh {

PyObject* call_profiled(PyObject* (*body)(const Invocation&), const Invocation& invocation) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) [[likely]]
    return body(invocation);
  at::RecordFunction event(std::move(*callbacks));
  event.before(concat("mesh.", invocation.parameters.function()));
  return body(invocation);
}

}  // namespace mesh
