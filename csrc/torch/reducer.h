#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "torch/withdrawable_call.h"

namespace mesh {

// Averages a model's gradients over a group. mesh/_train/sync.py decides when.
//
// The members first agree on which parameters have a gradient anywhere, and so on what to reduce.
// To overlap with backward, they assume that this is as in the previous pass, start each bucket as
// its gradients appear, and put right at the end what turned out otherwise.
class Reducer {
 public:
  // Undefined where a parameter no longer exists.
  using Tensors = std::vector<at::Tensor>;

  // Members agree on `group`, in the order of the user's own collectives, so that a member in
  // another call gets an error. With `background`, gradients travel there, during backward.
  Reducer(std::shared_ptr<Communicator> group, std::shared_ptr<Communicator> background,
          uint64_t model_id);

  // `dim_orders` has, for each parameter, the order of dimensions in which all members read it.
  void set_parameters(const Tensors& parameters, std::vector<std::vector<int64_t>> dim_orders);
  // One of these must be the first hook to see each new gradient. The second is for no_sync.
  void on_gradient(Caller& caller, size_t index, const at::Tensor& parameter);
  void note_gradient(size_t index, const at::Tensor& parameter);

  struct Participation {
    int stepping;        // How many members have gradients to give.
    int first_stepping;  // Whose buffers the others follow.
    bool contributes;
  };
  // The same on all members.
  enum class Outcome {
    averaged,
    averaged_across_epochs,  // The members gave different values for `epoch`.
    changed,  // Some member's model has, or their buffers differ. Nothing is promised.
  };
  // `join` is given inside mesh.join.
  Outcome finish(Caller& caller, const Tensors& parameters, const Tensors& buffers, bool changed,
                 std::optional<uint64_t> epoch, std::optional<Participation> join);
  // Ends a pass that will not be finished. It gives back the gradients that are on their way, each
  // either averaged on all members or on none, and never waits for a member to arrive.
  void abandon_pass(Caller& caller);
  Duration timeout() const { return group_->timeout(); }
  void stop_predicting() { predicted_.clear(); }

 private:
  // What one member has for one parameter. The bits of all members are or-ed.
  enum Flag : uint8_t { kDense = 1, kSparse = 2, kGrewAgain = 4 };
  static constexpr int kSparseDimShift = 3;

  struct Slot {
    std::vector<int64_t> sizes;
    at::ScalarType type;
    c10::Device device;
    std::vector<int64_t> dim_order;  // Empty for the plain order.
    size_t bytes;

    at::Tensor reached;             // The parameter, once this pass has given it a gradient.
    at::Tensor in_flight;           // What a started bucket is averaging. Meanwhile .grad is None.
    Side produced_on{};             // The stream of that gradient.
    bool lent = false;              // Whether that is the parameter's gradient, and no stand-in.
    at::Tensor owner{};             // The parameter that `in_flight` goes back to.
    bool made_by_autograd = false;  // The gradient is no tensor that the user has put in place.

    bool fits(const at::Tensor& parameter) const;
    at::Tensor zeros() const;
  };
  using Bucket = std::vector<size_t>;
  struct StartedBucket {
    Bucket bucket;
    std::shared_ptr<Work> work;
    std::shared_ptr<WithdrawableCall::State> state;
  };

  size_t bucket_bytes(c10::Device device) const;
  void follow_cancellations(Caller& caller);
  std::vector<Bucket> plan(const std::vector<size_t>& indices) const;
  bool is_ready(const Bucket& bucket, size_t latest) const;
  void start_bucket(Caller& caller, const Tensors* parameters);
  std::vector<uint8_t> agree(Caller& caller, const Tensors& parameters, bool contributes,
                             Block trailer);
  void realign(Caller& caller);
  void skip_bucket(Caller& caller);
  // Returns how many had been averaged already.
  size_t withdraw_buckets(Caller& caller);
  void separate_new_gradients();
  void hand_back(Slot& slot);
  void forget_pass();
  void take_back(Caller& caller, const std::vector<uint8_t>& flags);
  void average_dense(Caller& caller, const Tensors& parameters, const std::vector<size_t>& indices,
                     const Participation& who);
  void average_sparse(Caller& caller, const at::Tensor& parameter, const Slot& slot, int sparse_dim,
                      const Participation& who);
  void broadcast_buffers(Caller& caller, const Tensors& buffers, int root);
  std::unique_ptr<TensorProcedure> make_average(const Bucket& bucket, const Tensors& gradients,
                                                int divisor,
                                                std::shared_ptr<Arena::Allocation> room) const;

  const std::shared_ptr<Communicator> group_;
  const std::shared_ptr<Communicator> background_;
  const uint64_t model_id_;
  const size_t bucket_bytes_;
  std::vector<Slot> slots_;
  std::vector<Bucket> predicted_;
  std::vector<StartedBucket> started_;
  bool overlapping_ = false;  // The running pass may start buckets.
  uint64_t abandonments_ = 0;
  uint64_t passes_ = 0;
  uint64_t buckets_started_ = 0;
  // Buckets that were averaged in a pass that then failed here. If the members' counts differ, one
  // of them has mixed such a pass with another member's good one.
  uint64_t averaged_in_vain_ = 0;
  // Where small tensors are packed. One for each communicator, whose calls run one at a time.
  std::shared_ptr<Arena::Allocation> packed_, packed_in_background_;
};

}  // namespace mesh
