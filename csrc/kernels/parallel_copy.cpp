#include "kernels/parallel_copy.h"

#include <pthread.h>
#include <sched.h>

#include "base/error.h"
#include "base/threads.h"

namespace mesh {
namespace {

constexpr size_t kChunk = 256 << 10;
constexpr size_t kLeastHelped = 4 << 20;  // Starting a thread takes about as long as 1 MiB.

struct Copy {
  Block to, from;
  std::atomic<size_t> claimed{0}, copied{0};
  std::atomic<bool> is_placed{false};

  void take_chunks() {
    // Relaxed: a claim only divides the work.
    for (size_t at; (at = claimed.fetch_add(kChunk, std::memory_order_relaxed)) < to.size();) {
      const Block chunk = clip(to, at, kChunk);
      copy_piece(chunk.data(), from.data() + at, chunk.size(), to.size());
      copied.fetch_add(chunk.size(), std::memory_order_release);
    }
  }
};

// Where a peer spins on the other core, the kernel would often queue the helper behind us.
void start_helper(const std::shared_ptr<Copy>& copy) {
  cpu_set_t others;
  const int here = sched_getcpu();
  if (here < 0 || sched_getaffinity(0, sizeof others, &others) != 0) return;
  CPU_CLR(here, &others);
  if (CPU_COUNT(&others) == 0) return;
  std::thread helper = start_thread("mesh-copy", [copy] {
    copy->is_placed.wait(false);  // glibc would take the handle of an ended thread for the caller.
    copy->take_chunks();  // If it starts late, it finds no chunk left, and touches neither block.
  });
  pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
  copy->is_placed.store(true);
  copy->is_placed.notify_one();
  helper.detach();
}

}  // namespace

void copy_in_parallel(Block to, Block from) {
  if (to.size() < kLeastHelped) return copy_bytes(to.data(), from.data(), to.size());
  const auto copy = std::make_shared<Copy>();
  copy->to = to;
  copy->from = from;
  try {
    start_helper(copy);
  } catch (const Error&) {
    // Then this thread takes them all.
  }
  copy->take_chunks();
  while (copy->copied.load(std::memory_order_acquire) != to.size()) std::this_thread::yield();
}

}  // namespace mesh
