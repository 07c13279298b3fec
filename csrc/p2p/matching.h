#pragma once

// The two queues of MPI's matching rules. A receive and a message match if their context, tag,
// generation and source are equal, and of several candidates the oldest wins.

#include "p2p/arrival.h"

namespace mesh {

// The receives that have no message yet, in a hash table that allocates nothing per receive.
class PostedReceives {
 public:
  size_t size() const { return size_; }

  // Request::order decides its place, so a receive whose message was withdrawn gets its own back.
  void add(Request& request);
  void remove(Request& request);
  // Returns the oldest receive that this message matches, or null.
  Request* find(int source, const FrameHeader& header) const;
  // Returns them all, oldest first.
  std::vector<Request*> all() const;

 private:
  static constexpr int kFewestBits = 6;

  size_t index_of(uint64_t context, int tag, int source) const;
  RequestList& bucket_of(const Request& request);
  Request* find_exactly(int source, const FrameHeader& header) const;
  void resize(int bits);

  int bits_ = kFewestBits;
  std::vector<RequestList> buckets_{size_t{1} << kFewestBits};
  size_t size_ = 0;
  size_t for_any_source_ = 0;
};

// The messages that no receive has asked for yet. They are sorted, and not hashed, because a
// receive from any source and the end of a group each need a range of them.
class UnexpectedMessages {
 public:
  bool empty() const { return messages_.empty(); }

  void add(const ArrivalPtr& arrival) { messages_.emplace(arrival->key(), arrival); }
  void remove(const Arrival& arrival) { messages_.erase(arrival.key()); }
  // Returns the oldest message for a receive, or null. The source may be kAnySource.
  ArrivalPtr find(uint64_t context, int tag, uint16_t generation, int source) const;
  // Whether a later message would match the same receives.
  bool has_successor(const Arrival& arrival) const;
  std::vector<ArrivalPtr> in_group(uint64_t context) const;
  std::vector<ArrivalPtr> all() const;

 private:
  std::map<Arrival::Key, ArrivalPtr> messages_;
};

}  // namespace mesh
