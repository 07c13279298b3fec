#include "diagnostics/job_monitor.h"

#include <algorithm>
#include <bit>
#include <fstream>
#include <random>
#include <utility>

#include "base/threads.h"
#include "diagnostics/job_status.h"

namespace mesh {
namespace {

// While depths keep rising and surveys find nothing to raise, each comes at twice the depth of the
// last, but at most this much later.
constexpr uint32_t kLongestBackOff = 100;
// Another rank's search has ended by then, or has surveyed this host again.
constexpr Duration kSearchLasts = kSamplingPeriod + 500ms;
constexpr Duration kShortestReportDelay = 300ms, kLongestReportDelay = 1s;

bool is_process_stopped(int pid) {
  std::string stat;
  std::getline(std::ifstream(concat("/proc/", pid, "/stat")), stat);
  const size_t state = stat.rfind(") ");
  return state != stat.npos && (stat[state + 2] == 'T' || stat[state + 2] == 't');
}

// All ranks of a deadlock suspect it at about the same time. Each waits some more rounds, with half
// as many ranks at each earlier round, so that only a few start before a survey reaches the others.
uint32_t draw_stagger(const World& world) {
  std::mt19937_64 random(world.generation + world.rank);
  return std::bit_width(random() % world.size());
}

uint32_t count_hosts(const World& world) {
  std::set<int> hosts;
  for (const PeerInfo& peer : world.peers) hosts.insert(peer.host);
  return hosts.size();
}

}  // namespace

JobMonitor::JobMonitor(PeerTable& peers, RankStatus& own, Monitor::Lookup lookup,
                       std::function<FrameCounts()> count_frames)
    : peers_(peers),
      own_(own),
      lookup_(std::move(lookup)),
      count_frames_(std::move(count_frames)),
      depth_(peers, own, lookup_,
             [this](int rank) { send({own_.rank, rank}, Encoder().put(Message::depth_question)); }),
      likely_depth_(3 + 2 * std::bit_width(count_hosts(peers.world()))),
      stagger_(draw_stagger(peers.world())),
      relay_(std::make_shared<Relay>(
          own.rank, own.world_size,
          [&peers](int rank, std::string bytes) {
            if (!peers.world().is_local(rank)) peers.send_control(rank, std::move(bytes));
          },
          [this](const Route& back, Decoder& in) { on_message(back, in); })) {
  for (int rank = 0; rank < own.world_size; ++rank) {
    if (peers.world().is_local(rank)) local_ranks_.push_back(rank);
  }
  thread_ = start_thread("mesh-monitor", [this] { run(); });
  peers.on_control(
      [relay = relay_](int rank, const std::string& bytes) { relay->receive(rank, bytes); });
}

void JobMonitor::stop() {
  relay_->close();
  stopping_.store(true);
  own_.monitor_bell.ring();
  end_thread(thread_);
}

void JobMonitor::follow_waits(Instant now) {
  const std::unique_lock lock(follow_mutex_, std::try_to_lock);
  const std::optional<uint32_t> depth = lock ? depth_.update(now) : std::nullopt;
  if (!depth) return;
  if (*depth != 0) {
    // The activity is read first, so counts that anything has overtaken are never taken as valid.
    const uint64_t activity = own_.activity.load();
    FrameCounts counts = count_frames_();
    if (own_.read_frame_counts(activity) != counts) own_.write_frame_counts(activity, counts);
  }
  if (!is_survey_due(*depth, now)) return;
  wants_search_.store(true);
  own_.monitor_bell.ring();
}

bool JobMonitor::is_survey_due(uint32_t depth, Instant now) {
  const Instant surveyed_at = own_.surveyed_at.load();
  const bool was_surveyed = std::exchange(surveyed_at_, surveyed_at) != surveyed_at;
  if (was_surveyed || depth < surveyed_depth_) surveyed_depth_ = depth;
  const uint64_t backed_off =
      uint64_t{surveyed_depth_} + std::min(surveyed_depth_, kLongestBackOff);
  return depth >= std::max<uint64_t>(likely_depth_, backed_off) + stagger_ &&
         now - surveyed_at >= kSearchLasts;
}

void JobMonitor::send(const Route& route, const Encoder& message) {
  relay_->send(route, message.bytes);
}

void JobMonitor::on_message(const Route& back, Decoder& in) {
  Encoder out;
  switch (in.get_up_to(Message::deadlock)) {
    case Message::depth_question: {
      const WaitDepth::Report report = depth_.own_report();
      return send(back, out.put(Message::depth_answer).put(report.depth).put_text(report.doing));
    }
    case Message::depth_answer:
      return depth_.on_report(back.back(), {in.get<uint32_t>(), in.get_text()});
    case Message::question:
      out.put(Message::answer).put(in.get<uint64_t>());
      encode(sample_this_host(in.get_up_to(Goal::status)), out);
      return send(back, out);
    case Message::answer: {
      Answer answer{in.get<uint64_t>(), back, decode_samples(in)};
      const std::lock_guard lock(answers_mutex_);
      answers_.push_back(std::move(answer));
      return own_.monitor_bell.ring();
    }
    case Message::deadlock: {
      const Duration delay = std::min(Duration(in.get<Duration::rep>()), kLongestReportDelay);
      const Deadlock deadlock{in.get_flag(), in.get_text(), {}};
      for (size_t count = in.get_count(); count > 0; --count) {
        RankStatus* status = status_of(in.get_rank());
        const auto serial = in.get<uint64_t>();
        if (status) deadlock.report_to(*status, serial, Clock::now() + delay);
      }
    }
  }
}

RankStatus* JobMonitor::status_of(int rank) const {
  if (rank == own_.rank) return &own_;
  return peers_.state(rank) == PeerState::alive ? lookup_(rank, true) : nullptr;
}

Samples JobMonitor::sample_this_host(Goal goal) const {
  Samples samples;
  for (const int rank : local_ranks_) {
    RankStatus* status = status_of(rank);
    if (!status) continue;
    Sample& sample = samples[rank] = take_sample(*status);
    if (goal == Goal::status) {
      sample.is_stopped = is_process_stopped(sample.pid);
      continue;
    }
    status->surveyed_at.store(Clock::now());
    auto counts = sample.is_idle ? status->read_frame_counts(sample.activity) : std::nullopt;
    // Without its counts, nothing proves that the rank's frames have all arrived.
    sample.is_idle = counts.has_value();
    sample.frames = std::move(counts).value_or(FrameCounts());
  }
  return samples;
}

void JobMonitor::run() {
  for (;;) {
    const uint32_t armed = own_.monitor_bell.arm();
    if (stopping_.load()) return;
    std::unique_lock lock(answers_mutex_);
    std::vector<Answer> answers = std::exchange(answers_, {});
    lock.unlock();
    try {
      advance_search(answers);
      advance_status(answers);
    } catch (const std::exception&) {
      // Memory has run out. Waits will ask for another search, and `mesh status` has a time limit.
      search_.reset(), first_survey_.reset(), status_survey_.reset();
    }
    const bool is_busy =
        search_ || status_survey_ || first_survey_ || own_.latest_ticket.load() != ticket_;
    own_.monitor_bell.sleep(armed, is_busy ? kTick : Duration(24h));
  }
}

// Returns whether the survey is over.
bool JobMonitor::advance(Running& running, Goal goal, std::vector<Answer>& answers) {
  Survey& survey = running.survey;
  for (Answer& answer : answers) {
    if (answer.number == running.number) survey.add_answer(answer.route, std::move(answer.samples));
  }
  for (const Route& route : survey.take_due_questions(Clock::now())) {
    route.size() == 1 ? survey.add_answer(route, sample_this_host(goal))
                      : send(route, Encoder().put(Message::question).put(running.number).put(goal));
  }
  return survey.is_over(Clock::now());
}

void JobMonitor::advance_search(std::vector<Answer>& answers) {
  const Instant now = Clock::now();
  const bool is_wanted = wants_search_.exchange(false);
  if (!search_ && !first_survey_ && is_wanted) search_.emplace(++surveys_, Survey(peers_, now));
  if (!search_ && first_survey_ && now >= second_survey_at_)
    search_.emplace(++surveys_, first_survey_->repeated_for_idle_ranks(now));
  if (!search_ || !advance(*search_, Goal::deadlocks, answers)) return;
  Survey& survey = search_->survey;
  if (first_survey_) {
    for (const Deadlock& deadlock : find_deadlocks(first_survey_->samples(), survey.samples()))
      report(deadlock, survey);
    first_survey_.reset();
  } else {
    first_survey_.emplace(std::move(survey));
    second_survey_at_ = Clock::now() + kSamplingPeriod;
  }
  search_.reset();
}

void JobMonitor::report(const Deadlock& deadlock, const Survey& survey) {
  // The report travels the survey's routes, so the survey's time shows how long it may need.
  const Duration delay =
      std::min(kShortestReportDelay + (Clock::now() - survey.started()), kLongestReportDelay);
  std::map<Route, std::map<int, uint64_t>> by_host;
  for (const auto& [rank, serial] : deadlock.latest_serials)
    by_host[survey.route_to_host_of(rank)][rank] = serial;
  for (const auto& [route, serials] : by_host) {
    Encoder out;
    out.put(Message::deadlock).put(delay.count()).put(deadlock.is_sure).put_text(deadlock.text);
    out.put_count(serials.size());
    for (const auto& [rank, serial] : serials) out.put(rank).put(serial);
    Decoder in(out.bytes, own_.world_size);
    route.size() == 1 ? on_message(route, in) : send(route, out);
  }
}

void JobMonitor::advance_status(std::vector<Answer>& answers) {
  if (const uint64_t latest = own_.latest_ticket.load(); !status_survey_ && latest != ticket_) {
    ticket_ = latest;
    status_survey_.emplace(++surveys_, Survey(peers_, Clock::now()));
  }
  if (!status_survey_ || !advance(*status_survey_, Goal::status, answers)) return;
  publish_status(status_survey_->survey);
  status_survey_.reset();
}

void JobMonitor::publish_status(const Survey& survey) {
  using Absent = JobStatus::Absent;
  JobStatus job{survey.samples(), {}};
  for (int rank = 0; rank < own_.world_size; ++rank) {
    if (job.samples.contains(rank)) continue;
    const PeerState state = peers_.state(rank);
    const Route& route = survey.route_to_host_of(rank);
    const auto speaker = route.empty() ? job.samples.end() : job.samples.find(route.back());
    job.absent[rank] = {state == PeerState::shut_down ? Absent::shut_down
                        : state != PeerState::alive   ? Absent::gone
                        : route.empty()               ? Absent::host_silent
                                                      : Absent::silent,
                        speaker != job.samples.end() ? speaker->second.host
                                                     : peers_.world().peers[rank].address.ip};
  }
  const std::string bytes = job.encode();
  own_.answered_ticket.store(0);
  published_ = peers_.endpoint().arena()->allocate(round_up(bytes.size(), kPage));
  std::memcpy(published_->block.data(), bytes.data(), bytes.size());
  own_.answer_offset.store(published_->offset);
  own_.answer_bytes.store(bytes.size());
  own_.answered_ticket.store(ticket_);
}

}  // namespace mesh
