#include "kernels/parallel_copy.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>

#include "base/error.h"
#include "base/threads.h"

namespace mesh {
namespace {

constexpr size_t kChunk = 256 << 10;
constexpr size_t kLeastHelped = 4 << 20;  // Starting a thread takes about as long as 1 MiB.
// Stores that pass the cache end with a fence, which a shorter piece would not make up for.
constexpr size_t kLeastUncachedPiece = 16 << 10;

struct Copy {
  std::vector<CopyPiece> pieces;
  std::vector<size_t> ends;  // Where each piece ends, if all are laid end to end.
  size_t total = 0;
  std::atomic<size_t> claimed{0}, copied{0};
  std::atomic<bool> is_placed{false};

  void take_chunks() {
    // Relaxed: a claim only divides the work.
    for (size_t at; (at = claimed.fetch_add(kChunk, std::memory_order_relaxed)) < total;) {
      const size_t end = std::min(total, at + kChunk);
      copy_range(at, end);
      copied.fetch_add(end - at, std::memory_order_release);
    }
  }

  void copy_range(size_t at, size_t end) const {
    for (size_t i = std::ranges::upper_bound(ends, at) - ends.begin(); at < end; ++i) {
      const CopyPiece& piece = pieces[i];
      const size_t skipped = piece.bytes - (ends[i] - at), bytes = std::min(end, ends[i]) - at;
      copy_piece(piece.to + skipped, piece.from + skipped, bytes,
                 piece.bytes < kLeastUncachedPiece ? 0 : total);
      at += bytes;
    }
  }
};

// Where a peer spins on the other core, the kernel would often queue a helper behind us.
void start_helpers(const std::shared_ptr<Copy>& copy, int most) {
  cpu_set_t others;
  const int here = sched_getcpu();
  if (here < 0 || sched_getaffinity(0, sizeof others, &others) != 0) return;
  CPU_CLR(here, &others);
  try {
    for (int left = std::min(most, CPU_COUNT(&others)); left > 0; --left) {
      std::thread helper = start_thread("mesh-copy", [copy] {
        // glibc would take the handle of an ended thread for the caller.
        copy->is_placed.wait(false);
        copy->take_chunks();  // If it starts late, it finds no chunk left, and touches no piece.
      });
      pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
      helper.detach();
    }
  } catch (const Error&) {
    // Then fewer threads take all the chunks.
  }
  copy->is_placed.store(true);
  copy->is_placed.notify_all();
}

}  // namespace

void copy_in_parallel(std::vector<CopyPiece> pieces, int threads) {
  const auto copy = std::make_shared<Copy>();
  copy->pieces = std::move(pieces);
  copy->ends.reserve(copy->pieces.size());
  for (const CopyPiece& piece : copy->pieces) copy->ends.push_back(copy->total += piece.bytes);
  if (const size_t helpers = std::min<size_t>(threads - 1, copy->total / kLeastHelped))
    start_helpers(copy, static_cast<int>(helpers));
  copy->take_chunks();
  while (copy->copied.load(std::memory_order_acquire) != copy->total) std::this_thread::yield();
}

void copy_in_parallel(Block to, Block from) {
  if (to.size() < kLeastHelped) return copy_bytes(to.data(), from.data(), to.size());
  copy_in_parallel({{to.data(), from.data(), to.size()}}, 2);
}

}  // namespace mesh
