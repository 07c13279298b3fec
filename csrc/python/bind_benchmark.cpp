// What `mesh bench` needs to time TCP, the cores' caches and the kernels alone. A loop in Python
// would add as much to each message as the libraries that are compared with it do.

#include <sched.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>

#include "base/error.h"
#include "kernels/reduce.h"
#include "python/bindings.h"
#include "torch/operand.h"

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

// Sums `other` into `total` so many times, with the kernel of one instruction set.
void repeat_sum(std::string_view instructions, pybind11::handle total, pybind11::handle other,
                int repeats) {
  auto simd = best_simd();
  while (simd != Simd::portable && instructions != name_of(simd))
    simd = static_cast<Simd>(static_cast<int>(simd) - 1);
  const Operand into(total.ptr(), Use::update, "total"), from(other.ptr(), Use::read, "other");
  if (instructions != name_of(simd) || into.block().size() != from.block().size())
    fail(Failure::bad_value, "this processor lacks ", instructions, ", or the sizes differ");
  const ReduceKernel kernel = find_kernel(into.dtype(), Reduction::sum, simd);
  std::byte* const targets[] = {into.block().data()};
  const std::byte* const sources[] = {into.block().data(), from.block().data()};
  while (repeats-- > 0) kernel({targets, 1, sources, 2, into.count(), 2});
}

}  // namespace

void bind_benchmark(pybind11::module_& module) {
  module.def("is_amd", &is_amd);
  module.def("repeat_sum", &repeat_sum);
  module.def("pass_cache_line", &pass_cache_line);
  module.def("bare_send", &transfer_all<::send>);
  module.def("bare_recv", &transfer_all<::recv>);
}

}  // namespace mesh
