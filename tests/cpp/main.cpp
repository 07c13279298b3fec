#include "harness.h"

// libstdc++ counts an exception's references with atomics that TSan cannot see.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::__exception_ptr::exception_ptr::_M_release\n"
         "race:std::runtime_error::~runtime_error\n";
}

// TSan would otherwise sleep for a second at the exit of each process that has had threads.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "atexit_sleep_ms=0";
}

[[gnu::constructor(101)]] static void before_static_objects() { mesh::test::track_leaks(false); }

int main(int argc, char** argv) {
  mesh::test::track_leaks(true);
  return mesh::test::run_tests({argv + 1, argv + argc});
}
