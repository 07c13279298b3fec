#include "device/cuda/ipc_pipe.h"

namespace mesh {
namespace {

// Each slot has a counter of the pieces written to it, and one of those read, since the copies of
// different slots may be on different streams.
constexpr int kIpcSlots = StagingControl::kCounters / 2;
constexpr int kWritten = 0, kRead = kIpcSlots;

int counter_of(int kind, uint64_t piece) { return kind + static_cast<int>(piece % kIpcSlots); }
uint32_t lap_of(uint64_t piece) { return static_cast<uint32_t>(piece / kIpcSlots + 1); }

bool has_passed(const Staging& staging, int kind, uint64_t piece) {
  return staging.has_reached(counter_of(kind, piece), lap_of(piece));
}

bool all_have_passed(const Staging& staging, int kind, uint64_t pieces) {
  for (uint64_t back = 1; back <= kIpcSlots && back <= pieces; ++back) {
    if (!has_passed(staging, kind, pieces - back)) return false;
  }
  return true;
}

}  // namespace

IpcPipe::~IpcPipe() {
  if (in_)
    gpu_.retire(in_, [in = in_.get(), n = popped_] { return all_have_passed(*in, kRead, n); });
  if (!out_) return;
  gpu_.retire(out_, [out = out_.get(), n = pushed_] {
    return out->close() && all_have_passed(*out, kWritten, n);
  });
}

uint64_t IpcPipe::open() {
  if (!out_)
    out_ = std::make_shared<OwnStaging>(gpu_, arena_, kIpcSlots * piece_bytes_, std::vector{peer_});
  return out_->address();
}

void IpcPipe::connect(uint64_t address) {
  if (!in_)
    in_ = std::make_shared<PeerStaging>(gpu_, peer_, peer_rank_, address, kIpcSlots * piece_bytes_,
                                        0);
}

Block IpcPipe::slot(const Staging& staging, uint64_t piece) const {
  return staging.block().subspan(piece % kIpcSlots * piece_bytes_, piece_bytes_);
}

bool IpcPipe::try_push(Block piece, GpuStream stream) {
  if (pushed_ >= kIpcSlots && !has_passed(*out_, kRead, pushed_ - kIpcSlots)) return false;
  gpu_.copy(slot(*out_, pushed_), piece, stream);
  out_->set_on(stream, counter_of(kWritten, pushed_), lap_of(pushed_));
  ++pushed_;
  return true;
}

void IpcPipe::expect(size_t) {
  if (!in_) throw ProtocolError("a piece came that nobody asked for");
}

bool IpcPipe::has_arrived() { return has_passed(*in_, kWritten, popped_); }

void IpcPipe::pop(Block to, GpuStream stream) {
  if (to.empty()) {
    in_->set_now(counter_of(kRead, popped_), lap_of(popped_));
  } else {
    gpu_.copy(to, slot(*in_, popped_).first(to.size()), stream);
    in_->set_on(stream, counter_of(kRead, popped_), lap_of(popped_));
  }
  ++popped_;
}

bool IpcPipe::flushed() { return !out_ || all_have_passed(*out_, kRead, pushed_); }

}  // namespace mesh
