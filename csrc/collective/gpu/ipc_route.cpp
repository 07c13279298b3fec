#include "collective/gpu/ipc_route.h"

namespace mesh {
namespace {

constexpr int kFilledRound = 0, kFinishedRound = 1;

}  // namespace

IpcRoute::IpcRoute(Gpu& gpu, const GpuReducer& reducer, GpuCall& gpu_call)
    : gpu_(gpu),
      reducer_(reducer),
      group_(gpu_call.group),
      capacity_(std::max<size_t>(gpu_call.control.settings().tuning.gpu_stage_bytes,
                                 group_.size() * kCacheLine)),
      peers_(group_.size()),
      others_(group_.size()) {
  PeerTable& table = gpu_call.control.progress().peers();
  // The members have met in the workspace, so they are connected.
  for (int member = 0; member < group_.size(); ++member) {
    if (member != group_.me) peers_[member] = table.find_local(group_.ranks[member]);
  }
  try {
    gpu_call.together([&] {
      own_ = std::make_shared<OwnStaging>(gpu, *table.endpoint().arena(), 2 * capacity_, peers_);
    });
    const std::vector<uint64_t> addresses = gpu_call.share(own_->address());
    gpu_call.together([&] {
      for (int member = 0; member < group_.size(); ++member) {
        if (member == group_.me) continue;
        others_[member] = std::make_shared<PeerStaging>(
            gpu, peers_[member], group_.ranks[member], addresses[member], 2 * capacity_, group_.me);
      }
    });
  } catch (...) {
    retire([] { return true; });
    throw;
  }
}

Block IpcRoute::buffer(const Staging& staging) const {
  return staging.block().subspan(round_ % 2 * capacity_, capacity_);
}

void IpcRoute::run(GpuCall& gpu_call) {
  const Collective& call = gpu_call.call;
  const Kind kind = call.signature.kind;
  const int me = group_.me;
  // Then a buffer has a lane for each reader.
  const bool personal =
      kind == Kind::scatter || kind == Kind::all_to_all || kind == Kind::reduce_scatter;
  const size_t stride = personal ? round_down(capacity_ / group_.size(), kCacheLine) : capacity_;
  std::vector<Block> sources(group_.size());

  for (size_t offset = 0; offset < gpu_call.largest_block; offset += stride) {
    ++round_;
    for (int index = 0; index < std::ssize(call.inputs); ++index) {
      if (personal && index == me) continue;
      gpu_.copy(buffer(*own_).subspan(index * stride), clip(call.inputs[index], offset, stride),
                call.stream);
    }
    own_->set_on(call.stream, kFilledRound, round_);
    gpu_call.gather(call.signature);

    for (int member = 0; member < group_.size(); ++member) {
      if (member == me) {
        sources[me] =
            call.inputs.empty() ? Block{} : clip(call.inputs[personal ? me : 0], offset, stride);
        continue;
      }
      // Also where there is nothing to read: this is what frees our other buffer.
      others_[member]->await_on(call.stream, kFilledRound, round_);
      sources[member] = buffer(*others_[member]).subspan(personal ? me * stride : 0, stride);
    }
    if (call.kernel) {
      if (!call.outputs.empty())
        reducer_.reduce(call, sources, clip(call.outputs[0], offset, stride));
      continue;
    }
    for (int member = 0; member < group_.size(); ++member) {
      const Block piece = clip(block_from(call, group_, member), offset, stride);
      gpu_.copy(piece, clip(sources[member], 0, piece.size()), call.stream);
    }
  }
  own_->set_on(call.stream, kFinishedRound, round_);
}

bool IpcRoute::is_flushed() {
  for (int member = 0; member < group_.size(); ++member) {
    if (member != group_.me && !others_[member]->has_reached(kFinishedRound, round_) &&
        peers_[member]->state() == PeerState::alive)
      return false;
  }
  return true;
}

void IpcRoute::retire(std::function<bool()> is_idle) {
  for (auto& other : others_) {
    if (other) gpu_.retire(std::move(other), is_idle);
  }
  if (OwnStaging* own = own_.get())
    gpu_.retire(std::move(own_), [own, is_idle] { return own->close() && is_idle(); });
}

void IpcRoute::check() {
  for (int member = 0; member < group_.size(); ++member) {
    if (member != group_.me && others_[member]->control().cut_short.load())
      throw Error(Failure::other, concat("rank ", group_.ranks[member], " stopped waiting"),
                  group_.ranks[member]);
  }
}

void IpcRoute::cut_short() {
  // First, since the counters release the other members' streams too.
  own_->control().cut_short.store(true);
  for (const auto& other : others_) {
    if (other && !other->has_reached(kFilledRound, round_)) other->set_now(kFilledRound, round_);
  }
}

}  // namespace mesh
