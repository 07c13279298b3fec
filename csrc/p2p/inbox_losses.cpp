// Receives that end without their message, and messages that end without a receive.

#include <algorithm>
#include <utility>

#include "p2p/inbox.h"

namespace mesh {

void Inbox::drop(ArrivalPtr arrival) {
  end_transfer(*arrival, Arrival::Stage::dropped);
  unexpected_.erase(arrival->key());
  refund(*arrival);
  arrival->storage = {};
  arrival->gpu_storage.reset();
  if (Request* request = std::exchange(arrival->receive, nullptr)) match(*request);
}

bool Inbox::cancel(Request& request, std::exception_ptr reason) {
  // From the back, as in receives(), so that cancelling them all takes linear time.
  if (const auto found = std::find(posted_.rbegin(), posted_.rend(), &request);
      found != posted_.rend()) {
    posted_.erase(std::next(found).base());
    return completions_.finish(request, std::move(reason)), true;
  }
  for (Source& source : sources_) {
    for (const auto& entry : source.incomplete) {
      if (entry.second->receive != &request) continue;
      const ArrivalPtr arrival = entry.second;
      if (arrival->direct()) return false;
      arrival->receive = nullptr;
      try {
        buffer(*arrival);
      } catch (const Error& error) {
        drop(arrival);
        completions_.fail(request,
                          Error(error.failure, concat(error.what(), "; the message is lost")));
        return true;
      }
      completions_.finish(request, std::move(reason));
      unexpected_.emplace(arrival->key(), arrival);
      if (Request* next = take_posted(arrival->source, arrival->header)) bind(arrival, *next);
      return true;
    }
  }
  return true;
}

std::vector<Request*> Inbox::receives() const {
  std::vector<Request*> requests(posted_.rbegin(), posted_.rend());
  for (const Source& source : sources_) {
    for (const auto& [id, arrival] : source.incomplete) {
      if (arrival->receive) requests.push_back(arrival->receive);
    }
  }
  return requests;
}

void Inbox::drop_incomplete_from(int source) {
  sources_[source].pieces.clear();
  auto& incomplete = sources_[source].incomplete;
  while (!incomplete.empty()) {
    const ArrivalPtr arrival = incomplete.begin()->second;
    const auto next = unexpected_.upper_bound(arrival->key());
    const auto same_line = [&](const Arrival& other) {
      return other.source == source && other.header.tag == arrival->header.tag &&
             other.header.context == arrival->header.context;
    };
    next != unexpected_.end() && same_line(*next->second) ? mark_lost(*arrival) : drop(arrival);
  }
}

// It keeps its place, so that a later message cannot pass for it.
void Inbox::mark_lost(Arrival& arrival) {
  end_transfer(arrival, Arrival::Stage::dropped);
  refund(arrival);
  arrival.gpu_storage.reset();
  if (Request* request = std::exchange(arrival.receive, nullptr)) fail_lost(*request, arrival);
}

void Inbox::fail_lost(Request& request, const Arrival& arrival) {
  if (arrival.loss) return completions_.finish(request, arrival.loss);
  completions_.fail(request, Error(Failure::peer_died,
                                   concat(request.describe(), " failed: rank ", arrival.source,
                                          " left or died half-way through sending its message"),
                                   arrival.source));
}

void Inbox::drop_unreceived(const std::function<bool(const FrameHeader&)>& is_stale) {
  std::vector<ArrivalPtr> stale;
  for (const auto& [key, arrival] : unexpected_) {
    if (is_stale(arrival->header)) stale.push_back(arrival);
  }
  for (const ArrivalPtr& arrival : stale) {
    if (arrival->stage == Arrival::Stage::held && !arrival->direct())
      outboxes_[arrival->source]->notify({.kind = FrameKind::finished, .count = arrival->offer.id});
    drop(arrival);
  }
}

void Inbox::drop_unreceived(uint64_t context) {
  for (;;) {
    const auto found = unexpected_.lower_bound({context, INT32_MIN, 0, 0});
    if (found == unexpected_.end() || found->second->header.context != context) return;
    drop(found->second);
  }
}

std::map<int, size_t> Inbox::unreceived() const {
  std::map<int, size_t> counts;
  for (const auto& [key, arrival] : unexpected_) {
    if (!is_step(arrival->header.tag) && arrival->stage != Arrival::Stage::dropped &&
        !is_withdrawn(*arrival))
      ++counts[arrival->source];
  }
  return counts;
}

}  // namespace mesh
