#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/group.h"
#include "p2p/gpu.h"
#include "p2p/work.h"
#include "transport/frame.h"

namespace mesh {

class Messenger;

inline constexpr int kAnySource = -1;

// These tags are for the steps of collectives. The buffer limit does not hold them back.
inline constexpr int kWorkspaceTag = -1;
inline constexpr int kLeaderTag = -2;
inline constexpr int kBlockTag = -3;
// Those further below zero carry the GPU tensors of objects, and count as the user's.
constexpr bool is_step(int tag) { return tag < 0 && tag >= kBlockTag; }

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
  uint64_t count() const { return data.size() / size_of(dtype); }
  FrameHeader header(FrameKind kind) const {
    return {kind, dtype, call, tag, group->context, count()};
  }
  // "recv(100 x float32, src=1, tag=0)"
  std::string describe() const;

  const Direction direction;
  const DType dtype;
  // A call with a timeout copies one-sidedly, so that it never has to wait for the peer's chunk.
  bool has_timeout = false;
  const int peer;  // A global rank, or kAnySource.
  const int tag;
  const Group* const group;
  const Block data;
  Side side;  // Once a request on a GPU has ended, all its copies are enqueued on that stream.

  // Results of a receive.
  int source = -1;
  Bytes object;

  // The rest belongs to the messenger.
  uint64_t order = 0;  // Of a receive among the others; for a send, the id of its offer.
  uint16_t call = 0;
  bool counts_as_undelivered = false;
  // These keep an asynchronous request whole when its handle is dropped.
  std::shared_ptr<Request> self;
  std::shared_ptr<const Group> held_group;
  std::weak_ptr<Messenger> messenger;
  Duration timeout = kForever;
  Instant deadline = kNever;
};

// Ends requests. Used under the messenger's lock.
class Completions {
 public:
  // The owner of a blocking request may destroy it as soon as this has marked it done.
  void finish(Request& request, std::exception_ptr error = nullptr) {
    if (request.self) {
      if (!error && !request.is_send() && request.attachment) request.attachment->deliver();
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

  size_t pending = 0;  // Asynchronous requests under way.
  uint64_t blocking_finished = 0;
  std::vector<std::shared_ptr<Work>> unsettled;
};

}  // namespace mesh
