#pragma once

namespace mesh {

// A borrowed callable without arguments. Unlike std::function it never allocates.
template <class Result>
class FunctionRef {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* erased) -> Result {
          return (*static_cast<const Callable*>(erased))();
        }) {}

  Result operator()() const { return call_(callable_); }

 private:
  const void* callable_;
  Result (*call_)(const void*);
};

}  // namespace mesh
