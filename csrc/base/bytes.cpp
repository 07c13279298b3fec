#include "base/bytes.h"

#include <sys/mman.h>
#include <unistd.h>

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
  // Intel's processors prefetch within a page, so copying several pages at once is a quarter
  // faster. On AMD's it is as much slower.
  constexpr size_t kWays = 4;
  for (size_t way; !is_amd() &&
                   (way = std::min(kPage, round_down((bytes - done) / kWays, 2 * kCacheLine))) != 0;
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

void prefer_huge_pages(Block block) {
  const auto start = reinterpret_cast<uintptr_t>(block.data());
  const uintptr_t first = round_up(start, kHugePage);
  const uintptr_t last = round_down(start + block.size(), kHugePage);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

void release_whole_pages(Block range) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  const auto start = reinterpret_cast<uintptr_t>(range.data());
  const uintptr_t first = round_up(start, page), last = round_down(start + range.size(), page);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
}

void Bytes::Free::operator()(std::byte* data) const {
  if (!to_release.empty()) release_whole_pages(to_release);
  std::free(data);
}

Bytes Bytes::temporary(size_t size) {
  Bytes bytes(size);
  if (bytes.alignment() == kHugePage) bytes.data_.get_deleter().to_release = bytes.block();
  return bytes;
}

// Tensors may come to lie in a large buffer, and torch aligns those to a cache line.
size_t Bytes::alignment() const {
  return size_ >= 2 * kHugePage ? kHugePage : size_ >= 16 * kPage ? kCacheLine : 1;
}

std::array<Block, 2> Bytes::padding() const {
  if (!data_) return {};
  return {Block{data_.get(), offset_}, Block{data() + size_, alignment() - 1 - offset_}};
}

Bytes::Bytes(size_t size) : size_(size) {
  if (size == 0) return;
  // It is aligned here, because glibc reuses a large block of malloc's, but never one of
  // aligned_alloc's.
  const size_t unit = alignment();
  data_.reset(static_cast<std::byte*>(std::malloc(size + unit - 1)));
  if (!data_) {
    errno = ENOMEM;
    fail_system(concat("allocate ", size, " bytes"));
  }
  offset_ = -reinterpret_cast<uintptr_t>(data_.get()) & (unit - 1);
  if (unit == kHugePage) prefer_huge_pages(block());
}

}  // namespace mesh
