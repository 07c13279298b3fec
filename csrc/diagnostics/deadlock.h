#pragma once

#include "diagnostics/sample.h"

namespace mesh {

// A set of stuck ranks in which every wait needs a rank of the set.
//
// A rank is stuck if nothing has moved there between two samples, although its waits kept looking,
// and no frame is on its way to it from another such rank. One that computes has no wait, and one
// that is stopped does not look.
struct Deadlock {
  // Has the rank's waits, up to that serial, raise from `raises_at` on, or warn.
  void report_to(RankStatus& status, uint64_t latest_serial, Instant raises_at) const;

  bool is_sure;  // Otherwise another thread or a callback could still free the ranks.
  std::string text;
  std::map<int, uint64_t> latest_serials;  // For each of its ranks, that of the newest wait.
};

// Returns the ranks that are surely deadlocked, if any, and then those that may be. All of the
// earlier samples must have been taken before any of the latest.
std::vector<Deadlock> find_deadlocks(const Samples& earlier, const Samples& latest);

}  // namespace mesh
