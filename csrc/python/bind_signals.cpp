#include <signal.h>
#include <unistd.h>

#include "base/error.h"
#include "python/bindings.h"

namespace mesh {
namespace {

pid_t trusted_sender = 0;
void (*python_handler)(int) = nullptr;

void on_termination(int number, siginfo_t* info, void*) {
  if (info->si_pid == trusted_sender) _exit(0);
  python_handler(number);
}

// A handler in Python cannot see who sent a signal, and does not run while its thread is stuck.
void exit_on_sigterm_from(pid_t sender) {
  struct sigaction action;
  sigaction(SIGTERM, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN)
    fail(Failure::bad_value, "SIGTERM has no handler in Python");
  trusted_sender = sender;
  python_handler = action.sa_handler;
  action.sa_sigaction = on_termination;
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void bind_signals(pybind11::module_& module) {
  module.def("exit_on_sigterm_from", &exit_on_sigterm_from);
}

}  // namespace mesh
