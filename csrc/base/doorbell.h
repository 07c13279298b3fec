#pragma once

#include <atomic>
#include <cstdint>

#include "base/bytes.h"
#include "base/clock.h"

namespace mesh {

// Lets threads sleep until something happens, also across processes.
//
// A sleeper calls arm(), checks its condition once more, and calls sleep(). A waker makes the
// condition true and calls ring(). Each side has a full fence between its store and its load, so
// either the sleeper sees the condition or the waker sees the armed bit.
class alignas(kCacheLine) Doorbell {
 public:
  uint32_t arm() {
    const uint32_t armed = word_.fetch_or(kArmed, std::memory_order_relaxed) | kArmed;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return armed;
  }

  void sleep(uint32_t armed, Duration longest);

  void ring() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    ring_after_fence();
  }

  // For ringing several bells behind one fence.
  void ring_after_fence() {
    const uint32_t word = word_.load(std::memory_order_relaxed);
    if (word & kArmed) wake(word);
  }

 private:
  static constexpr uint32_t kArmed = 1;  // The bits above count rings.

  void wake(uint32_t word);

  std::atomic<uint32_t> word_{0};
};

}  // namespace mesh
