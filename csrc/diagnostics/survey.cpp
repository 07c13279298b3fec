#include "diagnostics/survey.h"

#include <algorithm>

namespace mesh {
namespace {

constexpr Duration kSilentAfter = 500ms;
// An answer lacks the ranks that the answering one first has to connect.
constexpr Duration kAskForMoreAfter = 100ms;

}  // namespace

Survey::Survey(const PeerTable& peers, Instant now)
    : peers_(peers), started_(now), place_of_(peers.world().size()) {
  const World& world = peers.world();
  std::map<int, size_t> places{{world.peers[world.rank].host, 0}};
  hosts_.push_back({.ranks = {}, .route = {world.rank}});
  for (int rank = 0; rank < world.size(); ++rank) {
    const auto [entry, is_new] = places.emplace(world.peers[rank].host, hosts_.size());
    if (is_new) hosts_.emplace_back();
    hosts_[place_of_[rank] = entry->second].ranks.push_back(rank);
  }
}

Survey Survey::repeated_for_idle_ranks(Instant now) const {
  Survey next = *this;
  next.started_ = now;
  next.samples_.clear();
  for (Host& host : next.hosts_) {
    std::erase_if(host.ranks,
                  [&](int rank) { return !samples_.contains(rank) || !samples_.at(rank).is_idle; });
  }
  return next;
}

std::vector<int> Survey::missing_ranks(const Host& host) const {
  std::vector<int> ranks = host.ranks;
  std::erase_if(ranks, [&](int rank) {
    return samples_.contains(rank) || peers_.state(rank) != PeerState::alive;
  });
  return ranks;
}

// Returns the nearest host above that has answered, or null while a nearer one may still do so.
const Survey::Host* Survey::find_relay(size_t place, Instant now) const {
  for (;;) {
    const Host& above = hosts_[place = (place - 1) / 2];
    if (!above.route.empty()) return &above;
    if (above.first_asked_at > now - kSilentAfter && !missing_ranks(above).empty()) return nullptr;
  }
}

std::vector<Route> Survey::take_due_questions(Instant now) {
  std::vector<Route> routes;
  for (size_t place = 0; place < hosts_.size(); ++place) {
    Host& host = hosts_[place];
    const std::vector<int> missing = now < host.due_at ? std::vector<int>() : missing_ranks(host);
    if (missing.empty()) continue;
    if (!host.route.empty()) {
      routes.push_back(host.route);
      host.due_at = now + std::max(kAskForMoreAfter, now - started_);
    } else if (const Host* relay =
                   host.questions < missing.size() ? find_relay(place, now) : nullptr) {
      routes.push_back(relay->route);
      routes.back().push_back(missing[host.questions++]);
      host.first_asked_at = std::min(host.first_asked_at, now);
      host.due_at = now + kSilentAfter;
    }
  }
  return routes;
}

void Survey::add_answer(const Route& route, Samples answer) {
  const size_t place = place_of_[route.back()];
  Host& host = hosts_[place];
  if (host.route.empty()) host.route = route, host.due_at = {};
  std::erase_if(answer, [&](const auto& entry) { return place_of_[entry.first] != place; });
  samples_.merge(answer);
}

bool Survey::is_over(Instant now) const {
  return now - started_ >= kTimeLimit ||
         std::ranges::all_of(hosts_, [&](const Host& host) { return missing_ranks(host).empty(); });
}

}  // namespace mesh
