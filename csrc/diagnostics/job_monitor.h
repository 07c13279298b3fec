#pragma once

#include <thread>

#include "diagnostics/deadlock.h"
#include "diagnostics/survey.h"
#include "diagnostics/wait_depth.h"

namespace mesh {

// A rank's part in the diagnosis of a job of several hosts.
//
// A long wait only asks the ranks that it waits for (wait_depth.h). If that hints at a cycle, one
// rank surveys the whole job twice (survey.h), compares the samples (deadlock.h), and reports to
// the hosts concerned. `mesh status` has a rank survey the job once. A thread runs the surveys, and
// the transport's threads answer, so neither depends on what the program is doing.
class JobMonitor {
 public:
  // `count_frames` may take the engine's lock.
  JobMonitor(PeerTable& peers, RankStatus& own, Monitor::Lookup lookup,
             std::function<FrameCounts()> count_frames);
  JobMonitor(const JobMonitor&) = delete;
  ~JobMonitor() { stop(); }

  void stop();

  // A long wait calls this every tick, with no lock held.
  void follow_waits(Instant now);
  // What an awaited rank of another host is doing, or nothing if that is not known.
  std::string describe(int rank) const { return depth_.describe(rank); }

 private:
  enum class Message : uint8_t { depth_question, depth_answer, question, answer, deadlock };
  enum class Goal : uint8_t { deadlocks, status };

  // The survey under way for one goal.
  struct Running {
    uint64_t number;
    Survey survey;
  };
  struct Answer {
    uint64_t number;
    Route route;
    Samples samples;
  };

  bool is_survey_due(uint32_t depth, Instant now);

  void on_message(const Route& back, Decoder& in);
  void send(const Route& route, const Encoder& message);
  RankStatus* status_of(int rank) const;
  Samples sample_this_host(Goal goal) const;

  // These run on the thread.
  void run();
  bool advance(Running& running, Goal goal, std::vector<Answer>& answers);
  void advance_search(std::vector<Answer>& answers);
  void advance_status(std::vector<Answer>& answers);
  void report(const Deadlock& deadlock, const Survey& survey);
  void publish_status(const Survey& survey);

  PeerTable& peers_;
  RankStatus& own_;
  const Monitor::Lookup lookup_;
  const std::function<FrameCounts()> count_frames_;
  std::vector<int> local_ranks_;
  WaitDepth depth_;

  std::mutex follow_mutex_;
  uint32_t likely_depth_;  // No chain of waits in a collective is as long.
  uint32_t stagger_;
  uint32_t surveyed_depth_ = 0;
  Instant surveyed_at_{};

  std::atomic<bool> wants_search_{false};
  std::atomic<bool> stopping_{false};
  std::mutex answers_mutex_;
  std::vector<Answer> answers_;

  // Only the thread uses these.
  uint64_t surveys_ = 0;
  std::optional<Running> search_, status_survey_;
  std::optional<Survey> first_survey_;
  Instant second_survey_at_{};
  uint64_t ticket_ = 0;
  std::unique_ptr<Arena::Allocation> published_;

  const std::shared_ptr<Relay> relay_;  // The transport keeps it for longer than this object lives.
  std::thread thread_;
};

}  // namespace mesh
