#include "collective/gpu/ipc_route.h"

namespace mesh {
namespace {

constexpr int kFilled = 0, kFinishedRound = 1;

// Set once the owner of the counters has let streams go on without their data.
std::atomic<bool>& has_cut_short(const StreamCounters& counters) {
  return counters.beside<std::atomic<bool>>();
}

// Then a buffer has a lane for each reader.
bool is_personal(const Collective& call) {
  const Kind kind = call.signature.kind;
  return kind == Kind::scatter || kind == Kind::all_to_all || kind == Kind::reduce_scatter;
}

struct StagingAddresses {
  uint64_t memory, counters;
};

}  // namespace

struct IpcRoute::Other {
  Other(Gpu& gpu, const std::shared_ptr<ShmConnection>& peer, int rank, StagingAddresses at, int me)
      : staging(gpu, peer, rank, at.memory, me), counters(gpu, peer, at.counters) {}

  const PeerStaging staging;
  const StreamCounters counters;
  std::atomic<uint32_t> awaited_fill{0};
};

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
    StagingAddresses own{};
    gpu_call.together([&] {
      own_ = std::make_shared<OwnStaging>(gpu, *table.endpoint().arena(), 2 * capacity_);
      counters_ = std::make_shared<StreamCounters>(gpu, *table.endpoint().arena());
      own = {own_->share(), counters_->address()};
    });
    const std::vector<StagingAddresses> addresses = gpu_call.share(own);
    gpu_call.together([&] {
      for (int member = 0; member < group_.size(); ++member) {
        if (member == group_.me) continue;
        others_[member] = std::make_shared<Other>(gpu, peers_[member], group_.ranks[member],
                                                  addresses[member], group_.me);
      }
    });
  } catch (...) {
    retire([] { return true; });
    throw;
  }
}

size_t IpcRoute::stride_of(const Collective& call) const {
  return is_personal(call) ? round_down(capacity_ / group_.size(), kCacheLine) : capacity_;
}

Block IpcRoute::buffer(Block staging, uint32_t round) const {
  return staging.subspan(round % 2 * capacity_, capacity_);
}

void IpcRoute::prepare(GpuCall& gpu_call) {
  if (!gpu_call.own.any_captures) fill(gpu_call, gpu_call.calls.front(), 0);
}

void IpcRoute::run(GpuCall& gpu_call) {
  for (const Collective& call : gpu_call.calls) {
    const size_t bytes =
        call.signature.kind == Kind::all_to_all ? gpu_call.largest_block : call.signature.bytes();
    for (size_t offset = 0; offset < bytes; offset += stride_of(call)) {
      if (!gpu_call.is_prepared || &call != &gpu_call.calls.front() || offset != 0) {
        fill(gpu_call, call, offset);
        gpu_call.rendezvous();
      }
      read(gpu_call, call, offset);
    }
  }
  counters_->set_on(gpu_call.stream, kFinishedRound, round_);
}

void IpcRoute::fill(GpuCall& gpu_call, const Collective& call, size_t offset) {
  const size_t stride = stride_of(call);
  for (int index = 0; index < std::ssize(call.inputs); ++index) {
    if (is_personal(call) && index == group_.me) continue;
    gpu_.copy(buffer(own_->block(), round_ + 1).subspan(index * stride),
              clip(call.inputs[index], offset, stride), call.stream);
  }
  counters_->set_on(call.stream, kFilled, gpu_call.own.fill = ++fills_);
}

void IpcRoute::read(GpuCall& gpu_call, const Collective& call, size_t offset) {
  const size_t stride = stride_of(call);
  const int lane = is_personal(call) ? group_.me : 0;
  std::vector<Block> sources(group_.size());
  ++round_;
  for (int member = 0; member < group_.size(); ++member) {
    if (member == group_.me) {
      if (!call.inputs.empty()) sources[member] = clip(call.inputs[lane], offset, stride);
      continue;
    }
    // Also where there is nothing to read: this is what frees our other buffer.
    Other& other = *others_[member];
    other.awaited_fill = gpu_call.posted_by(member).fill;
    other.counters.await_on(call.stream, kFilled, other.awaited_fill);
    sources[member] = buffer(other.staging.block(), round_).subspan(lane * stride, stride);
  }
  if (call.kernel) {
    if (!call.outputs.empty())
      reducer_.reduce(call, sources, clip(call.outputs[0], offset, stride));
    return;
  }
  for (int member = 0; member < group_.size(); ++member) {
    const Block piece = clip(block_from(call, group_, member), offset, stride);
    gpu_.copy(piece, clip(sources[member], 0, piece.size()), call.stream);
  }
}

bool IpcRoute::flush() {
  for (int member = 0; member < group_.size(); ++member) {
    if (member != group_.me && !others_[member]->counters.has_reached(kFinishedRound, round_) &&
        peers_[member]->state() == PeerState::alive)
      return false;
  }
  return true;
}

void IpcRoute::retire(std::function<bool()> is_idle) {
  for (auto& other : others_) {
    if (other) gpu_.retire(std::move(other), is_idle);
  }
  if (OwnStaging* own = own_.get()) {
    // The other members use the counters for as long as they have the memory open.
    gpu_.retire(std::move(own_), [own, is_idle, readers = peers_, counters = std::move(counters_)] {
      return own->close(readers) && is_idle();
    });
  }
}

void IpcRoute::check() {
  for (int member = 0; member < group_.size(); ++member) {
    if (member != group_.me && has_cut_short(others_[member]->counters).load())
      throw Error(Failure::other, concat("rank ", group_.ranks[member], " stopped waiting"),
                  group_.ranks[member]);
  }
}

void IpcRoute::mark_void() { has_cut_short(*counters_).store(true); }

void IpcRoute::cut_short(Duration) {
  for (const auto& other : others_) {
    if (other && !other->counters.has_reached(kFilled, other->awaited_fill))
      other->counters.set_now(kFilled, other->awaited_fill);
  }
}

}  // namespace mesh
