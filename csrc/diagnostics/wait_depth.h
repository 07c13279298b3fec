#pragma once

#include "diagnostics/monitor.h"
#include "transport/peer_table.h"

namespace mesh {

// Finds out cheaply whether a deadlock is likely, and what the awaited ranks of other hosts do.
//
// A rank that can move has the depth 0. Any other is one deeper than the rank that holds it up.
// Each works out its own depth from those of a few ranks that it waits for: it reads them on this
// host, and asks for them on others, over connections that exist already. Behind a straggler the
// depths settle at the length of the chain. In and behind a cycle they rise for ever.
class WaitDepth {
 public:
  // What a rank answers.
  struct Report {
    uint32_t depth = 0;
    std::string doing;
  };

  WaitDepth(PeerTable& peers, RankStatus& own, Monitor::Lookup lookup,
            std::function<void(int)> ask);

  // Returns the new depth, or nothing if it is too early for another round. This is for one thread
  // at a time, and the rest for any.
  std::optional<uint32_t> update(Instant now);
  Report own_report() const;
  void on_report(int rank, Report report);
  // What the rank was last doing. This is empty if it has not been asked lately.
  std::string describe(int rank) const;

 private:
  struct Asked {
    Report report;
    Instant answered_at{};
    Instant unanswered_since = kNever;
  };

  std::vector<int> choose_ranks(const Sample::Wait& wait);
  uint32_t depth_of(const Sample::Wait& wait, Instant now);
  uint32_t depth_of(int rank, Instant now);

  PeerTable& peers_;
  RankStatus& own_;
  const Monitor::Lookup lookup_;
  const std::function<void(int)> ask_;

  uint64_t activity_ = 0;
  uint64_t rounds_ = 0;
  int deepest_rank_ = -1;
  Instant updated_at_{}, changed_at_{};

  mutable std::mutex mutex_;
  std::map<int, Asked> asked_;
};

}  // namespace mesh
