#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace mesh {

// Owns a file descriptor. A forked child loses its copy at once, so that a DataLoader worker
// cannot keep its dead parent's connections open.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept { swap(other); }
  Descriptor& operator=(Descriptor other) noexcept {
    swap(other);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  void swap(Descriptor& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(fork_depth_, other.fork_depth_);
  }

  int fd_ = -1;
  uint32_t fork_depth_ = 0;
};

// Where mapped bytes lie in their file.
struct FilePlace {
  int file;
  uint64_t offset;
};

// Whether the other end has closed the socket, even if some of its bytes are still unread.
bool has_hung_up(int socket);

namespace detail {
extern std::atomic<uint32_t> forks;
}

// Rises by one in a forked child. An object that noted another value belongs to an ancestor.
inline uint32_t fork_depth() { return detail::forks.load(std::memory_order_relaxed); }

}  // namespace mesh
