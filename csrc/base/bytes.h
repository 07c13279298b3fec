#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>

namespace mesh {

inline constexpr size_t kCacheLine = 64;
// The unit in which shared memory is laid out, on every host. ARM kernels may have larger pages.
inline constexpr size_t kPage = 4096;
inline constexpr size_t kHugePage = 2 << 20;

using Block = std::span<std::byte>;

constexpr uint64_t divide_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit; }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return divide_up(value, unit) * unit; }
constexpr uint64_t round_down(uint64_t value, uint64_t unit) { return value / unit * unit; }

// The part of `block` in [offset, offset + bytes); empty beyond its end.
inline Block clip(Block block, size_t offset, size_t bytes) {
  if (offset >= block.size()) return {};
  return block.subspan(offset, bytes < block.size() - offset ? bytes : block.size() - offset);
}

template <class Plain>
Block bytes_of(Plain& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

inline bool overlap(Block a, Block b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

// memcpy that allows the null pointers of empty tensors.
inline void copy_bytes(void* to, const void* from, size_t bytes) {
  if (bytes != 0) std::memcpy(to, from, bytes);
}

// The fastest way to copy differs between the makers of processors.
inline bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Copies one piece of a destination of `total` bytes. Where that is too large to stay in cache, the
// stores go past it, which saves reading each line before it is overwritten.
void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes);
inline void copy_piece(std::byte* to, const std::byte* from, size_t bytes, size_t total) {
  total >= (12 << 20) ? copy_past_cache(to, from, bytes) : copy_bytes(to, from, bytes);
}

// Page faults cost more than the copy that fills fresh memory, so large buffers take huge pages.
void prefer_huge_pages(Block block);

// Gives the pages that lie wholly within this range back to the system.
void release_whole_pages(Block range);

// Uninitialised private memory.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(size_t size);
  // For a rare need. When these are freed, malloc does not get to keep a large block resident.
  static Bytes temporary(size_t size);

  std::byte* data() const { return data_ ? data_.get() + offset_ : nullptr; }
  size_t size() const { return data_ ? size_ : 0; }
  Block block() const { return {data(), size()}; }
  // What was allocated on either side of the block in order to align it.
  std::array<Block, 2> padding() const;

 private:
  size_t alignment() const;

  struct Free {
    void operator()(std::byte* data) const;
    Block to_release;
  };
  std::unique_ptr<std::byte, Free> data_;
  size_t size_ = 0, offset_ = 0;
};

}  // namespace mesh
