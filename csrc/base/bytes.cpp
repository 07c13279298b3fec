#include "base/bytes.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/error.h"

namespace mesh {

void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#ifdef __SSE2__
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  copy_bytes(to, from, done);
  const auto copy_line = [&](size_t at) {
#pragma GCC unroll 4
    for (size_t part = at; part < at + kCacheLine; part += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + part),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + part)));
    }
  };
  // The processor prefetches within a page, so copying several pages at once is a quarter faster.
  constexpr size_t kWays = 4;
  for (size_t way; (way = std::min(kPage, round_down((bytes - done) / kWays, 2 * kCacheLine))) != 0;
       done += kWays * way) {
    for (size_t offset = done; offset < done + way; offset += 2 * kCacheLine) {
      for (size_t at = offset; at < offset + kWays * way; at += way)
        copy_line(at), copy_line(at + kCacheLine);
    }
  }
  for (; done + kCacheLine <= bytes; done += kCacheLine) copy_line(done);
  _mm_sfence();  // A release store would not order these.
#endif
  copy_bytes(to + done, from + done, bytes - done);
}

Bytes::Bytes(size_t size) : size_(size) {
  constexpr size_t kHugePage = 2 << 20;
  if (size == 0) return;
  // Page faults cost more than the copy that fills a fresh buffer, so large ones take huge pages.
  const bool huge = size >= 2 * kHugePage;
  // Tensors may come to lie in a large buffer, and torch aligns those to a cache line.
  const size_t unit = huge ? kHugePage : kCacheLine;
  void* data =
      size >= 16 * kPage ? std::aligned_alloc(unit, round_up(size, unit)) : std::malloc(size);
  if (data == nullptr) {
    errno = ENOMEM;
    fail_system(concat("allocate ", size, " bytes"));
  }
  if (huge) madvise(data, size, MADV_HUGEPAGE);
  data_.reset(static_cast<std::byte*>(data));
}

}  // namespace mesh
