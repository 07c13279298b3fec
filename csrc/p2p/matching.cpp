#include "p2p/matching.h"

#include <algorithm>

namespace mesh {

size_t PostedReceives::index_of(uint64_t context, int tag, int source) const {
  // This is Fibonacci hashing, whose top bits spread consecutive tags and ranks evenly.
  const uint64_t key =
      context + (uint64_t{static_cast<uint32_t>(source)} << 32) + static_cast<uint32_t>(tag);
  return (key * 0x9e3779b97f4a7c15) >> (64 - bits_);
}

RequestList& PostedReceives::bucket_of(const Request& request) {
  return buckets_[index_of(request.group->context, request.tag, request.peer)];
}

void PostedReceives::add(Request& request) {
  if (size_ == buckets_.size()) [[unlikely]]
    resize(bits_ + 1);
  RequestList& bucket = bucket_of(request);
  Request* before = bucket.last();
  while (before && before->order > request.order) before = before->previous;
  bucket.insert_after(before, request);
  ++size_;
  for_any_source_ += request.peer == kAnySource;
}

void PostedReceives::remove(Request& request) {
  bucket_of(request).remove(request);
  for_any_source_ -= request.peer == kAnySource;
  if (--size_ == 0 && bits_ > 2 * kFewestBits) [[unlikely]]
    resize(kFewestBits);
}

void PostedReceives::resize(int bits) {
  const std::vector<Request*> requests = all();
  buckets_ = std::vector<RequestList>(size_t{1} << bits);
  bits_ = bits;
  for (Request* request : requests) bucket_of(*request).push_back(*request);
}

Request* PostedReceives::find_exactly(int source, const FrameHeader& header) const {
  Request* request = buckets_[index_of(header.context, header.tag, source)].first();
  while (request &&
         (request->tag != header.tag || request->peer != source ||
          request->group->context != header.context || request->generation != header.generation))
    request = request->next;
  return request;
}

Request* PostedReceives::find(int source, const FrameHeader& header) const {
  Request* exact = find_exactly(source, header);
  Request* any = for_any_source_ == 0 ? nullptr : find_exactly(kAnySource, header);
  return any && (!exact || any->order < exact->order) ? any : exact;
}

std::vector<Request*> PostedReceives::all() const {
  std::vector<Request*> requests;
  for (const RequestList& bucket : buckets_) {
    for (Request* request = bucket.first(); request; request = request->next)
      requests.push_back(request);
  }
  std::ranges::sort(requests, {}, &Request::order);
  return requests;
}

ArrivalPtr UnexpectedMessages::find(uint64_t context, int tag, uint16_t generation,
                                    int source) const {
  ArrivalPtr oldest;
  // The loop hops from each source's first message to the next source's.
  for (int from = std::max(source, 0);;) {
    const auto found = messages_.lower_bound({context, tag, generation, from, 0});
    if (found == messages_.end()) break;
    const ArrivalPtr& arrival = found->second;
    const FrameHeader& header = arrival->header;
    if (header.context != context || header.tag != tag || header.generation != generation) break;
    if (source != kAnySource) return arrival->source == source ? arrival : nullptr;
    if (!oldest || arrival->order < oldest->order) oldest = arrival;
    from = arrival->source + 1;
  }
  return oldest;
}

bool UnexpectedMessages::has_successor(const Arrival& arrival) const {
  const auto next = messages_.upper_bound(arrival.key());
  if (next == messages_.end()) return false;
  Arrival::Key key = next->first;
  std::get<4>(key) = arrival.order;
  return key == arrival.key();
}

std::vector<ArrivalPtr> UnexpectedMessages::in_group(uint64_t context) const {
  std::vector<ArrivalPtr> found;
  for (auto it = messages_.lower_bound({context, INT32_MIN, 0, 0, 0});
       it != messages_.end() && it->second->header.context == context; ++it)
    found.push_back(it->second);
  return found;
}

std::vector<ArrivalPtr> UnexpectedMessages::all() const {
  std::vector<ArrivalPtr> found;
  for (const auto& [key, arrival] : messages_) found.push_back(arrival);
  return found;
}

}  // namespace mesh
