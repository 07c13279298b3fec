#pragma once

#include <functional>
#include <unordered_set>

#include "p2p/flow_control.h"
#include "p2p/matching.h"

namespace mesh {

// The receiving half of the eager and rendezvous protocols, for all peers. It leads each message
// from its first frame to a receive. It is used under the engine's lock.
class Inbox {
 public:
  Inbox(const Settings& settings, Completions& completions, GpuAccess& gpu)
      : tuning_(settings.tuning),
        completions_(completions),
        gpu_(gpu),
        flow_control_(settings.buffer_limit) {}

  void receive(Request& request) {
    request.order = next_order_++;
    unexpected_.empty() ? posted_.add(request) : match(request);
  }
  // Ends the request with `reason`, keeping its message for the next receive. Returns false, and
  // leaves it running, if it is in a direct copy: that ends soon, and the peer may be writing.
  bool cancel(Request& request, std::exception_ptr reason);
  // Makes what a receive got the first message in line again.
  void put_back(Request& receive, Peer* sender);

  // Handles a peer's `message`, `more`, `ready_to_send`, `data`, `placed` or `withdraw`.
  void on_frame(Peer& peer, const Frame& frame);
  // Takes a send to oneself, whatever the limit, since nobody else could make room.
  void deliver_own(const Request& send);
  // Says that all the bytes of a message are in its target.
  void complete(const ArrivalPtr& arrival);

  // Copies one chunk of a direct copy. Returns whether anything moved.
  bool progress() { return !pulling_.empty() && pull(); }
  bool busy() const { return !pulling_.empty(); }
  // Starts to buffer announced messages that nobody has asked for, as far as the limit allows.
  bool take_in();
  bool has_announced() const { return !announcing_peers_.empty(); }
  // Whether a message that was taken in is still on its way.
  bool taking_in() const { return taking_in_ != 0; }

  const PostedReceives& posted() const { return posted_; }
  const UnexpectedMessages& unexpected() const { return unexpected_; }
  // Every message that comes from now on has at least this as its Arrival::order.
  uint64_t next_order() const { return next_order_; }

  // Drops an unexpected message, and lets its sender go on.
  void discard(const ArrivalPtr& arrival);
  // Discards the unexpected messages of this scope, and those that are still to come.
  void discard_scope(uint64_t scope);
  void forget_scope(uint64_t scope) { discarded_scopes_.erase(scope); }
  // Gives up on the messages that a peer which is gone had not finished sending.
  void drop_incomplete(Peer& peer);
  // Fails the receive that matches this message, now or later.
  void mark_lost(Arrival& arrival);

  // This is asked before a receive whose message was dropped may match another. An error ends it.
  std::function<std::optional<Error>(const Request&)> refusal;

 private:
  bool is_discarded(uint64_t scope) const {
    return scope != 0 && discarded_scopes_.contains(scope);
  }
  ArrivalPtr make_arrival(int source, Peer* peer, const FrameHeader& header, uint64_t scope);
  void on_message(int source, Peer* peer, uint64_t scope, const Frame& frame);
  void on_ready_to_send(Peer& peer, const Frame& frame);
  void on_data(Peer& peer, uint64_t id, const Frame& frame);
  void on_placed(Peer& peer, const FrameHeader& header);

  Request* take_posted(int source, const FrameHeader& header);
  void match(Request& request);
  void bind(const ArrivalPtr& arrival, Request& request);
  Request* unbind(Arrival& arrival);
  void offer_to_next_receive(const ArrivalPtr& arrival);
  void keep_copy(const ArrivalPtr& arrival, const Request& holder);
  void list_announced(const ArrivalPtr& arrival);
  void start(const ArrivalPtr& arrival);
  bool pull();
  void hand_over(const ArrivalPtr& arrival);
  void end_transfer(Arrival& arrival, Arrival::Stage stage);
  void drop(ArrivalPtr arrival);
  void fail_lost(Request& request, const Arrival& arrival);

  const Tuning& tuning_;
  Completions& completions_;
  GpuAccess& gpu_;
  PostedReceives posted_;
  UnexpectedMessages unexpected_;
  FlowControl flow_control_;
  std::vector<Peer*> announcing_peers_;  // These have something in Peer::announced.
  std::vector<ArrivalPtr> pulling_;
  std::unordered_set<uint64_t> discarded_scopes_;
  uint64_t next_order_ = uint64_t{1} << 32;
  uint64_t next_front_order_ = next_order_ - 1;
  size_t taking_in_ = 0;
};

}  // namespace mesh
