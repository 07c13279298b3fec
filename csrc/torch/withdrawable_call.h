#pragma once

#include <c10/util/hash.h>

#include <atomic>

#include "torch/gpu_work.h"

namespace mesh {

// An asynchronous collective that a member can take back without waiting for the others to arrive.
// Either it runs on all members, or no member's tensors are touched.
//
// The members first pass a barrier, and each then decides whether it still takes part. One that
// does not makes another call than the rest, so all get a mismatch before any output is written.
class WithdrawableCall final : public TensorProcedure {
 public:
  class State {
   public:
    // False if it is too late. Then all members have arrived, so the call is about to end.
    bool try_withdraw() { return decide(Decision::withdrawn); }

   private:
    friend class WithdrawableCall;
    enum class Decision : uint8_t { open, taking_part, withdrawn };

    bool decide(Decision wanted) {
      Decision found = Decision::open;
      return decision_.compare_exchange_strong(found, wanted) || found == wanted;
    }

    std::atomic<Decision> decision_{Decision::open};
  };

  // It runs only if all members give the same `series`.
  WithdrawableCall(std::unique_ptr<TensorProcedure> call, uint64_t series, const Settings& settings)
      : call_(std::move(call)),
        series_(series),
        call_finds_mismatches_(settings.agree_between_hosts) {}

  const std::shared_ptr<State>& state() const { return state_; }

  Signature signature() const override { return call_->signature(); }
  int gpu() const override { return call_->gpu(); }

  void perform(Steps& steps) override {
    const auto barrier = [&, own = signature()](uint64_t round) {
      const uint64_t digest = c10::get_hash(own.digest, series_, round);
      return Collective{{.kind = Kind::barrier, .purpose = own.purpose, .digest = digest}};
    };
    // Once the call is withdrawn, the others may take any time to come.
    steps.run_without_timeout(barrier(0));
    if (!state_->decide(State::Decision::taking_part)) return steps.run(barrier(1));
    if (!call_finds_mismatches_) steps.run(barrier(2));
    call_->perform(steps);
  }

 private:
  const std::unique_ptr<TensorProcedure> call_;
  const uint64_t series_;
  const bool call_finds_mismatches_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace mesh
