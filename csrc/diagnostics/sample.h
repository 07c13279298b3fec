#pragma once

#include <set>

#include "diagnostics/encoding.h"
#include "diagnostics/status.h"

namespace mesh {

// A rank is stuck if nothing moves there between two samples that lie this far apart.
inline constexpr Duration kSamplingPeriod = 1500ms;

// A copy of a rank's status at one moment, which can travel to another host.
struct Sample {
  struct Wait {
    uint64_t serial;
    uint64_t looks;  // This is zero if the wait has not looked for news lately.
    Duration waited;
    Awaiting::Needs needs;
    bool ends_soon;
    bool lists_all_ranks;
    std::vector<int> ranks;
    std::string description;

    // Whether the wait cannot end unless one of these ranks acts.
    bool needs_one_of(const std::set<int>& others) const;
  };

  // "waits in ... " or "is not waiting ...".
  std::string describe() const;
  void encode(Encoder& out) const;
  static Sample decode(Decoder& in);

  int pid = 0;
  std::string host;
  uint64_t activity = 0;
  uint64_t bytes_moved = 0;
  std::string last_call;
  std::vector<Wait> waits;
  bool is_idle = false;     // A call of the user's waits, and so does all work in the background.
  bool is_sure = false;     // Nothing but these waits can act for the rank.
  bool is_stopped = false;  // Only a survey for `mesh status` finds this out.
  FrameCounts frames;       // Only a survey for deadlocks reads these.
};

using Samples = std::map<int, Sample>;

Sample take_sample(const RankStatus& status);

void encode(const Samples& samples, Encoder& out);
Samples decode_samples(Decoder& in);

}  // namespace mesh
