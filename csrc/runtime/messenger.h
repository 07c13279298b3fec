#pragma once

#include "runtime/progress.h"

namespace mesh {

// A rank's sends and receives, for all its groups, as blocking and asynchronous calls.
class Messenger final : public RequestDriver {
 public:
  explicit Messenger(Progress& progress)
      : progress_(progress), rank_(progress.peers().world().rank) {}

  // Carries out one request, or a send and a receive together. On any error both have ended, and
  // the message that the receive would have got is still there for the next one.
  void run(Caller& caller, Request& request, Request* second = nullptr);
  // The request ends by itself, also if its handle is dropped. The caller's timeout applies to it.
  // Request::driver and Request::held_group must be set.
  void start(Caller& caller, const std::shared_ptr<Request>& request);
  // Begins a request that the caller waits for by itself, and cancels if it gives up.
  void post(const Progress::Lock& lock, Caller& caller, Request& request);
  // Makes the message that a finished receive got the first in line again.
  void put_back(Request& receive);
  // Returns the rank whose message a receive would get, or -1.
  int probe(Caller& caller, const Group& group, int source, int tag);

  void wait(Caller& caller, Request& request) override;
  void poll(Caller& caller) override;
  void cancel(Request& request, std::exception_ptr reason) override;
  void note_reported(Request& request, const Error* error) override;
  void cancel_all(const std::function<bool(const Request&)>& is_chosen, Failure failure,
                  const std::string& why);

  // Waits until what was sent, in one group or in all, has been taken or cannot be.
  void flush(Caller& caller, const Group* group = nullptr);
  // Ends all requests and connections. Returns a warning for each kind of message that was dropped.
  std::vector<std::string> close(PeerState own_state);

  bool inherited() const { return fork_depth_ != fork_depth(); }
  void require_own_process() const {
    if (inherited()) fail_inherited();
  }

 private:
  // What was sent to a rank that had shut down.
  struct Discarded {
    size_t messages = 0, bytes = 0;
  };

  [[noreturn]] static void fail_inherited();
  void count_transfer(Caller& caller, const Request& request, bool blocks) const;
  void note_route(Caller& caller, const Request& request) const;
  void post_receive(const Progress::Lock& lock, Request& request);
  void post_send(const Progress::Lock& lock, Request& request);
  void refuse_send(const Progress::Lock& lock, Request& request);
  bool await(Caller& caller, const Request& request, const Request* second);
  std::vector<std::string> list_dropped(const Progress::Lock& lock, const std::set<int>& stranded);

  Progress& progress_;
  const int rank_;
  const uint32_t fork_depth_ = fork_depth();
  std::map<int, Discarded> discarded_;  // The engine's lock guards this.
};

}  // namespace mesh
