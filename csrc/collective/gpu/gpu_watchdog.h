#pragma once

#include <deque>

#include "base/threads.h"
#include "collective/gpu/gpu_transport.h"
#include "collective/gpu/route.h"
#include "device/cuda/staging.h"

namespace mesh {

// Watches the work that a group has enqueued on the GPU, with a thread of its own. If a member dies
// or gives up, or the timeout passes, it says that the results are void, lets the streams go on,
// and has every later call raise.
//
// That work has ended proves little over NCCL: when one member aborts, the others' kernels may end
// too, with garbage. So a member aborts only some time after the failure is known to all, and work
// counts as valid only if it was seen to have ended before any member can have aborted.
//
// Whatever follows on a freed stream may read that garbage. So this rank's other groups and its
// sends, as far as they have work on the GPU, fail first.
class GpuWatchdog {
 public:
  // How far the GPU has got. The thread reads it from memory, because a call of the driver's could
  // block behind the very work that it has to free.
  struct Completion {
    Completion(Gpu& gpu, Arena& arena) : gpu(gpu), counter(gpu, arena), ended(gpu) {}

    Gpu& gpu;
    const StreamCounters counter;
    // These are of the latest call, and belong to the thread whose turn it is.
    GpuEvent ended;
    GpuStream stream = nullptr;
    uint32_t launched = 0;
  };

  GpuWatchdog(GroupControl& control, GpuTransport& transport);
  ~GpuWatchdog();

  // While this lives, a call may have enqueued its inputs, and not yet have been launched.
  class Preparation {
   public:
    Preparation(GpuWatchdog& watchdog, const Signature& call) : watchdog_(watchdog) { set(call); }
    ~Preparation() { set(std::nullopt); }

   private:
    void set(const std::optional<Signature>& call) {
      const std::lock_guard lock(watchdog_.mutex_);
      watchdog_.preparing_ = call;
    }

    GpuWatchdog& watchdog_;
  };

  // These are for the thread whose turn it is in the group.
  void start(GpuRoute& route, std::shared_ptr<Completion> completion);
  // The route's buffers serve one call after another, whatever their streams.
  void follow_previous_call(GpuStream stream);
  // For a call that has enqueued something, but nothing that waits for a member.
  void note_refused_call() { completion_->ended.record(completion_->stream); }
  // Runs `enqueue`, and watches what that enqueues. No member can have launched its part of the
  // call before `not_before`.
  void launch(const GpuCall& call, Instant not_before, FunctionRef<void> enqueue);
  // From now on, the group's collectives may be on the GPU at any time.
  void note_capture(const Signature& call);
  // Whether the route has been flushed, or there is no point in waiting for that.
  bool try_finish();
  // Cuts short what is left, retires the route's memory, and forgets the route and any failure.
  void reset();

  void require_intact() const {
    if (has_failed()) throw_failure();
  }
  // The verdict on all work since the last reset(), which a later reset() does not change.
  std::shared_ptr<const VoidResults> verdict() const;
  bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  bool is_busy() const;
  bool has_graphs() const;
  // Whether all work that has ended on the GPU is known to be valid or void.
  bool has_judged_ended_work();

 private:
  struct Operation {
    uint32_t number;
    Signature signature;
    Instant deadline;
  };

  [[noreturn]] void throw_failure() const;
  bool watch();
  void inspect();
  size_t count_ended() const;
  void read_news(const Signature& oldest, Instant now);
  Duration patience() const;
  bool is_trusted(Instant now) const;
  std::optional<Error> find_failure(Instant now) const;
  void cut_short(const Signature& call, const Error& cause);
  void tell_members(std::unique_lock<std::mutex>& lock);
  bool void_other_groups(const Error& failure);
  bool void_pending_work(const Error& cause);
  bool spread_news(Departure departure, const Error& failure, bool is_owed);
  bool has_lost_member() const;
  bool try_finish_graphs();

  GroupControl& control_;
  GpuTransport& transport_;

  mutable std::mutex mutex_;
  GpuRoute* route_ = nullptr;
  std::shared_ptr<Completion> completion_;
  std::deque<Operation> in_flight_;
  std::optional<Signature> preparing_, captured_;
  std::shared_ptr<std::atomic<bool>> graphs_have_ended_;
  std::optional<Error> trouble_;  // A member has died or has given up.
  bool is_urgent_ = false;
  Instant trouble_since_ = kNever;
  Instant untroubled_at_{};  // The latest time at which there is known to have been none.
  Instant inspected_at_{}, next_news_at_{}, news_is_stale_until_{};
  std::optional<Error> failure_;
  std::shared_ptr<VoidResults> verdict_ = std::make_shared<VoidResults>();
  enum class Notice { none, owed, being_sent } notice_ = Notice::none;
  bool follows_other_group_ = false;  // The failure began there.
  Instant free_at_ = kNever;          // When the streams may go on.
  std::atomic<bool> failed_{false};
  ProgressThread thread_;
};

}  // namespace mesh
