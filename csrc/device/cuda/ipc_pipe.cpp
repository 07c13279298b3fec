#include "device/cuda/ipc_pipe.h"

namespace mesh {
namespace {

// Each piece in flight has a counter of its own for being written, and one for being read, since
// the copies of different pieces may be on different streams.
constexpr int kIpcSlots = StagingPool::kPiecesInFlight;
constexpr int kWritten = 0, kRead = kIpcSlots;
static_assert(2 * kIpcSlots <= StreamCounters::kCounters);

// The sender writes this beside the counters, before the frame that announces a piece.
struct PieceDirectory {
  uint64_t reader;
  uint64_t first_segment;
  struct Place {
    uint64_t segment, offset;
  } places[kIpcSlots];
};

int counter_of(int kind, uint64_t piece) { return kind + static_cast<int>(piece % kIpcSlots); }
uint32_t lap_of(uint64_t piece) { return static_cast<uint32_t>(piece / kIpcSlots + 1); }

bool has_passed(const StreamCounters& counters, int kind, uint64_t piece) {
  return counters.has_reached(counter_of(kind, piece), lap_of(piece));
}

bool all_have_passed(const StreamCounters& counters, int kind, uint64_t pieces) {
  for (uint64_t back = 1; back <= kIpcSlots && back <= pieces; ++back) {
    if (!has_passed(counters, kind, pieces - back)) return false;
  }
  return true;
}

}  // namespace

struct IpcPipe::Incoming {
  Incoming(Gpu& gpu, const std::shared_ptr<ShmConnection>& sender, uint64_t address)
      : counters(gpu, sender, address) {}

  const StreamCounters counters;
  std::map<uint64_t, PeerStaging> segments;
};

IpcPipe::~IpcPipe() {
  if (in_) {
    gpu_.retire(in_,
                [in = in_.get(), n = popped_] { return all_have_passed(in->counters, kRead, n); });
  }
  if (!out_) return;
  // The receiver's streams write to the page too, so it must not be used for anything else yet.
  gpu_.retire(out_, [out = out_.get(), n = pushed_, peer = peer_] {
    return all_have_passed(*out, peer->process_exists() ? kRead : kWritten, n);
  });
}

uint64_t IpcPipe::open() {
  if (!out_) {
    const uint64_t first_segment = pool_.first_segment().share();
    out_ = std::make_shared<StreamCounters>(gpu_, arena_);
    out_->beside<PieceDirectory>() = {pool_.add_reader(peer_), first_segment, {}};
  }
  return out_->address();
}

void IpcPipe::connect(uint64_t address) {
  if (in_) return;
  auto incoming = std::make_shared<Incoming>(gpu_, peer_, address);
  try {
    open_segment(*incoming, incoming->counters.beside<PieceDirectory>().first_segment);
  } catch (const Error&) {
    gpu_.retire(std::move(incoming), [] { return true; });
    throw;
  }
  in_ = std::move(incoming);
}

Block IpcPipe::open_segment(Incoming& incoming, uint64_t address) {
  const uint64_t reader = incoming.counters.beside<PieceDirectory>().reader;
  return incoming.segments.try_emplace(address, gpu_, peer_, peer_rank_, address, reader)
      .first->second.block();
}

bool IpcPipe::try_push(Block piece, GpuStream stream) {
  if (pushed_ >= kIpcSlots && !has_passed(*out_, kRead, pushed_ - kIpcSlots)) return false;
  const auto slot = pool_.try_take(this, piece.size(), [out = out_, peer = peer_, n = pushed_] {
    // A receiver that has left may still have its copy enqueued, as long as its process lives.
    return has_passed(*out, kRead, n) || (peer->state() != PeerState::alive &&
                                          has_passed(*out, kWritten, n) && !peer->process_exists());
  });
  if (!slot) return false;
  out_->beside<PieceDirectory>().places[pushed_ % kIpcSlots] = {slot->segment->share(),
                                                                slot->offset};
  gpu_.copy(slot->block, piece, stream);
  out_->set_on(stream, counter_of(kWritten, pushed_), lap_of(pushed_));
  ++pushed_;
  return true;
}

void IpcPipe::expect(size_t) {
  if (!in_) throw ProtocolError("a piece came that nobody asked for");
}

bool IpcPipe::has_arrived() { return has_passed(in_->counters, kWritten, popped_); }

void IpcPipe::pop(Block to, GpuStream stream) {
  if (to.empty()) {
    in_->counters.set_now(counter_of(kRead, popped_), lap_of(popped_));
  } else {
    const auto place = in_->counters.beside<PieceDirectory>().places[popped_ % kIpcSlots];
    const Block from = clip(open_segment(*in_, place.segment), place.offset, to.size());
    if (from.size() != to.size()) fail(Failure::other, "a piece lies outside its staging memory");
    gpu_.copy(to, from, stream);
    in_->counters.set_on(stream, counter_of(kRead, popped_), lap_of(popped_));
  }
  ++popped_;
}

bool IpcPipe::flushed() { return !out_ || all_have_passed(*out_, kRead, pushed_); }

}  // namespace mesh
