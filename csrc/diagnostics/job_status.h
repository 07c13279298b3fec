#pragma once

// How `mesh status` gets the samples of a whole job from one of its ranks.

#include "diagnostics/sample.h"

namespace mesh {

struct JobStatus {
  // A rank that has no sample.
  struct Absent {
    enum Reason : uint8_t { shut_down, gone, silent, host_silent };

    Reason reason;
    std::string host;  // This is its address if no rank there has answered.
  };

  std::string encode() const;

  // These two run in another process, which has opened the arena of a rank. The first returns a
  // ticket, and the second nothing until that has been answered.
  static uint64_t request(int arena);
  static std::optional<JobStatus> read(int arena, uint64_t ticket);

  Samples samples;
  std::map<int, Absent> absent;
};

}  // namespace mesh
