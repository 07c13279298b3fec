#include "torch/backend.h"

#include <deque>

#include "kernels/overlap.h"
#include "torch/backend_work.h"
#include "torch/message_call.h"

namespace mesh {
namespace {

using c10d::OpType;

// Several collectives that torch asked for in one call.
class Batch final : public TensorProcedure {
 public:
  Signature signature() const override { return calls.front().signature(); }
  void perform(Steps& steps) override {
    if (gpu() == kOnHost) {
      for (CollectiveCall& call : calls) call.perform(steps);
      return;
    }
    std::vector<Collective> prepared;
    for (CollectiveCall& call : calls) prepared.push_back(call.prepare());
    steps.run_coalesced(prepared);
    for (CollectiveCall& call : calls) call.deliver_outputs();
  }
  bool only_enqueues() const override { return true; }

  int gpu() const override { return calls.front().gpu(); }
  void for_each_operand(const std::function<void(Operand&)>& visit) override {
    for (CollectiveCall& call : calls) call.for_each_operand(visit);
  }

  // The calls run one after another, so one would see or overwrite the result of another.
  void require_independent_calls() {
    std::vector<Strided> footprints;
    std::vector<std::pair<size_t, bool>> uses;  // The call, and whether it writes.
    for (size_t call = 0; call < calls.size(); ++call) {
      calls[call].for_each_operand([&](const Operand& operand) {
        footprints.push_back(operand.footprint());
        uses.emplace_back(call, operand.is_output());
      });
    }
    find_overlaps(
        footprints,
        [&](size_t a, size_t b) {
          return uses[a].first != uses[b].first && (uses[a].second || uses[b].second);
        },
        [&](size_t a, size_t b) {
          fail(Failure::bad_value, "entries ", uses[a].first, " and ", uses[b].first,
               " of this coalesced collective share memory that it writes to; pass each tensor "
               "once");
        });
  }

  std::deque<CollectiveCall> calls;
};

Reduction reduction_of(const c10d::ReduceOp& op) {
  static_assert(int{c10d::ReduceOp::AVG} == static_cast<int>(Reduction::avg) &&
                int{c10d::ReduceOp::BXOR} == static_cast<int>(Reduction::bxor));
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) return Reduction::sum;
  if (op.op_ > c10d::ReduceOp::BXOR) fail(Failure::bad_value, "this reduction is unknown");
  return static_cast<Reduction>(op.op_);
}

// What a rank contributes: for PREMUL_SUM a multiple of the tensor, and else the tensor itself.
at::Tensor premultiplied(const at::Tensor& tensor, const c10d::ReduceOp& op, bool in_place) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return tensor;
  if (!op.supplement_) fail(Failure::bad_value, "PREMUL_SUM needs a factor");
  if (!tensor.is_floating_point() && !tensor.is_complex())
    fail(Failure::bad_value, "PREMUL_SUM needs a tensor of floating-point numbers");
  const auto& given = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  const at::Tensor plain = tensor.detach(), result = in_place ? plain : plain.clone();
  return given.tensor_factor.defined() ? result.mul_(given.tensor_factor.detach().reshape({}))
                                       : result.mul_(given.double_factor);
}

// Gloo reduces over all tensors of all ranks. This gives each tensor the result over this rank's.
void reduce_locally(const Backend::Tensors& tensors, Reduction reduction) {
  at::Tensor total = tensors[0].detach().clone();
  for (const at::Tensor& tensor : c10::ArrayRef(tensors).slice(1)) {
    if (tensor.sizes() != total.sizes() || tensor.scalar_type() != total.scalar_type())
      fail(Failure::bad_value, "the tensors of one rank must have one shape and dtype");
    const at::Tensor other = tensor.detach();
    switch (reduction) {
      case Reduction::product: total.mul_(other); break;
      case Reduction::min: total = total.minimum(other); break;
      case Reduction::max: total = total.maximum(other); break;
      case Reduction::band: total.bitwise_and_(other); break;
      case Reduction::bor: total.bitwise_or_(other); break;
      case Reduction::bxor: total.bitwise_xor_(other); break;
      default: total.add_(other);
    }
  }
  if (reduction == Reduction::avg) total.div_(std::ssize(tensors));
  for (const at::Tensor& tensor : tensors) tensor.detach().copy_(total);
}

template <class Item>
Item& only(std::vector<Item>& items) {
  if (items.size() != 1)
    fail(Failure::bad_value, "the backend takes one tensor, or one list, per rank, but got ",
         items.size());
  return items[0];
}

void require_same_length(size_t outputs, size_t inputs) {
  if (outputs != inputs)
    fail(Failure::bad_value, "got ", outputs, " outputs for ", inputs, " inputs");
}

Arrays arrays_of(const Backend::Tensors& tensors) { return Arrays(tensors.begin(), tensors.end()); }

Backend::Tensors flatten(const Backend::TensorLists& lists) {
  Backend::Tensors flat;
  for (const auto& list : lists) flat.insert(flat.end(), list.begin(), list.end());
  return flat;
}

// torch cannot say "no timeout", so init() gives it a century.
Duration to_duration(std::chrono::milliseconds timeout) {
  return from_seconds(timeout.count() / 1e3);
}

}  // namespace

Backend::Backend(std::shared_ptr<Communicator> communicator, OnShutdown on_shutdown,
                 MakeGroup make_group)
    : Backend(communicator->group().me, communicator->group().size(), communicator->timeout(), {},
              std::move(on_shutdown)) {
  reconfiguration_.reset();
  make_group_ = std::move(make_group);
  adopt(std::move(communicator));
}

Backend::Backend(int rank, int size, Duration timeout, Reconfiguration reconfiguration,
                 OnShutdown on_shutdown)
    : c10d::Backend(rank, size),
      reconfiguration_(std::move(reconfiguration)),
      on_shutdown_(std::move(on_shutdown)),
      options_(c10::make_intrusive<OwnOptions>(
          "mesh", std::chrono::duration_cast<std::chrono::milliseconds>(timeout))) {}

void Backend::adopt(std::shared_ptr<Communicator> communicator) {
  communicator_ = std::move(communicator);
  const std::vector<int>& ranks = communicator_->group().ranks;
  options_->global_ranks_in_group.assign(ranks.begin(), ranks.end());
}

Communicator& Backend::members() const {
  if (!communicator_) [[unlikely]]
    fail(Failure::other, "this group has no members yet: reconfigure it first");
  return *communicator_;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  if (communicator_) communicator_->set_timeout(to_duration(timeout));
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  if (!reconfiguration_) {
    fail(Failure::other,
         "only the default group can be reconfigured, and only if init_process_group was given "
         "enable_reconfigure=True");
  }
  return reconfiguration_->handle();
}

Backend::WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& options) {
  if (!reconfiguration_) get_reconfigure_handle();  // It raises.
  std::vector<std::string> handles;
  std::visit([&](const auto& given) { handles.assign(given.begin(), given.end()); },
             options.handles);
  if (!std::holds_alternative<std::vector<std::string>>(options.handles))
    std::ranges::sort(handles);
  const auto timeout = options.timeout.value_or(options_->timeout);
  adopt(reconfiguration_->reconfigure(std::move(handles), timeout.count() / 1e3));
  communicator_->set_timeout(to_duration(options_->timeout));
  rank_ = communicator_->group().me;
  size_ = communicator_->group().size();
  return c10::make_intrusive<BackendWork>(rank_, OpType::UNKNOWN, "mesh:reconfigure", Tensors{},
                                          Tensors{}, sequence_.load());
}
#endif

c10d::ErrorType Backend::getError() try {
  if (communicator_) communicator_->require_usable();
  return c10d::ErrorType::SUCCESS;
} catch (const Error&) {
  return communicator_->has_timed_out() ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (is_gpu(device)) members().engine().gpu().use(device.index());
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>&,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (!make_group_) fail(Failure::other, "a group that can be reconfigured cannot be split");
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  // torch names a group only after all its splits.
  if (latest_split_ && latest_split_->getGroupUid().empty() &&
      latest_split_name_ == options->group_name)
    return latest_split_;
  std::vector<int> global;
  for (const int member : ranks) global.push_back(members().group().ranks[checked_member(member)]);
  latest_split_name_ = options->group_name;
  return latest_split_ = make_group_(std::move(global), nullptr, options->timeout.count() / 1e3);
}

void Backend::close(bool aborted) {
  if (const auto callback = std::exchange(on_shutdown_, nullptr)) callback(aborted);
}

int Backend::checked_member(int64_t member) const {
  if (member < 0 || member >= size_)
    fail(Failure::bad_value, "rank ", member, " is out of range: the group has ", size_,
         " rank(s)");
  return static_cast<int>(member);
}

Backend::WorkPtr Backend::message(OpType type, const char* title, Tensors& tensors, int member,
                                  int tag) {
  const Group& group = members().group();
  const int peer = type == OpType::RECVANYSOURCE ? kAnySource : group.ranks[checked_member(member)];
  const auto direction =
      type == OpType::SEND ? Request::Direction::send : Request::Direction::receive;
  PythonCaller caller;
  const auto request = make_request(caller, direction, group,
                                    make_operand(direction, only(tensors)), peer, checked_tag(tag));
  request->has_timeout = members().timeout() != kForever;
  auto work = c10::make_intrusive<BackendWork>(rank_, type, title, tensors, tensors, ++sequence_);
  work->attach(start_request(members(), caller, request), members().timeout());
  if (coalescing_) coalescing_->push_back(work);
  return work;
}

Backend::WorkPtr Backend::send(Tensors& tensors, int dst, int tag) {
  return message(OpType::SEND, "mesh:send", tensors, dst, tag);
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int src, int tag) {
  return message(OpType::RECV, "mesh:recv", tensors, src, tag);
}

Backend::WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return message(OpType::RECVANYSOURCE, "mesh:recvAnySource", tensors, -1, tag);
}

template <class CallOptions>
Duration Backend::timeout_of(const CallOptions& options) const {
  return options.timeout == c10d::kUnsetTimeout ? members().timeout()
                                                : to_duration(options.timeout);
}

Backend::WorkPtr Backend::make_work(const CallInfo& info) {
  auto work = c10::make_intrusive<BackendWork>(rank_, info.type, info.title, info.inputs,
                                               info.outputs.vec(), ++sequence_);
  if (coalescing_) coalescing_->push_back(work);
  return work;
}

Backend::WorkPtr Backend::run(const CallInfo& info, Duration timeout, TensorProcedure& procedure) {
  PythonCaller caller(timeout);
  const WorkPtr work = make_work(info);
  members().run(caller, procedure);
  procedure.for_each_operand(&Operand::require_unmoved);
  static_cast<BackendWork&>(*work).attach(nullptr);
  return work;
}

template <class CallOptions>
Backend::WorkPtr Backend::submit(const CallInfo& info, const CallOptions& options,
                                 std::unique_ptr<TensorProcedure> procedure) {
  if (!options.asyncOp) return run(info, timeout_of(options), *procedure);
  PythonCaller caller(timeout_of(options));
  const WorkPtr work = make_work(info);
  static_cast<BackendWork&>(*work).attach(start_procedure(members(), caller, std::move(procedure)));
  return work;
}

void Backend::startCoalescing() { coalescing_.emplace(); }

Backend::WorkPtr Backend::endCoalescing() {
  if (!coalescing_) fail(Failure::other, "coalescing was ended, but had not been started");
  std::vector<WorkPtr> works = *std::exchange(coalescing_, std::nullopt);
  if (works.size() == 1) return works[0];
  return c10::make_intrusive<CombinedWork>(rank_, std::move(works));
}

template <class CallOptions, class Describe>
Backend::WorkPtr Backend::collective(const CallInfo& info, const CallOptions& options,
                                     Describe describe_call) {
  if (!options.asyncOp) {
    CollectiveCall call(members().group());
    describe_call(call);
    return run(info, timeout_of(options), call);
  }
  auto call = std::make_unique<CollectiveCall>(members().group());
  describe_call(*call);
  return submit(info, options, std::move(call));
}

template <class CallOptions, class Describe>
Backend::WorkPtr Backend::coalesced(const CallInfo& info, const CallOptions& options,
                                    Describe describe_call) {
  const size_t count = info.inputs.size();
  if (count == 0) fail(Failure::bad_value, "a coalesced collective needs at least one tensor");
  auto batch = std::make_unique<Batch>();
  for (size_t i = 0; i < count; ++i) {
    CollectiveCall& call = batch->calls.emplace_back(members().group());
    describe_call(call, i);
    if (call.gpu() != batch->gpu())
      fail(Failure::bad_value, "the tensors of a coalesced collective must be on one device");
    call.mark_followers(count - 1 - i);
  }
  batch->require_independent_calls();
  return submit(info, options, std::move(batch));
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return collective({OpType::BARRIER, "mesh:barrier", {}, {}}, options,
                    [&](CollectiveCall& call) { call.barrier(members().engine()); });
}

// Every timeout of mesh's names all the ranks that are missing.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  barrier(blocking);
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const int root = checked_member(options.rootRank);
  CallInfo info{OpType::BROADCAST, "mesh:broadcast", tensors, tensors};
  if (tensors.size() == 1) {
    return collective(info, options,
                      [&](CollectiveCall& call) { call.broadcast(tensors[0], root); });
  }
  if (options.rootTensor < 0 || options.rootTensor >= std::ssize(tensors))
    fail(Failure::bad_value, "the root's tensor is not in the list");
  if (root == rank_) {
    for (at::Tensor& tensor : tensors) tensor.detach().copy_(tensors[options.rootTensor].detach());
  }
  return coalesced(info, options,
                   [&](CollectiveCall& call, size_t i) { call.broadcast(tensors[i], root); });
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.empty() || tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
  const Reduction reduction = reduction_of(options.reduceOp);
  for (const at::Tensor& tensor : tensors) premultiplied(tensor, options.reduceOp, true);
  const CallInfo info{OpType::ALLREDUCE, "mesh:all_reduce", tensors, tensors};
  if (tensors.size() == 1) {
    return collective(info, options,
                      [&](CollectiveCall& call) { call.all_reduce(tensors[0], reduction); });
  }
  reduce_locally(tensors, reduction);
  return coalesced(info, options,
                   [&](CollectiveCall& call, size_t i) { call.all_reduce(tensors[i], reduction); });
}

Backend::WorkPtr Backend::allreduce_sparse(Tensors& tensors,
                                           const c10d::AllreduceOptions& options) {
  if (options.reduceOp.op_ == c10d::ReduceOp::PREMUL_SUM)
    fail(Failure::bad_value, "PREMUL_SUM is not for sparse tensors");
  return submit({OpType::_ALLREDUCE_SPARSE, "mesh:sparse_all_reduce", tensors, tensors}, options,
                make_sparse_all_reduce(only(tensors), reduction_of(options.reduceOp)));
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& options) {
  return coalesced({OpType::ALLREDUCE_COALESCED, "mesh:all_reduce", tensors, tensors}, options,
                   [&](CollectiveCall& call, size_t i) {
                     premultiplied(tensors[i], options.reduceOp, true);
                     call.all_reduce(tensors[i], reduction_of(options.reduceOp));
                   });
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return collective({OpType::REDUCE, "mesh:reduce", tensors, tensors}, options,
                    [&](CollectiveCall& call) {
                      const int root = checked_member(options.rootRank);
                      call.reduce(premultiplied(only(tensors), options.reduceOp, root == rank_),
                                  root, reduction_of(options.reduceOp));
                    });
}

Backend::WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  if (inputs.size() > 1) {
    // As in Gloo, each list gets all tensors of the first rank, then of the second, and so on.
    const size_t count = inputs.size();
    require_same_length(outputs.size(), count);
    Tensors repeated;
    for (const Tensors& list : outputs) {
      require_same_length(list.size(), count * size_);
      repeated.insert(repeated.end(), inputs.begin(), inputs.end());
    }
    return coalesced({OpType::ALLGATHER, "mesh:all_gather", repeated, flatten(outputs)}, options,
                     [&](CollectiveCall& call, size_t i) {
                       Arrays column;
                       for (int member = 0; member < size_; ++member)
                         column.emplace_back(outputs[i / count][member * count + i % count]);
                       call.all_gather(column, repeated[i]);
                     });
  }
  return collective(
      {OpType::ALLGATHER, "mesh:all_gather", inputs, only(outputs)}, options,
      [&](CollectiveCall& call) { call.all_gather(arrays_of(outputs[0]), only(inputs)); });
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return collective({OpType::_ALLGATHER_BASE, "mesh:all_gather", input, output}, options,
                    [&](CollectiveCall& call) { call.all_gather_single(output, input); });
}

Backend::WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  // Here the outer list is by member.
  for (const Tensors& list : outputs) require_same_length(list.size(), inputs.size());
  return coalesced({OpType::ALLGATHER_COALESCED, "mesh:all_gather", inputs, flatten(outputs)},
                   options, [&](CollectiveCall& call, size_t i) {
                     Arrays column;
                     for (const Tensors& list : outputs) column.emplace_back(list[i]);
                     call.all_gather(column, inputs[i]);
                   });
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  require_same_length(outputs.size(), inputs.size());
  return coalesced(
      {OpType::COALESCED, "mesh:all_gather", inputs, outputs}, options,
      [&](CollectiveCall& call, size_t i) { call.all_gather_single(outputs[i], inputs[i]); });
}

Backend::WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs,
                                 const c10d::GatherOptions& options) {
  const Tensors list = flatten(outputs);
  return collective({OpType::GATHER, "mesh:gather", inputs, list}, options,
                    [&](CollectiveCall& call) {
                      call.gather(only(inputs), arrays_of(list), checked_member(options.rootRank));
                    });
}

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
Backend::WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                                        const c10d::GatherOptions& options) {
  const int root = checked_member(options.rootRank);
  Tensors parts;
  if (root == rank_) {
    if (!output.is_contiguous() || output.numel() != size_ * input.numel()) {
      fail(Failure::bad_value, "on the root, the output must be contiguous with ",
           size_ * input.numel(), " elements");
    }
    parts = output.detach().view({size_, input.numel()}).unbind();
  }
  return collective({OpType::GATHER, "mesh:gather", input, output}, options,
                    [&](CollectiveCall& call) { call.gather(input, arrays_of(parts), root); });
}
#endif

Backend::WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                                  const c10d::ScatterOptions& options) {
  const Tensors list = flatten(inputs);
  return collective(
      {OpType::SCATTER, "mesh:scatter", list, outputs}, options, [&](CollectiveCall& call) {
        call.scatter(only(outputs), arrays_of(list), checked_member(options.rootRank));
      });
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  return collective({OpType::REDUCE_SCATTER, "mesh:reduce_scatter", only(inputs), outputs}, options,
                    [&](CollectiveCall& call) {
                      Tensors parts = inputs[0];
                      for (at::Tensor& part : parts)
                        part = premultiplied(part, options.reduceOp, false);
                      call.reduce_scatter(only(outputs), arrays_of(parts),
                                          reduction_of(options.reduceOp));
                    });
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return collective({OpType::_REDUCE_SCATTER_BASE, "mesh:reduce_scatter", input, output}, options,
                    [&](CollectiveCall& call) {
                      call.reduce_scatter_single(output,
                                                 premultiplied(input, options.reduceOp, false),
                                                 reduction_of(options.reduceOp));
                    });
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  require_same_length(outputs.size(), inputs.size());
  return coalesced({OpType::COALESCED, "mesh:reduce_scatter", inputs, outputs}, options,
                   [&](CollectiveCall& call, size_t i) {
                     call.reduce_scatter_single(outputs[i],
                                                premultiplied(inputs[i], options.reduceOp, false),
                                                reduction_of(options.reduceOp));
                   });
}

Backend::WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                   const c10d::AllToAllOptions& options) {
  return collective(
      {OpType::ALLTOALL, "mesh:all_to_all", inputs, outputs}, options,
      [&](CollectiveCall& call) { call.all_to_all(arrays_of(outputs), arrays_of(inputs)); });
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                        std::vector<int64_t>& output_splits,
                                        std::vector<int64_t>& input_splits,
                                        const c10d::AllToAllOptions& options) {
  return collective({OpType::ALLTOALL_BASE, "mesh:all_to_all", input, output}, options,
                    [&](CollectiveCall& call) {
                      call.all_to_all_single(output, input, output_splits, input_splits);
                    });
}

}  // namespace mesh
