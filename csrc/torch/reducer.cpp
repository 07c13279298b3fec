#include "torch/reducer.h"

#include <ATen/ops/_sparse_coo_tensor_with_dims.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <map>

#include "kernels/overlap.h"
#include "torch/collective_call.h"
#include "torch/packed_call.h"

namespace mesh {
namespace {

// Follows the parameters' flags. Each number comes with its complement, so that once the members'
// copies are or-ed, a bit that is set in both shows that they differ.
struct Trailer {
  struct Compared {
    uint64_t value = 0, complement = 0;
    void set(uint64_t number) { value = number, complement = ~number; }
    bool differs() const { return (value & complement) != 0; }
  };
  uint64_t changed = 0;
  Compared buffers, abandonments, buckets_started, averaged_in_vain, epoch;
};

at::ScalarType gradient_type(const at::Tensor& parameter) {
  return parameter.grad_dtype().value_or(parameter.scalar_type());
}

const at::Tensor& gradient_of(const at::Tensor& parameter) {
  static const at::Tensor none;
  return parameter.defined() ? parameter.grad() : none;
}

uint64_t hash_sizes(const Reducer::Tensors& tensors) {
  uint64_t hash = 0;
  for (const at::Tensor& tensor : tensors)
    hash = c10::get_hash(hash, tensor.sizes(), static_cast<int>(tensor.scalar_type()),
                         tensor.is_cpu());
  return hash;
}

size_t choose_bucket_bytes(const Communicator& group) {
  const Tuning& tuning = group.engine().settings().tuning;
  return group.spans_hosts() ? tuning.network_bytes : tuning.bucket_bytes;
}

bool is_dense(const at::Tensor& gradient) {
  return gradient.defined() && gradient.layout() == at::kStrided && gradient.has_storage();
}

// A gradient that the user has put in place, such as a view of a flat buffer, is averaged where it
// lies. Only those that overlap each other are copied, since their means may differ.
void separate_overlapping_gradients(const Reducer::Tensors& parameters) {
  std::vector<const at::Tensor*> owners;
  std::vector<Strided> footprints;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = gradient_of(parameter);
    if (!is_dense(gradient) || (gradient.storage().use_count() == 1 && gradient.use_count() == 1))
      continue;
    owners.push_back(&parameter);
    footprints.push_back(layout_of(gradient, gradient.const_data_ptr()));
  }
  std::vector<bool> separated(owners.size());
  find_overlaps(
      footprints, [&](size_t a, size_t b) { return !separated[a] && !separated[b]; },
      [&](size_t, size_t b) {
        owners[b]->mutable_grad() = owners[b]->grad().clone();
        separated[b] = true;
      });
}

}  // namespace

bool Reducer::Slot::fits(const at::Tensor& parameter) const {
  return parameter.defined() && gradient_type(parameter) == type && parameter.sizes() == sizes &&
         parameter.device() == device;
}

at::Tensor Reducer::Slot::zeros() const {
  return at::zeros(sizes, at::TensorOptions(type).device(device));
}

Reducer::Reducer(std::shared_ptr<Communicator> group, std::shared_ptr<Communicator> background,
                 uint64_t model_id)
    : group_(std::move(group)),
      background_(std::move(background)),
      model_id_(model_id),
      bucket_bytes_(choose_bucket_bytes(*group_)) {
  // A bucket closes once it is full, and takes only tensors smaller than itself.
  packed_ = shared_heap()->allocate(2 * bucket_bytes_);
  if (background_) packed_in_background_ = shared_heap()->allocate(2 * bucket_bytes_);
}

void Reducer::set_parameters(const Tensors& parameters,
                             std::vector<std::vector<int64_t>> dim_orders) {
  forget_pass();
  predicted_.clear();
  slots_.clear();
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i];
    if (std::ranges::is_sorted(dim_orders.at(i))) dim_orders[i].clear();
    const size_t bytes = parameter.numel() * c10::elementSize(gradient_type(parameter));
    slots_.push_back({parameter.sizes().vec(),
                      gradient_type(parameter),
                      parameter.device(),
                      std::move(dim_orders[i]),
                      bytes,
                      {},
                      {}});
  }
}

size_t Reducer::bucket_bytes(c10::Device device) const {
  return device.is_cpu() ? bucket_bytes_ : group_->engine().settings().tuning.gpu_bucket_bytes;
}

// After a cancellation the members have started different numbers of buckets.
void Reducer::follow_cancellations(Caller& caller) {
  const Signature call{.kind = Kind::all_reduce, .purpose = Purpose::gradient_sync};
  uint64_t abandonments = group_->count_abandonments(caller, call, true);
  // A bucket that was withdrawn may wait for any time, so those of other scopes are not awaited.
  if (background_) abandonments += background_->count_abandonments(caller, call, false);
  if (std::exchange(abandonments_, abandonments) == abandonments) return;
  predicted_.clear();
  passes_ = buckets_started_ = averaged_in_vain_ = 0;
}

std::vector<Reducer::Bucket> Reducer::plan(const std::vector<size_t>& indices) const {
  std::vector<Bucket> buckets;
  std::map<std::pair<at::ScalarType, bool>, std::pair<Bucket, size_t>> filling;
  // Last to first, which is roughly the order in which backward produces them.
  for (auto index = indices.rbegin(); index != indices.rend(); ++index) {
    const Slot& slot = slots_[*index];
    if (slot.bytes >= bucket_bytes(slot.device)) {
      buckets.push_back({*index});
      continue;
    }
    auto& [bucket, bytes] = filling[{slot.type, slot.device.is_cpu()}];
    bucket.push_back(*index);
    bytes += slot.bytes;
    if (bytes >= bucket_bytes(slot.device)) buckets.push_back(std::exchange(bucket, {})), bytes = 0;
  }
  for (auto& [type, unfilled] : filling) {
    if (!unfilled.first.empty()) buckets.push_back(std::move(unfilled.first));
  }
  return buckets;
}

std::unique_ptr<TensorProcedure> Reducer::make_average(
    const Bucket& bucket, const Tensors& gradients, int divisor,
    std::shared_ptr<Arena::Allocation> room) const {
  std::vector<Operand> operands;
  operands.reserve(bucket.size());
  for (size_t i = 0; i < bucket.size(); ++i) {
    if (gradients[i].scalar_type() != slots_[bucket[i]].type ||
        gradients[i].sizes() != slots_[bucket[i]].sizes) {
      fail(Failure::other,
           "a gradient has another shape or dtype than its parameter; set the parameter's "
           "grad_dtype");
    }
    const std::vector<int64_t>& order = slots_[bucket[i]].dim_order;
    operands.emplace_back(order.empty() ? gradients[i] : gradients[i].permute(order), Use::update,
                          "a gradient");
  }
  const Signature signature{.kind = Kind::all_reduce,
                            .dtype = operands[0].dtype(),
                            .reduction = Reduction::avg,
                            .purpose = Purpose::gradient_sync,
                            .digest = c10::get_hash(model_id_, passes_, bucket[0])};
  return std::make_unique<PackedCall>(signature, std::move(operands), std::move(room), divisor);
}

void Reducer::note_gradient(size_t index, const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined()) return;  // Autograd also calls the hook for a gradient of None.
  Slot& slot = slots_.at(index);
  slot.reached = parameter;
  // A tensor that the user has assigned to .grad has a Python object, and a new one has none yet.
  slot.made_by_autograd |= !gradient.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

// Autograd may leave a new gradient as a view of any other tensor: another gradient, of this model
// or not, or one of the user's. Writing to it would change that tensor too.
void Reducer::separate_new_gradients() {
  const c10::NoGradGuard no_grad;
  for (Slot& slot : slots_) {
    const at::Tensor& gradient = gradient_of(slot.reached);
    if (slot.made_by_autograd && is_dense(gradient) && gradient.storage().use_count() > 1)
      slot.reached.mutable_grad() = gradient.clone();
  }
}

void Reducer::on_gradient(Caller& caller, size_t index, const at::Tensor& parameter) {
  note_gradient(index, parameter);
  if (predicted_.empty()) return;
  overlapping_ = true;
  if (is_gpu(parameter.device()))
    slots_[index].produced_on = current_side(parameter.device().index());
  if (started_.empty()) follow_cancellations(caller);
  while (started_.size() < predicted_.size() && is_ready(predicted_[started_.size()], index))
    start_bucket(caller, nullptr);
}

bool Reducer::is_ready(const Bucket& bucket, size_t latest) const {
  return std::ranges::all_of(bucket, [&](size_t index) {
    const Slot& slot = slots_[index];
    const at::Tensor& gradient = gradient_of(slot.reached);
    // The user's own hooks may still want to see the latest gradient.
    return index != latest && slot.fits(slot.reached) && gradient.defined() &&
           !gradient.is_sparse() && gradient.storage().use_count() == 1;
  });
}

void Reducer::start_bucket(Caller& caller, const Tensors* parameters) {
  const c10::NoGradGuard no_grad;
  const Bucket& bucket = predicted_[started_.size()];
  Tensors gradients;
  for (const size_t index : bucket) {
    Slot& slot = slots_[index];
    const at::Tensor& parameter = parameters ? (*parameters)[index] : slot.reached;
    slot.lent = slot.fits(parameter) && parameter.grad().defined();
    slot.owner = parameter;
    // At its end, autograd has ordered its streams itself.
    if (slot.produced_on && !parameters && is_gpu(slot.device))
      Gpu::of(slot.device.index()).order(*current_side(slot.device.index()), *slot.produced_on);
    // Taken away, so that a second gradient, as from reentrant checkpointing, lands elsewhere.
    slot.in_flight =
        slot.lent ? std::exchange(parameter.mutable_grad(), at::Tensor()) : slot.zeros();
    if (slot.in_flight.is_sparse()) slot.in_flight = slot.in_flight.to_dense();
    gradients.push_back(slot.in_flight);
  }
  auto call = std::make_unique<WithdrawableCall>(
      make_average(bucket, gradients, 0, packed_in_background_), buckets_started_ - started_.size(),
      background_->engine().settings());
  auto state = call->state();
  started_.push_back(
      {bucket, start_procedure(*background_, caller, std::move(call)), std::move(state)});
  ++buckets_started_;
}

Reducer::Outcome Reducer::finish(Caller& caller, const Tensors& parameters, const Tensors& buffers,
                                 bool changed, std::optional<uint64_t> epoch,
                                 std::optional<Participation> join) {
  RECORD_USER_SCOPE("mesh.gradient_sync");
  const c10::NoGradGuard no_grad;
  if (started_.empty()) follow_cancellations(caller);
  const Participation who = join.value_or(Participation{group_->group().size(), 0, true});
  for (size_t i = 0; i < slots_.size(); ++i) {
    const Slot& slot = slots_[i];
    changed |= parameters.at(i).defined() && !slot.fits(parameters[i]);
    if (slot.reached.defined() && !slot.lent && !slot.reached.grad().defined()) {
      fail(Failure::other,
           "a gradient was used up during backward(), before it could be averaged, so the replicas "
           "would drift "
           "apart. Step the optimizer after backward(), and not in a hook");
    }
  }
  separate_new_gradients();
  separate_overlapping_gradients(parameters);
  while (started_.size() < predicted_.size()) start_bucket(caller, &parameters);
  Trailer trailer;
  trailer.changed = changed;
  trailer.buffers.set(hash_sizes(buffers));
  trailer.abandonments.set(abandonments_);
  trailer.buckets_started.set(buckets_started_);
  trailer.averaged_in_vain.set(averaged_in_vain_);
  if (epoch) trailer.epoch.set(*epoch);
  const std::vector<uint8_t> flags = agree(caller, parameters, who.contributes, bytes_of(trailer));
  averaged_in_vain_ = 0;
  if (trailer.abandonments.differs()) {
    // A member heard of a cancellation only during this pass, so all start counting from here.
    follow_cancellations(caller);
    passes_ = 0;
    buckets_started_ = started_.size();
  }
  if (trailer.abandonments.differs() || trailer.buckets_started.differs()) realign(caller);
  if (!trailer.abandonments.differs() && trailer.averaged_in_vain.differs()) {
    fail(Failure::other,
         "this step's gradients are not valid, because some were averaged with those of a "
         "backward() that failed on another rank. Every rank gets this error; call zero_grad() and "
         "go on");
  }

  std::vector<size_t> dense, left;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!(flags[i] & kDense)) continue;
    dense.push_back(i);
    // The mean of (a mean + more) is the mean of all, so a second round puts a late addition right.
    if (!slots_[i].in_flight.defined() || (flags[i] & kGrewAgain)) left.push_back(i);
  }
  take_back(caller, flags);

  if (trailer.changed || trailer.buffers.differs()) return Outcome::changed;

  average_dense(caller, parameters, left, who);
  for (size_t i = 0; i < slots_.size(); ++i) {
    if ((flags[i] & (kDense | kSparse)) == kSparse)
      average_sparse(caller, parameters[i], slots_[i], flags[i] >> kSparseDimShift, who);
  }
  broadcast_buffers(caller, buffers, who.first_stepping);
  if (background_ && !join) predicted_ = plan(dense);
  return trailer.epoch.differs() ? Outcome::averaged_across_epochs : Outcome::averaged;
}

// Earlier passes have failed at different points, so the members' buckets did not pair up, and
// those of this pass were refused. The members that are behind make up for it with empty calls.
void Reducer::realign(Caller& caller) {
  auto most = static_cast<int64_t>(buckets_started_);
  const Block block = bytes_of(most);
  SingleCall compare(make_collective({.kind = Kind::all_reduce,
                                      .dtype = DType::int64,
                                      .reduction = Reduction::max,
                                      .purpose = Purpose::gradient_sync},
                                     {&block, 1}, {&block, 1}, group_->group().me));
  group_->run(caller, compare);
  while (buckets_started_ < static_cast<uint64_t>(most)) skip_bucket(caller);
  withdraw_buckets(caller);
}

void Reducer::skip_bucket(Caller& caller) {
  const Collective nothing{{.kind = Kind::barrier, .purpose = Purpose::gradient_sync}};
  RelayCaller patient(kForever, &caller);
  background_->start(patient, std::make_unique<SingleCall>(nothing));
  ++buckets_started_;
}

std::vector<uint8_t> Reducer::agree(Caller& caller, const Tensors& parameters, bool contributes,
                                    Block trailer) {
  std::vector<uint8_t> flags(slots_.size() + trailer.size());
  for (size_t i = 0; i < slots_.size() && contributes; ++i) {
    const at::Tensor& gradient = gradient_of(parameters[i]);
    if (slots_[i].lent) flags[i] = kDense;
    if (!gradient.defined() || !slots_[i].fits(parameters[i])) continue;
    flags[i] |=
        gradient.is_sparse() ? kSparse | gradient.sparse_dim() << kSparseDimShift : int64_t{kDense};
    if (slots_[i].in_flight.defined()) flags[i] |= kGrewAgain;
  }
  std::memcpy(&flags[slots_.size()], trailer.data(), trailer.size());

  const Block block = std::as_writable_bytes(std::span(flags));
  const Signature signature{.kind = Kind::all_reduce,
                            .reduction = Reduction::bor,
                            .purpose = Purpose::gradient_sync,
                            .digest = model_id_};
  SingleCall call(make_collective(signature, {&block, 1}, {&block, 1}, group_->group().me));
  group_->run(caller, call);
  std::memcpy(trailer.data(), &flags[slots_.size()], trailer.size());
  // Counted only here, where all members are known to be together.
  ++passes_;
  return flags;
}

void Reducer::take_back(Caller& caller, const std::vector<uint8_t>& flags) {
  for (const StartedBucket& started : started_) {
    RelayCaller waiting(caller.timeout(), &caller);
    started.work->wait(waiting);
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (flags[i] & kDense) hand_back(slots_[i]);
  }
  forget_pass();
}

void Reducer::hand_back(Slot& slot) {
  const at::Tensor result = std::move(slot.in_flight);
  if (!result.defined() || !slot.fits(slot.owner)) return;
  at::Tensor& gradient = slot.owner.mutable_grad();
  if (gradient.defined()) result.add_(gradient);
  // Fused optimizers expect a gradient to have its parameter's layout, which a stand-in may lack.
  gradient = slot.lent || slot.owner.is_contiguous()
                 ? result
                 : at::zeros_like(slot.owner, slot.type).copy_(result);
}

size_t Reducer::withdraw_buckets(Caller& caller) {
  std::vector<StartedBucket> begun = std::exchange(started_, {});
  std::erase_if(begun, [](const StartedBucket& started) { return started.state->try_withdraw(); });
  size_t averaged = 0;
  for (const StartedBucket& started : begun) {
    try {
      RelayCaller waiting(kForever, &caller);
      started.work->wait(waiting);
      for (const size_t index : started.bucket) hand_back(slots_[index]);
      ++averaged;
    } catch (const Error&) {
      // Another member has withdrawn it, or the group has failed, which the next sync reports.
    }
  }
  for (Slot& slot : slots_) {
    if (slot.lent) hand_back(slot);
    slot.in_flight.reset();
  }
  return averaged;
}

void Reducer::abandon_pass(Caller& caller) try {
  const c10::NoGradGuard no_grad;
  const bool left_no_mark = overlapping_ && started_.empty();
  averaged_in_vain_ += withdraw_buckets(caller);
  try {
    // Otherwise our next pass would pair up with what slower members start in this one.
    if (left_no_mark) skip_bucket(caller);
  } catch (const Error&) {
    // The group has failed, which the next sync reports.
  }
  separate_new_gradients();  // Later passes add to them in place.
  forget_pass();
} catch (...) {
  forget_pass();
  throw;
}

void Reducer::forget_pass() {
  overlapping_ = false;
  started_.clear();
  for (Slot& slot : slots_) {
    slot.reached.reset(), slot.in_flight.reset(), slot.owner.reset();
    slot.lent = slot.made_by_autograd = false;
  }
}

void Reducer::average_dense(Caller& caller, const Tensors& parameters,
                            const std::vector<size_t>& indices, const Participation& who) {
  for (const Bucket& bucket : plan(indices)) {
    Tensors gradients;
    for (const size_t index : bucket) {
      const at::Tensor& parameter = parameters[index];
      if (!who.contributes || !parameter.defined()) {
        gradients.push_back(slots_[index].zeros());
        continue;
      }
      at::Tensor& gradient = parameter.mutable_grad();
      if (!gradient.defined()) gradient = at::zeros_like(parameter, slots_[index].type);
      if (gradient.is_sparse()) gradient = gradient.to_dense();
      gradients.push_back(gradient);
    }
    group_->run(caller, *make_average(bucket, gradients, who.stepping, packed_));
  }
}

void Reducer::average_sparse(Caller& caller, const at::Tensor& parameter, const Slot& slot,
                             int sparse_dim, const Participation& who) {
  const bool keeps = who.contributes && parameter.defined();
  at::Tensor gradient =
      keeps && parameter.grad().defined()
          ? parameter.grad()
          : at::_sparse_coo_tensor_with_dims(
                sparse_dim, std::ssize(slot.sizes) - sparse_dim, slot.sizes,
                at::TensorOptions(slot.type).device(slot.device).layout(at::kSparse));
  group_->run(caller, *make_sparse_all_reduce(gradient, Reduction::sum));
  gradient._values().div_(who.stepping);
  if (keeps) parameter.mutable_grad() = gradient;
}

// Raw writes leave autograd's version counters alone, so a graph that is still alive stays valid.
void Reducer::broadcast_buffers(Caller& caller, const Tensors& buffers, int root) {
  const Signature signature{
      .kind = Kind::broadcast, .purpose = Purpose::gradient_sync, .root = root};
  const Use use = root == group_->group().me ? Use::read : Use::write;
  const auto send = [&](std::vector<Operand> operands) {
    PackedCall call(signature, std::move(operands), packed_);
    group_->run(caller, call);
  };
  std::map<bool, std::pair<std::vector<Operand>, size_t>> filling;  // On a GPU, and on the CPU.
  for (const at::Tensor& buffer : buffers) {
    auto& [small, bytes] = filling[buffer.is_cpu()];
    const size_t limit = bucket_bytes(buffer.device());
    std::vector<Operand> alone;
    const bool is_small = buffer.nbytes() < limit;
    (is_small ? small : alone).emplace_back(buffer, use, "a buffer");
    if (!is_small) send(std::move(alone));
    if (is_small && (bytes += buffer.nbytes()) >= limit) send(std::exchange(small, {})), bytes = 0;
  }
  for (auto& [on_cpu, unfilled] : filling) {
    if (!unfilled.first.empty()) send(std::move(unfilled.first));
  }
}

}  // namespace mesh
