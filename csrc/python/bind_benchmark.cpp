// What `mesh bench` needs to show the least that TCP and the cores' caches cost. A loop in Python
// would add as much to each message as the libraries that are compared with it do.

#include <sched.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>

#include "base/error.h"
#include "python/bindings.h"

namespace mesh {
namespace {

// A round trip on idle cores takes fewer tries. On busy ones, the peer may need this core.
constexpr int kTriesBeforeYielding = 200;

template <auto transfer>
void transfer_all(int socket, uintptr_t address, size_t bytes) {
  for (int64_t tries = 0; bytes > 0;) {
    const ssize_t moved =
        transfer(socket, reinterpret_cast<void*>(address), bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (moved > 0) {
      address += moved;
      bytes -= moved;
      tries = 0;
    } else if (moved == 0) {
      fail(Failure::other, "the other rank has closed the benchmark's bare socket");
    } else if (errno != EAGAIN && errno != EINTR) {
      fail_system("using the benchmark's bare socket");
    } else if (++tries > kTriesBeforeYielding) {
      if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
      sched_yield();
    }
  }
}

// Two processes pass a shared word back and forth, each at the counts that have its parity.
void pass_cache_line(uintptr_t address, uint64_t first, uint64_t end) {
  auto& word = *reinterpret_cast<std::atomic<uint64_t>*>(address);
  for (uint64_t count = first; count < end; count += 2) {
    for (int tries = 1; word.load(std::memory_order_acquire) != count; ++tries) {
      if (tries % 100'000 != 0) continue;
      if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
      sched_yield();
    }
    word.store(count + 1, std::memory_order_release);
  }
}

}  // namespace

void bind_benchmark(pybind11::module_& module) {
  module.def("pass_cache_line", &pass_cache_line);
  module.def("bare_send", &transfer_all<::send>);
  module.def("bare_recv", &transfer_all<::recv>);
}

}  // namespace mesh
