#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/group.h"
#include "p2p/gather_list.h"
#include "p2p/gpu.h"
#include "p2p/work.h"
#include "transport/frame.h"

namespace mesh {

inline constexpr int kAnySource = -1;

// These tags are for the steps of collectives. The buffer limit does not hold them back.
inline constexpr int kWorkspaceTag = -1;
inline constexpr int kLeaderTag = -2;
inline constexpr int kBlockTag = -3;
// Those further below zero carry the GPU tensors of objects, and count as the user's.
constexpr bool is_step(int tag) { return tag < 0 && tag >= kBlockTag; }

struct Arrival;
class Request;

// Moves asynchronous requests along when their handles are used.
class RequestDriver {
 public:
  virtual void wait(Caller& caller, Request& request) = 0;
  virtual void poll(Caller& caller) = 0;
  // Returns once the request has ended and no peer can touch its buffer.
  virtual void cancel(Request& request, std::exception_ptr reason) = 0;
  // The user has been given this error, or has given the request up, if there is none.
  virtual void note_reported(Request& request, const Error* error) = 0;

 protected:
  ~RequestDriver() = default;
};

// One send or receive.
class Request final : public Work {
 public:
  enum class Direction : uint8_t { send, receive };

  Request(Direction direction, const Group& group, int peer, int tag, DType dtype, Block data)
      : direction(direction), dtype(dtype), peer(peer), tag(tag), group(&group), data(data) {}

  void wait(Caller& caller) override;
  bool poll(Caller& caller) override;
  void cancel(std::exception_ptr reason) override;

  bool is_send() const { return direction == Direction::send; }
  size_t bytes() const { return gathered ? gathered->bytes() : data.size(); }
  Block main_buffer() const { return gathered ? gathered->main_buffer() : data; }
  uint64_t count() const { return bytes() / size_of(dtype); }
  FrameHeader header(FrameKind kind) const {
    return {kind, dtype, generation, tag, group->context, count()};
  }
  // "recv(100 x float32, src=1, tag=0)"
  std::string describe() const;

  const Direction direction;
  const DType dtype;
  // A call with a timeout copies one-sidedly, so that it never has to wait for the peer's chunk.
  bool has_timeout = false;
  bool accepts_shorter = false;  // A receive's buffer is only the most that may come.
  const int peer;                // This is a global rank, or kAnySource.
  const int tag;
  const Group* const group;
  const Block data;
  GatherList* gathered = nullptr;  // A large send from the host may have this in place of `data`.
  Side side;  // Once a request on a GPU has ended, all its copies are enqueued on that stream.

  // These are the results of a receive.
  int source = -1;
  Bytes object;

  // The engine's lock guards the rest.
  uint16_t generation = 0;
  bool is_listed = false;  // It is in a RequestList.
  bool counts_as_undelivered = false;
  uint64_t scope = 0;
  uint64_t order = 0;  // For a receive, its place among the others; for a send, its rendezvous.
  Request *previous = nullptr, *next = nullptr;
  Arrival* arrival = nullptr;  // This is the message that a receive has matched and is getting.
  // These keep an asynchronous request whole when its handle is dropped.
  std::shared_ptr<Request> self;
  std::shared_ptr<const Group> held_group;
  std::weak_ptr<RequestDriver> driver;
  Duration timeout = kForever;
  std::optional<std::multimap<Instant, Request*>::iterator> deadline;
};

// A queue that allocates nothing, and from which any request can be removed in constant time.
class RequestList {
 public:
  bool empty() const { return first_ == nullptr; }
  Request* first() const { return first_; }
  Request* last() const { return last_; }

  void push_back(Request& request) { insert_after(last_, request); }
  // With null for `before`, the request becomes the first.
  void insert_after(Request* before, Request& request) {
    request.is_listed = true;
    request.previous = before;
    request.next = std::exchange(before ? before->next : first_, &request);
    (request.next ? request.next->previous : last_) = &request;
  }
  void remove(Request& request) {
    request.is_listed = false;
    (request.previous ? request.previous->next : first_) = request.next;
    (request.next ? request.next->previous : last_) = request.previous;
  }

 private:
  Request *first_ = nullptr, *last_ = nullptr;
};

// Ends requests. It is used under the engine's lock.
class Completions {
 public:
  // The owner of a blocking request may destroy it as soon as this has marked it done.
  void finish(Request& request, std::exception_ptr error = nullptr) {
    if (request.self) {
      if (!error && !request.is_send() && request.attachment) request.attachment->deliver();
      if (request.deadline) deadlines.erase(*std::exchange(request.deadline, std::nullopt));
      unsettled.push_back(std::move(request.self));
      --pending;
    } else {
      ++blocking_finished;
    }
    request.finish(std::move(error));
  }

  void fail(Request& request, const Error& error) {
    finish(request, std::make_exception_ptr(error));
  }

  size_t pending = 0;  // This counts the asynchronous requests under way.
  uint64_t blocking_finished = 0;
  std::multimap<Instant, Request*> deadlines;
  std::vector<std::shared_ptr<Work>> unsettled;
};

}  // namespace mesh
