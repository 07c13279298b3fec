#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <tuple>
#include <unordered_map>

#include "p2p/outbox.h"

namespace mesh {

// Matches what arrives, from all peers, with what is received. Used under the messenger's lock.
class Inbox {
 public:
  Inbox(const Peers& peers, std::span<std::unique_ptr<Outbox>> outboxes, const Settings& settings,
        Completions& completions, GpuAccess& gpu);

  void receive(Request& request);
  // Handles a peer's `message`, `more`, `offer`, `data`, `piece` or `withdraw`.
  void on_frame(int source, const Frame& frame);
  // A send to oneself. It is always taken, since nobody else could make room.
  void deliver_own(const Request& send);
  // Makes what a receive got the first message in line again.
  void put_back(Request& receive);
  // The rank whose message a receive would get, or -1.
  int probe(uint64_t context, int tag, int source);

  // Copies one chunk of each direct transfer; true if anything moved.
  bool progress();
  bool busy() const { return !pulling_.empty(); }
  // Starts to buffer offers that nobody has asked for, as far as the limit allows.
  bool take_in();
  // Whether a message that was taken in is still on its way.
  bool taking_in() const { return taking_in_ != 0; }
  bool holds_offers() const { return held_count_ != 0; }

  // Ends the request with `reason`, keeping its message for the next receive. Returns false, and
  // leaves it running, if it is in a direct copy: that ends soon, and the peer may be writing.
  bool cancel(Request& request, std::exception_ptr reason);
  // Receives that have no message yet, oldest first.
  const std::vector<Request*>& posted() const { return posted_; }
  std::vector<Request*> receives() const;

  // Takes the pieces that have come from a peer's GPU; true if any had. Throws if the pipe fails.
  bool progress_on_gpu(int source);
  bool busy_on_gpu(int source) const { return !sources_[source].pieces.empty(); }
  // The pipe has failed, and with it the messages that were in it.
  void drop_piped_from(int source, const Error& reason);

  void drop_incomplete_from(int source);
  void drop_unreceived(const std::function<bool(const FrameHeader&)>& is_stale);
  void drop_unreceived(uint64_t context);
  // How many messages of each rank nobody has received.
  std::map<int, size_t> unreceived() const;

 private:
  // Context, tag, source and order of arrival.
  using Key = std::tuple<uint64_t, int32_t, int, uint64_t>;

  // A message that could not be handed over in one step.
  struct Arrival {
    enum class Stage : uint8_t { held, moving, complete, dropped };

    int source;
    FrameHeader header;
    uint64_t order;
    size_t bytes;
    Offer offer{kEagerId, Offer::kNoTicket, {}};
    Stage stage = Stage::moving;
    Request* receive = nullptr;
    Bytes storage{};
    Block target{};       // `storage`, or the receive's buffer.
    size_t received = 0;  // Bytes, from the front.
    size_t charged = 0;   // What it counts against the buffer limit.
    uint64_t pulled = 0;  // Chunks that we copied.
    bool taken_in = false;
    bool all_claimed = false;
    int copy_error = 0;
    bool on_gpu = false;         // Whether `target` is, and so the payload takes the pipe.
    GpuStream stream = nullptr;  // That orders the writes to it.
    std::unique_ptr<GpuBuffer> gpu_storage{};  // Then in place of `storage`.
    std::exception_ptr loss{};                 // Why it was dropped, if not for its sender's end.

    bool direct() const { return offer.has_ticket(); }
    Key key() const { return {header.context, header.tag, source, order}; }
  };
  using ArrivalPtr = std::shared_ptr<Arrival>;

  // A peer has at most one eager message in transit, filed under this id.
  static constexpr uint64_t kEagerId = ~uint64_t{0};

  struct Source {
    std::unordered_map<uint64_t, ArrivalPtr> incomplete;  // By id.
    std::deque<ArrivalPtr> held;                          // Offers, oldest first.
    std::deque<std::pair<uint64_t, size_t>> pieces;       // In the pipe: an id, and bytes.
    size_t buffered_messages = 0;
    bool throttled = false;
  };

  void on_message(int source, const FrameHeader& header, const std::byte* payload, size_t bytes);
  void on_offer(int source, const Frame& frame);
  void on_data(int source, uint64_t id, const Frame& frame);
  ArrivalPtr make_arrival(int source, const FrameHeader& header);

  Request* take_posted(int source, const FrameHeader& header);
  ArrivalPtr find_unexpected(uint64_t context, int tag, int source);
  bool is_withdrawn(const Arrival& arrival) const;
  void match(Request& request);
  void bind(const ArrivalPtr& arrival, Request& request);
  void buffer(Arrival& arrival);
  void keep_whole(const ArrivalPtr& arrival, const Request& holder);
  void map_source(const Arrival& arrival);
  void start(const ArrivalPtr& arrival);
  bool pull(const ArrivalPtr& arrival);
  void complete(const ArrivalPtr& arrival);
  void hand_over(const ArrivalPtr& arrival);
  void drop(ArrivalPtr arrival);
  void mark_lost(Arrival& arrival);
  void fail_lost(Request& request, const Arrival& arrival);
  void end_transfer(Arrival& arrival, Arrival::Stage stage);

  void charge(Arrival& arrival);
  void refund(Arrival& arrival);

  // inbox_gpu.cpp
  void on_piece(int source, const FrameHeader& header);
  void choose_pipe(Arrival& arrival);
  void try_buffering_on_gpu(Arrival& arrival);
  void buffer_on_gpu(Arrival& arrival);
  void copy_across(Arrival& arrival, const Request& request);

  const Peers& peers_;
  std::span<std::unique_ptr<Outbox>> outboxes_;
  const Settings& settings_;
  Completions& completions_;
  GpuAccess& gpu_;
  std::vector<Source> sources_;
  std::vector<Request*> posted_;
  std::map<Key, ArrivalPtr> unexpected_;
  std::vector<ArrivalPtr> pulling_;
  uint64_t next_order_ = uint64_t{1} << 32;
  uint64_t next_front_order_ = next_order_ - 1;
  size_t held_count_ = 0;
  size_t taking_in_ = 0;
  size_t buffered_bytes_ = 0;
  bool throttling_ = false;
};

}  // namespace mesh
