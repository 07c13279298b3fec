#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/doorbell.h"
#include "base/function_ref.h"
#include "base/threads.h"
#include "collective/collective.h"
#include "diagnostics/monitor.h"
#include "p2p/inbox.h"
#include "runtime/membership.h"

namespace mesh {

// One rank's messages, for all its groups, and the one loop in which that rank waits.
//
// Whichever thread waits also moves everybody's messages along. One lock guards the state; a thread
// that has nothing to do polls the rings without it.
class Messenger : public std::enable_shared_from_this<Messenger> {
 public:
  Messenger(int rank, Peers peers, std::shared_ptr<Doorbell> doorbell,
            std::map<int, RankStatus*> statuses, const Settings& settings,
            std::shared_ptr<GpuAccess> gpu);

  // Carries out one request, or a send and a receive together. On any error both have ended, and
  // the message that the receive would have got is still there for the next one.
  void run(Caller& caller, Request& request, Request* second = nullptr);
  // The request ends by itself, also if the handle is dropped. The caller's timeout applies to it.
  void start(Caller& caller, const std::shared_ptr<Request>& request,
             std::shared_ptr<const Group> group);
  // Returns once the request has ended and no peer can touch its buffer.
  void cancel(Request& request, std::exception_ptr reason);
  // Makes the message that a finished receive got the first in line again.
  void put_back(Request& receive);
  // The user has been given the error of this send, so shutdown need not warn about its message.
  void note_reported(Request& send);
  // The rank whose message a receive would get, or -1.
  int probe(Caller& caller, const Group& group, int source, int tag);

  // Waits until `ready`; false if the caller's timeout passed first. Once the wait has grown long,
  // `check` is called now and then, and may throw, and `describe` tells the monitor about it.
  bool wait(Caller& caller, FunctionRef<bool> ready, FunctionRef<void> check,
            FunctionRef<Awaiting> describe);
  // Waits for one request or two.
  bool wait(Caller& caller, const Request& request, const Request* second = nullptr);
  Error timeout_error(const Request& request, Duration timeout) const;
  // Does what can be done without waiting.
  void poll(Caller& caller);

  // Waits inside the collective `call`, and throws if it times out or can no longer finish.
  // `awaited` lists the ranks that it still needs.
  void wait_for_members(Caller& caller, const Group& group, const Signature& call,
                        FunctionRef<bool> ready, FunctionRef<std::vector<int>> awaited);
  struct Swap {
    int rank;
    Block outgoing;
    Block incoming;
  };
  // Inside the collective `call`: a message to and one from each rank, unless empty.
  void swap_with_members(Caller& caller, const Group& group, const Signature& call, int tag,
                         std::span<const Swap> swaps);
  bool is_absent(const Group& group, int rank);
  // These take no lock.
  bool has_left(int rank) const {
    return peers_[rank] && peers_[rank]->state() != PeerState::alive;
  }
  bool has_died(int rank) const { return peers_[rank] && is_death(peers_[rank]->state()); }
  // Tells the other members that this rank has given up on the group's collectives.
  void give_up(const Group& group, Departure departure);
  // Ends this rank's part in the group. `memory` is kept until no member can be reading it.
  void leave(const Group& group, std::shared_ptr<void> memory);
  // Why work that the GPU still has for `call` may never end. This waits for no lock, since its
  // holder may be stuck behind that very work.
  std::optional<Error> trouble(const Group& group, const Signature& call);

  // The death of one of these ranks, if that is behind the error, and else the error.
  Error explain(const Error& error, std::span<const int> ranks) const;

  // A wait has ended in this error. If a rank's end caused it, those who wait for us are told.
  void pass_on(const Error& error);

  // For actors. Requests and jobs carry the number of the call during which they were made. That
  // is their thread's, or `call` for a thread that has none. Zero says that no call is running.
  static inline thread_local std::optional<uint16_t> call_of_thread;
  void set_call(uint16_t call) { call_.store(call, std::memory_order_relaxed); }
  uint16_t current_call() const {
    const uint16_t call = call_.load(std::memory_order_relaxed);
    return call == 0 ? 0 : call_of_thread.value_or(call);
  }
  // A wait in one of these calls fails, with the reason, if it needs that rank.
  using Excuses = std::map<std::pair<uint16_t, int>, std::string>;
  void excuse(Excuses reasons);
  void cancel_call(uint16_t call);
  // Whether another rank's failure has ended one of the call's collectives. True only once.
  bool take_setback(uint16_t call) { return set_back_call_.compare_exchange_strong(call, 0); }
  // Drops the call's unreceived messages, and forgets that members gave up on these groups.
  void forget_call(uint16_t call, std::span<const Group* const> renewed);

  // Has the progress thread settle the work.
  void settle_later(std::shared_ptr<Work> work);

  // Waits until what was sent, in one group or in all, has been taken or cannot be.
  void flush(Caller& caller, const Group* group = nullptr);
  // Ends all requests and hangs up. Returns a warning for each kind of message that was dropped.
  std::vector<std::string> close(PeerState own_state);

  bool inherited() const { return fork_depth_ != fork_depth(); }
  void require_own_process() const {
    if (inherited()) fail_inherited();
  }
  Monitor& monitor() { return monitor_; }
  const Settings& settings() const { return settings_; }

 private:
  class Lock;
  class Waiting;

  [[noreturn]] static void fail_inherited();

  void post(Request& request);
  void count_undelivered(Request& send);
  bool cancel_locked(Request& request, std::exception_ptr reason);
  void repeat_until_cancelled(FunctionRef<bool> cancel_step);
  void cancel_all(const std::function<bool(const Request&)>& chosen, const std::string& why);
  std::vector<Request*> requests() const;

  std::optional<Error> obstacle(const Group& group, std::span<const int> awaited,
                                const Signature& call);

  bool has_news(bool take_in) const;
  bool try_progress(bool take_in);
  bool progress(Caller& caller, bool take_in);
  bool advance(bool take_in);
  enum class Drain { all, until_a_call_ends };
  bool drain(int source, Drain how_far);
  bool read_frames(int source, Drain how_far);
  bool expire_requests(Instant now);
  void on_leave(int source, const Frame& frame);
  void tick(Caller& caller, Instant now);
  void lose(int rank, PeerState fate);
  void fail_hopeless_receives();
  void notify_members(const Group& group, Departure departure);
  void forget_dissolved_groups();
  void publish_state();
  bool background_step();

  // messenger_gpu.cpp
  void send_from_gpu(Request& request, Outbox& outbox);
  bool advance_on_gpu();
  bool busy_on_gpu() const;
  void on_pipe_frame(int source, const Frame& frame);
  void break_pipe(int rank, const Error& error, bool tell_peer);

  // messenger_setbacks.cpp
  void on_blame(int source, const FrameHeader& header);
  void throw_if_set_back(const Awaiting& awaiting, Instant started);

  const int rank_;
  const uint32_t fork_depth_ = fork_depth();
  const Settings settings_;
  const Peers peers_;
  const std::shared_ptr<Doorbell> doorbell_;  // It keeps this rank's status alive too.
  const std::shared_ptr<GpuAccess> gpu_;
  Monitor monitor_;

  std::mutex mutex_;
  Completions completions_;
  std::vector<std::unique_ptr<Outbox>> outboxes_;
  Inbox inbox_;
  Membership membership_;
  std::vector<size_t> undelivered_;  // By rank: sends that failed, unknown to the user.
  struct Blame {
    int rank, culprit;
    Instant heard;
  };
  std::vector<Blame> blames_;
  std::set<int> passed_on_;
  Excuses excuses_;
  bool has_deadlines_ = false;
  bool closed_ = false;

  // Hints about the state under the lock, so that idle threads need not take it.
  std::atomic<bool> busy_{false};
  std::atomic<bool> polling_{false};  // A GPU is awaited.
  std::atomic<bool> has_setbacks_{false};
  std::atomic<uint16_t> call_{0};
  std::atomic<uint16_t> set_back_call_{0};
  std::atomic<bool> holds_offers_{false};
  std::atomic<bool> unattended_{false};  // There is work that no blocking call is responsible for.
  std::atomic<bool> unsettled_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> lock_waiters_{0};
  std::atomic<int> waiters_{0};
  std::atomic<Instant> next_tick_{};

  ProgressThread progress_thread_;
};

}  // namespace mesh
