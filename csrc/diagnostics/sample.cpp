#include "diagnostics/sample.h"

#include <algorithm>

namespace mesh {

bool Sample::Wait::needs_one_of(const std::set<int>& others) const {
  const auto is_other = [&](int rank) { return others.contains(rank); };
  switch (needs) {
    case Awaiting::all: return std::ranges::any_of(ranks, is_other);
    case Awaiting::any: return lists_all_ranks && std::ranges::all_of(ranks, is_other);
    default: return false;
  }
}

Sample take_sample(const RankStatus& status) {
  Sample sample;
  sample.pid = status.pid;
  sample.host = read_text(status.host);
  sample.activity = status.activity.load();
  sample.bytes_moved = status.bytes_moved.load();
  sample.last_call = status.describe_last_call();
  const Instant now = Clock::now();
  int of_users = 0, in_background = 0;
  for (const WaitSlot& slot : status.slots) {
    const auto wait = slot.read();
    if (!wait) continue;
    const bool is_looking = now - slot.looked_at.load() <= kSamplingPeriod / 3;
    sample.waits.push_back({wait->serial, is_looking ? slot.looks.load() : 0, now - wait->since,
                            wait->needs, wait->ends_soon, wait->rank_count <= ShownWait::kMostRanks,
                            wait->awaited(), wait->describe()});
    ++(wait->in_background ? in_background : of_users);
  }
  // A look that has found news must not be counted beside the activity from before it.
  sample.is_idle = of_users != 0 && in_background >= status.background_jobs.load() &&
                   status.activity.load() == sample.activity;
  sample.is_sure = of_users >= status.user_threads.load() && !status.has_callbacks.load();
  return sample;
}

std::string Sample::describe() const {
  std::string text;
  for (const Wait& wait : waits)
    text += (text.empty() ? "waits in " : "; and in ") + wait.description;
  return text.empty() ? "is not waiting in mesh; its last call was " + last_call : text;
}

void Sample::encode(Encoder& out) const {
  out.put(pid).put_text(host).put(activity).put(bytes_moved).put_text(last_call);
  out.put(is_idle).put(is_sure).put(is_stopped).put_count(waits.size());
  for (const Wait& wait : waits) {
    out.put(wait.serial).put(wait.looks).put(wait.waited.count()).put(wait.needs);
    out.put(wait.ends_soon).put(wait.lists_all_ranks).put_text(wait.description);
    out.put_count(wait.ranks.size());
    for (const int rank : wait.ranks) out.put(rank);
  }
  out.put_count(frames.size());
  for (const auto& [rank, count] : frames) out.put(rank).put(count.sent).put(count.read);
}

Sample Sample::decode(Decoder& in) {
  Sample sample;
  sample.pid = in.get<int>();
  sample.host = in.get_text();
  sample.activity = in.get<uint64_t>();
  sample.bytes_moved = in.get<uint64_t>();
  sample.last_call = in.get_text();
  sample.is_idle = in.get_flag();
  sample.is_sure = in.get_flag();
  sample.is_stopped = in.get_flag();
  for (size_t waits = in.get_count(); waits > 0; --waits) {
    Wait& wait = sample.waits.emplace_back();
    wait.serial = in.get<uint64_t>();
    wait.looks = in.get<uint64_t>();
    wait.waited = Duration(in.get<Duration::rep>());
    wait.needs = in.get_up_to(Awaiting::own_thread);
    wait.ends_soon = in.get_flag();
    wait.lists_all_ranks = in.get_flag();
    wait.description = in.get_text();
    for (size_t ranks = in.get_count(); ranks > 0; --ranks) wait.ranks.push_back(in.get_rank());
  }
  for (size_t peers = in.get_count(); peers > 0; --peers) {
    FrameCount& count = sample.frames[in.get_rank()];
    count.sent = in.get<uint64_t>();
    count.read = in.get<uint64_t>();
  }
  return sample;
}

void encode(const Samples& samples, Encoder& out) {
  out.put_count(samples.size());
  for (const auto& [rank, sample] : samples) sample.encode(out.put(rank));
}

Samples decode_samples(Decoder& in) {
  Samples samples;
  for (size_t count = in.get_count(); count > 0; --count) {
    const int rank = in.get_rank();
    samples[rank] = Sample::decode(in);
  }
  return samples;
}

}  // namespace mesh
