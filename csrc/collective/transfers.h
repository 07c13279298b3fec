#pragma once

#include <deque>

#include "collective/group_control.h"

namespace mesh {

// The collective that a rank is running.
struct RunningCall {
  GroupControl& control;
  Caller* caller = nullptr;
  const Signature* signature = nullptr;  // Errors say that the rank was doing this.
};

// Sends and receives that are steps of a collective. Between two ranks they pair up in the order in
// which they were started, so both must follow the same schedule.
//
// Its memory is reused after finish(). Whatever is under way when it is destroyed is cancelled.
class Transfers {
 public:
  Transfers(const RunningCall& call, int tag) : call_(call), tag_(tag) {}
  Transfers(const Transfers&) = delete;
  ~Transfers() { cancel(); }

  // These only list a transfer. An empty block is left out, on both sides.
  void send(int rank, Block data) { add(Request::Direction::send, rank, data); }
  void receive(int rank, Block data) { add(Request::Direction::receive, rank, data); }
  void receive_at_most(int rank, Block room);
  // The index that the next one will have.
  size_t count() const { return listed_; }

  // Starts all that have been listed since the last start.
  void start();
  // Waits for one that has been started. It also throws if any other has failed.
  void await(size_t index);
  // Starts the rest, waits for all, and empties the list.
  void finish();
  // Empties the list. On return no peer can touch the buffers. If any was under way, this also ends
  // those of the group's other lists with the same tag.
  void cancel();

 private:
  void add(Request::Direction direction, int rank, Block data);
  std::vector<int> awaited_ranks() const;

  const RunningCall& call_;
  const int tag_;
  std::deque<std::optional<Request>> requests_;
  size_t listed_ = 0, started_ = 0;
};

}  // namespace mesh
