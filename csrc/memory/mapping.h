#pragma once

#include <memory>
#include <optional>

#include "base/bytes.h"
#include "base/descriptor.h"

namespace mesh {

// Makes a memfd that can never shrink, so that a range which was once inside it cannot raise
// SIGBUS. The name shows only in /proc.
Descriptor create_shared_file(const char* name, size_t bytes = 0);

// Whether vm.overcommit_memory is 2. The kernel then charges a memfd for each page when it is first
// touched, and raises SIGBUS at the limit.
bool commit_is_limited();
// Has the range charged now, so that the limit gives an error.
void commit_pages(int file, uint64_t offset, size_t bytes);

uint64_t size_of_file(const Descriptor& file);
// Gives the range's memory back. It then reads as zeros.
void free_pages(const Descriptor& file, uint64_t offset, uint64_t bytes);

// Zeroed or shared pages of a fixed size. Unlike a Segment, this keeps no descriptor open.
class Mapping {
 public:
  Mapping() = default;
  // Maps private memory.
  explicit Mapping(size_t bytes);
  // Maps the start of a file. Throws if the file is too short.
  Mapping(const Descriptor& file, size_t bytes);
  // Maps a range that may reach beyond the file's end. A forked child does not get this mapping,
  // which would keep the file's memory alive.
  static Mapping of_range(const Descriptor& file, uint64_t offset, size_t bytes);

  std::byte* data() const { return data_.get(); }

 private:
  struct Unmap {
    size_t bytes;
    std::optional<uint32_t> only_at_fork_depth;
    void operator()(std::byte* data) const;
  };

  void map(int file, int flags, size_t bytes, uint64_t offset = 0);

  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0, {}}};
};

}  // namespace mesh
