#include "collective/gpu/nccl_route.h"

namespace mesh {

NcclRoute::NcclRoute(Gpu& gpu, const GpuReducer& reducer, LaunchOrder& order, GpuCall& gpu_call)
    : gpu_(gpu), reducer_(reducer), order_(order), group_(gpu_call.group) {
  nccl::UniqueId id{};
  gpu_call.together([&] {
    nccl::library();
    order.enforce_on_device();
    if (group_.me == 0) id = NcclComm::make_id();
  });
  id = gpu_call.share(id)[0];
  gpu_call.caller.release();
  comm_.emplace(gpu, id, group_.size(), group_.me);
  gpu_call.control.poll_until(gpu_call.caller, gpu_call.signature, [&] { return comm_->ready(); });
}

std::optional<NcclRoute::Native> NcclRoute::find_native(const Collective& call) const {
  int type;
  bool is_complex = false, is_float = true;
  switch (call.signature.dtype) {
    case DType::int8: type = nccl::kInt8, is_float = false; break;
    case DType::uint8: type = nccl::kUint8, is_float = false; break;
    case DType::int32: type = nccl::kInt32, is_float = false; break;
    case DType::uint32: type = nccl::kUint32, is_float = false; break;
    case DType::int64: type = nccl::kInt64, is_float = false; break;
    case DType::uint64: type = nccl::kUint64, is_float = false; break;
    case DType::float16: type = nccl::kFloat16; break;
    case DType::bfloat16: type = nccl::kBfloat16; break;
    case DType::float32: type = nccl::kFloat32; break;
    case DType::float64: type = nccl::kFloat64; break;
    case DType::complex64: type = nccl::kFloat32, is_complex = true; break;
    case DType::complex128: type = nccl::kFloat64, is_complex = true; break;
    default: return std::nullopt;
  }
  const auto when = [&](bool fits, int op) {
    const size_t bytes = size_of(call.signature.dtype) / (is_complex ? 2 : 1);
    return fits ? std::optional(Native{type, op, bytes}) : std::nullopt;
  };
  switch (call.signature.reduction) {
    case Reduction::sum: return when(true, nccl::kSum);
    case Reduction::avg: return when(call.divisor_for(group_.size()) == group_.size(), nccl::kAvg);
    case Reduction::product: return when(!is_complex, nccl::kProduct);
    // NCCL's would drop a NaN.
    case Reduction::min: return when(!is_float, nccl::kMin);
    case Reduction::max: return when(!is_float, nccl::kMax);
    default: return std::nullopt;
  }
}

void NcclRoute::prepare(GpuCall& gpu_call) {
  if (!proposes_early_) return;
  gpu_call.own.turn = gpu_call.turn.emplace(order_, true).number();
  gpu_call.own.all_propose = true;
}

void NcclRoute::await_turn(GpuCall& gpu_call) {
  const LaunchInfo& all = gpu_call.all;
  // A group whose members come late would delay this rank's other launches time and again.
  if (gpu_call.turn && gpu_call.turn->was_in_the_way()) proposes_early_ = false;
  const std::chrono::microseconds spread(all.last_arrival - all.first_arrival);
  if (!all.all_propose || spread > LaunchOrder::kLongestSpread) {
    gpu_call.own.turn = gpu_call.turn.emplace(order_).number();
    gpu_call.rendezvous();
  }
  gpu_call.turn->settle(all.turn);
  // The others go by a proposal that this rank has passed over, so the GPUs could deadlock.
  if (gpu_call.turn->has_lapsed()) {
    fail(Failure::other, describe(gpu_call.signature, group_),
         " has lost its place in the order of NCCL's launches: a message or this thread was held "
         "up for most of a second, or the hosts' clocks differ by that much");
  }
  gpu_call.control.poll_until(gpu_call.caller, gpu_call.signature,
                              [&] { return gpu_call.turn->has_come(); });
}

Block NcclRoute::find_scratch(GpuCall& gpu_call) {
  auto& kept = gpu_call.own.any_captures ? scratch_of_graphs_ : scratch_;
  if (!kept) {
    const size_t bytes = std::max<size_t>(gpu_call.control.settings().tuning.gpu_stage_bytes,
                                          group_.size() * kCacheLine);
    std::shared_ptr<DeviceMemory> made;
    gpu_call.together([&] { made = std::make_shared<DeviceMemory>(gpu_, bytes); });
    kept = std::move(made);
  }
  return kept->block();
}

void NcclRoute::run(GpuCall& gpu_call) {
  if (gpu_call.control.settings().agree_between_hosts) await_turn(gpu_call);
  const auto is_ours = [&](const Collective& call) { return needs_own_kernel(call); };
  const Block scratch =
      std::ranges::any_of(gpu_call.calls, is_ours) ? find_scratch(gpu_call) : Block{};
  if (gpu_call.own.any_captures) comm_->note_capture();
  if (!std::ranges::all_of(gpu_call.calls, is_ours)) {
    const Launch launch(*comm_);
    launch.group([&] {
      for (const Collective& call : gpu_call.calls) {
        if (is_ours(call) || call.signature.count == 0) continue;
        const bool in_one_buffer = gpu_call.all.all_in_one_buffer;
        call.kernel ? reduce_natively(launch, call, in_one_buffer)
                    : move(launch, call, in_one_buffer);
      }
    });
  }
  for (const Collective& call : gpu_call.calls) {
    if (is_ours(call)) reduce_with_own_kernel(call, scratch);
  }
  gpu_call.turn.reset();
}

void NcclRoute::move(const Launch& launch, const Collective& call, bool in_one_buffer) {
  const GpuStream stream = call.stream;
  if (call.signature.kind == Kind::broadcast) {
    const Block data = call.inputs.empty() ? call.outputs[0] : call.inputs[0];
    return launch.call(&nccl::Library::ncclBroadcast, stream, data.data(), data.data(), data.size(),
                       nccl::kUint8, int{call.signature.root});
  }
  if (call.signature.kind == Kind::all_gather && in_one_buffer) {
    return launch.call(&nccl::Library::ncclAllGather, stream, call.inputs[0].data(),
                       call.outputs[0].data(), call.inputs[0].size(), nccl::kUint8);
  }
  const Block own = block_from(call, group_, group_.me);
  gpu_.copy(own, clip(block_for(call, group_, group_.me), 0, own.size()), stream);
  for (int member = 0; member < group_.size(); ++member) {
    if (member == group_.me) continue;
    launch.send(block_for(call, group_, member), member, stream);
    launch.receive(block_from(call, group_, member), member, stream);
  }
}

void NcclRoute::reduce_natively(const Launch& launch, const Collective& call, bool in_one_buffer) {
  const Native native = *find_native(call);
  const int type = native.type, op = native.op;
  const size_t element = native.element_bytes;
  std::byte* output = call.outputs.empty() ? nullptr : call.outputs[0].data();
  const auto add_reduce = [&](Block input, int root) {
    if (input.empty()) return;
    launch.call(&nccl::Library::ncclReduce, call.stream, input.data(),
                root == group_.me ? output : input.data(), input.size() / element, type, op, root);
  };
  const Block first = call.inputs[0];
  const auto whole = call.signature.kind == Kind::all_reduce ? &nccl::Library::ncclAllReduce
                                                             : &nccl::Library::ncclReduceScatter;
  if (call.signature.kind == Kind::reduce) return add_reduce(first, call.signature.root);
  if (call.signature.kind == Kind::all_reduce || in_one_buffer)
    return launch.call(whole, call.stream, first.data(), output, first.size() / element, type, op);
  for (int member = 0; member < group_.size(); ++member) add_reduce(call.inputs[member], member);
}

// NCCL only moves the bytes. Each element is reduced once, on one member, so all get the same bits.
void NcclRoute::reduce_with_own_kernel(const Collective& call, Block scratch) {
  const Block output = call.outputs.empty() ? Block{} : call.outputs[0];
  if (call.signature.kind == Kind::reduce_scatter)
    return reduce_scatter_blocks(call, call.inputs, output, scratch);
  std::vector<Block> inputs(group_.size());
  if (call.signature.kind == Kind::reduce) {
    inputs[call.signature.root] = call.inputs[0];
    return reduce_scatter_blocks(call, inputs, output, scratch);
  }
  const size_t bytes = round_up(divide_up(output.size(), group_.size()), kCacheLine);
  const auto slice = [&](Block whole, int member) { return clip(whole, member * bytes, bytes); };
  for (int member = 0; member < group_.size(); ++member)
    inputs[member] = slice(call.inputs[0], member);
  reduce_scatter_blocks(call, inputs, slice(output, group_.me), scratch);
  const Launch launch(*comm_);
  launch.group([&] {
    for (int member = 0; member < group_.size(); ++member) {
      if (member == group_.me) continue;
      launch.send(slice(output, group_.me), member, call.stream);
      launch.receive(slice(output, member), member, call.stream);
    }
  });
}

void NcclRoute::reduce_scatter_blocks(const Collective& call, std::span<const Block> inputs,
                                      Block output, Block scratch) {
  const size_t stride = round_down(scratch.size() / group_.size(), kCacheLine);
  const size_t largest = std::ranges::max(inputs, {}, &Block::size).size();
  std::vector<Block> sources(group_.size());
  for (size_t offset = 0; offset < largest; offset += stride) {
    const Block piece = clip(output, offset, stride);
    {
      const Launch launch(*comm_);
      launch.group([&] {
        for (int member = 0; member < group_.size(); ++member) {
          sources[member] = clip(inputs[member], offset, stride);
          if (member == group_.me) continue;
          launch.send(sources[member], member, call.stream);
          sources[member] = scratch.subspan(member * stride, piece.size());
          launch.receive(sources[member], member, call.stream);
        }
      });
    }
    reducer_.reduce(call, sources, piece);
  }
}

void NcclRoute::check() {
  if (flush_until_.load() == kNever) comm_->ready();
}

bool NcclRoute::flush() {
  // What NCCL still has to send goes in moments. It may take longer only by waiting for the others
  // to finalize too, and closing is no barrier.
  if (flush_until_.load() == kNever) flush_until_ = Clock::now() + 2s, comm_->close();
  return comm_->is_flushed() || Clock::now() > flush_until_.load();
}

void NcclRoute::retire(std::function<bool()> is_idle) {
  if (scratch_) gpu_.retire(std::move(scratch_), std::move(is_idle));
  if (scratch_of_graphs_) gpu_.retire(std::move(scratch_of_graphs_), [] { return false; });
}

}  // namespace mesh
