#pragma once

#include <dlfcn.h>

#include "base/error.h"

namespace mesh {

// A library that is loaded at run time, for good. A copy that the process has already is used.
class SharedLibrary {
 public:
  SharedLibrary(const char* file, const char* advice)
      : file_(file), advice_(advice), handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) fail(Failure::other, "could not load ", file, " (", dlerror(), "). ", advice);
  }

  template <class Function>
  void find(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (!function) fail(Failure::other, file_, " is too old: it has no ", symbol, ". ", advice_);
  }

 private:
  const char* file_;
  const char* advice_;
  void* handle_;
};

}  // namespace mesh
