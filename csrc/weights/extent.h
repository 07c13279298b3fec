#pragma once

#include <map>

#include "base/clock.h"
#include "memory/mapping.h"
#include "rdma/window.h"
#include "weights/byte_ranges.h"

namespace mesh {

// A piece of a host's sparse file of weights, mapped into this process. It holds either what a
// publisher of this host wrote, or a replica of what one wrote elsewhere.
//
// Behind the data, a replica has a stamp, which says whose bytes these are, and a bitmap of the
// granules that have arrived. Several processes may fill it at once.
class Extent {
 public:
  // How much of the file an extent with so many bytes of data takes.
  static uint64_t span(uint64_t bytes);

  // `offset` and `bytes` are multiples of the page size. The file grows if it is too short.
  Extent(const Descriptor& file, uint64_t offset, uint64_t bytes);

  Block data() const { return {mapping_.data(), bytes_}; }

  uint64_t stamp() const;
  // Forgets what has arrived. Nobody else may be using the replica.
  void reset(uint64_t stamp);
  ByteRanges missing(const ByteRanges& wanted) const;
  void mark_present(const ByteRanges& ranges);

 private:
  uint64_t* trailer() const { return reinterpret_cast<uint64_t*>(mapping_.data() + bytes_); }
  template <class Visit>
  void for_each_word(const ByteRanges& ranges, Visit visit) const;

  const uint64_t bytes_;
  Mapping mapping_;
};

// Lets the processes of other hosts read a whole file of extents.
class FileWindow final : public Window {
 public:
  explicit FileWindow(std::shared_ptr<const Descriptor> file) : file_(std::move(file)) {}

  uint64_t size() const override { return size_of_file(*file_); }
  std::optional<int> file() const override { return file_->get(); }
  Block at(uint64_t offset, size_t bytes) override;

 private:
  struct View {
    Mapping mapping;
    Instant last_use;
  };

  const std::shared_ptr<const Descriptor> file_;
  std::map<uint64_t, View> views_;
};

}  // namespace mesh
