#include "core/helped_copy.h"

#include "core/error.h"
#include "core/progress_thread.h"

namespace mesh {
namespace {

constexpr size_t kChunk = 256 << 10;
constexpr size_t kLeastHelped = 4 << 20;  // Starting a thread takes about as long as 1 MiB.

struct Copy {
  Block to, from;
  std::atomic<size_t> claimed{0}, copied{0};

  void take_chunks() {
    // Relaxed: a claim only divides the work.
    for (size_t at; (at = claimed.fetch_add(kChunk, std::memory_order_relaxed)) < to.size();) {
      const Block chunk = clip(to, at, kChunk);
      copy_piece(chunk.data(), from.data() + at, chunk.size(), to.size());
      copied.fetch_add(chunk.size(), std::memory_order_release);
    }
  }
};

}  // namespace

void copy_with_helper(Block to, Block from) {
  if (to.size() < kLeastHelped) return copy_bytes(to.data(), from.data(), to.size());
  const auto copy = std::make_shared<Copy>();
  copy->to = to;
  copy->from = from;
  try {
    // A helper that starts late finds no chunk left, and so touches neither block.
    start_thread("mesh-copy", [copy] { copy->take_chunks(); }).detach();
  } catch (const Error&) {
    // Then this thread takes them all.
  }
  copy->take_chunks();
  while (copy->copied.load(std::memory_order_acquire) != to.size()) std::this_thread::yield();
}

}  // namespace mesh
