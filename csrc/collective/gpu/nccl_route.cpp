#include "collective/gpu/nccl_route.h"

namespace mesh {
NcclRoute::NcclRoute(Gpu& gpu, const GpuReducer& reducer, LaunchOrder& order, GpuCall& gpu_call)
    : gpu_(gpu), reducer_(reducer), order_(order), group_(gpu_call.group) {
  nccl::UniqueId id{};
  gpu_call.together([&] {
    nccl::library();
    if (group_.me == 0) id = NcclComm::make_id();
  });
  id = gpu_call.share(id)[0];
  gpu_call.caller.release();
  comm_.emplace(gpu, id, group_.size(), group_.me);
  gpu_call.poll_until([&] { return comm_->ready(); });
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

void NcclRoute::run(GpuCall& gpu_call) {
  const Collective& call = gpu_call.call;
  const auto native = call.kernel ? find_native(call) : std::nullopt;
  if (call.kernel && !native && !scratch_) {
    const size_t bytes = std::max<size_t>(gpu_call.control.settings().tuning.gpu_stage_bytes,
                                          group_.size() * kCacheLine);
    std::shared_ptr<DeviceMemory> scratch;
    gpu_call.together([&] { scratch = std::make_shared<DeviceMemory>(gpu_, bytes); });
    scratch_ = std::move(scratch);
  }

  LaunchOrder::Turn turn(order_);
  uint64_t highest = 0;
  // Members whose blocks lie differently must still make the same NCCL call.
  equal_parts_ = call.in_one_buffer;
  if (gpu_call.control.settings().agree_between_hosts) {
    Signature own = call.signature;
    own.digest = turn.number();
    own.flags = equal_parts_;
    for (const Signature& theirs : gpu_call.gather(own)) {
      highest = std::max(highest, theirs.digest);
      equal_parts_ &= theirs.flags != 0;
    }
  }
  turn.settle(highest);
  gpu_call.poll_until([&] { return turn.has_come(); });
  !call.kernel ? move(gpu_call)
  : native     ? reduce_natively(gpu_call, *native)
               : reduce_with_own_kernel(gpu_call);
}

void NcclRoute::launch(GpuCall& gpu_call, FunctionRef<void> operations) try {
  comm_->issue(operations);
  gpu_call.poll_until([&] { return comm_->ready(); });
} catch (...) {
  comm_->abort();  // Or NCCL would go on to launch, after the call has ended.
  throw;
}

void NcclRoute::move(GpuCall& gpu_call) {
  const Collective& call = gpu_call.call;
  const GpuStream stream = call.stream;
  if (call.signature.kind == Kind::broadcast) {
    const Block data = call.inputs.empty() ? call.outputs[0] : call.inputs[0];
    return launch(gpu_call, [&] {
      comm_->add(&nccl::Library::ncclBroadcast, stream, data.data(), data.data(), data.size(),
                 nccl::kUint8, int{call.signature.root});
    });
  }
  if (call.signature.kind == Kind::all_gather && equal_parts_) {
    return launch(gpu_call, [&] {
      comm_->add(&nccl::Library::ncclAllGather, stream, call.inputs[0].data(),
                 call.outputs[0].data(), call.inputs[0].size(), nccl::kUint8);
    });
  }
  const Block own = block_from(call, group_, group_.me);
  gpu_.copy(own, clip(block_for(call, group_, group_.me), 0, own.size()), stream);
  launch(gpu_call, [&] {
    for (int member = 0; member < group_.size(); ++member) {
      if (member == group_.me) continue;
      comm_->add_send(block_for(call, group_, member), member, stream);
      comm_->add_receive(block_from(call, group_, member), member, stream);
    }
  });
}

void NcclRoute::reduce_natively(GpuCall& gpu_call, Native native) {
  const Collective& call = gpu_call.call;
  const int type = native.type, op = native.op;
  const size_t element = native.element_bytes;
  std::byte* output = call.outputs.empty() ? nullptr : call.outputs[0].data();
  const auto add_reduce = [&](Block input, int root) {
    if (input.empty()) return;
    comm_->add(&nccl::Library::ncclReduce, call.stream, input.data(),
               root == group_.me ? output : input.data(), input.size() / element, type, op, root);
  };
  const Block first = call.inputs[0];
  const auto whole = call.signature.kind == Kind::all_reduce ? &nccl::Library::ncclAllReduce
                                                             : &nccl::Library::ncclReduceScatter;
  launch(gpu_call, [&] {
    if (call.signature.kind == Kind::reduce) return add_reduce(first, call.signature.root);
    if (call.signature.kind == Kind::all_reduce || equal_parts_)
      return comm_->add(whole, call.stream, first.data(), output, first.size() / element, type, op);
    for (int member = 0; member < group_.size(); ++member) add_reduce(call.inputs[member], member);
  });
}

// NCCL only moves the bytes. Each element is reduced once, on one member, so all get the same bits.
void NcclRoute::reduce_with_own_kernel(GpuCall& gpu_call) {
  const Collective& call = gpu_call.call;
  const Block output = call.outputs.empty() ? Block{} : call.outputs[0];
  if (call.signature.kind == Kind::reduce_scatter)
    return reduce_scatter_blocks(gpu_call, call.inputs, output);
  std::vector<Block> inputs(group_.size());
  if (call.signature.kind == Kind::reduce) {
    inputs[call.signature.root] = call.inputs[0];
    return reduce_scatter_blocks(gpu_call, inputs, output);
  }
  const size_t bytes = round_up(divide_up(output.size(), group_.size()), kCacheLine);
  const auto slice = [&](Block whole, int member) { return clip(whole, member * bytes, bytes); };
  for (int member = 0; member < group_.size(); ++member)
    inputs[member] = slice(call.inputs[0], member);
  reduce_scatter_blocks(gpu_call, inputs, slice(output, group_.me));
  launch(gpu_call, [&] {
    for (int member = 0; member < group_.size(); ++member) {
      if (member == group_.me) continue;
      comm_->add_send(slice(output, group_.me), member, call.stream);
      comm_->add_receive(slice(output, member), member, call.stream);
    }
  });
}

void NcclRoute::reduce_scatter_blocks(GpuCall& gpu_call, std::span<const Block> inputs,
                                      Block output) {
  const size_t stride = round_down(scratch_->block().size() / group_.size(), kCacheLine);
  const size_t largest = std::ranges::max(inputs, {}, &Block::size).size();
  std::vector<Block> sources(group_.size());
  for (size_t offset = 0; offset < largest; offset += stride) {
    const Block piece = clip(output, offset, stride);
    launch(gpu_call, [&] {
      for (int member = 0; member < group_.size(); ++member) {
        sources[member] = clip(inputs[member], offset, stride);
        if (member == group_.me) continue;
        comm_->add_send(sources[member], member, gpu_call.call.stream);
        sources[member] = scratch_->block().subspan(member * stride, piece.size());
        comm_->add_receive(sources[member], member, gpu_call.call.stream);
      }
    });
    reducer_.reduce(gpu_call.call, sources, piece);
  }
}

bool NcclRoute::is_flushed() try {
  // What NCCL still has to send goes in moments. It may take longer only by waiting for the others
  // to finalize too, and closing is no barrier.
  if (flush_until_ == kNever) flush_until_ = Clock::now() + 2s, comm_->finalize();
  return comm_->ready() || Clock::now() > flush_until_;
} catch (const Error&) {
  return true;
}

void NcclRoute::retire(std::function<bool()> is_idle) {
  if (scratch_) gpu_.retire(std::move(scratch_), std::move(is_idle));
}

}  // namespace mesh
