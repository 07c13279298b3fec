#include "device/nccl/nccl_pipe.h"

#include <algorithm>

#include "p2p/outbox.h"

namespace mesh {
namespace {

constexpr int kSender = 0, kReceiver = 1;  // Their ranks in a communicator.

// The tags of `pipe` frames. The sender says `kSettled` and `kSent`, and the receiver the others.
enum Said { kUniqueId, kProposal, kSettled, kSent, kTaken };

}  // namespace

NcclPipe::~NcclPipe() {
  for (Direction* direction : {&out_, &in_}) {
    if (direction->comm && direction->pieces.empty()) direction->comm->close();
  }
}

uint64_t NcclPipe::open() {
  nccl::library();
  pool_.first_segment();
  return 0;
}

void NcclPipe::connect(uint64_t) {
  if (in_.comm) return;
  open();
  order_.enforce_on_device();
  const nccl::UniqueId id = NcclComm::make_id();
  in_.comm.emplace(gpu_, id, 2, kReceiver);
  outbox_.notify({.kind = FrameKind::pipe, .tag = kUniqueId}, &id, sizeof id);
}

void NcclPipe::tell(int what, uint64_t number) {
  outbox_.notify({.kind = FrameKind::pipe, .tag = what, .count = number});
}

bool NcclPipe::take_slot(Direction& direction, Piece& piece) {
  auto used = std::make_shared<GpuEvent>(gpu_);
  const auto slot = pool_.try_take(&direction, piece.bytes,
                                   [used] { return used.use_count() == 1 && used->over(); });
  if (slot) piece.slot = slot->block, piece.used = std::move(used);
  return slot.has_value();
}

bool NcclPipe::try_push(Block data, GpuStream stream) {
  if (out_.pieces.size() == StagingPool::kPiecesInFlight) return false;
  Piece& piece = out_.pieces.emplace_back(data.size());
  if (!take_slot(out_, piece)) return out_.pieces.pop_back(), false;
  gpu_.copy(piece.slot, data, stream);
  piece.used->record(stream);
  return true;
}

void NcclPipe::expect(size_t bytes) {
  if (!in_.comm) throw ProtocolError("a piece came that nobody asked for");
  in_.pieces.emplace_back(bytes);
}

bool NcclPipe::has_moved_oldest(Direction& direction) {
  if (direction.launched == 0) return false;
  const bool has_ended = direction.pieces.front().used->done();
  direction.comm->ready();  // NCCL's kernels also end when it fails.
  return has_ended;
}

uint64_t NcclPipe::drop_oldest(Direction& direction) {
  direction.pieces.pop_front();
  --direction.launched;
  return ++direction.left;
}

bool NcclPipe::has_arrived() { return has_moved_oldest(in_) && confirmed_ > in_.left; }

void NcclPipe::pop(Block to, GpuStream stream) {
  if (const Piece& piece = in_.pieces.front(); !to.empty()) {
    gpu_.copy(to, piece.slot, stream);
    piece.used->record(stream);
  }
  tell(kTaken, drop_oldest(in_));
}

void NcclPipe::on_frame(const Frame& frame) {
  const auto first_unsettled = [](Direction& direction) {
    return std::ranges::find_if(direction.pieces, [](const Piece& piece) {
      return !piece.issued && (!piece.turn || !piece.turn->is_settled());
    });
  };
  const int said = frame.header.tag;
  if (said == kUniqueId && !sends() && frame.bytes == sizeof(nccl::UniqueId)) {
    std::memcpy(&out_id_.emplace(), frame.payload, frame.bytes);
  } else if (const auto sent = first_unsettled(out_);
             said == kProposal && sent != out_.pieces.end()) {
    sent->turn.emplace(order_).settle(frame.header.count);
    tell(kSettled, sent->turn->number());
  } else if (const auto due = first_unsettled(in_);
             said == kSettled && due != in_.pieces.end() && due->turn) {
    due->turn->settle(frame.header.count);
  } else if (said == kSent) {
    confirmed_ = frame.header.count;
  } else if (said == kTaken) {
    taken_ = frame.header.count;
  } else {
    throw ProtocolError("a frame does not fit its pipe");
  }
}

bool NcclPipe::progress() {
  if (out_id_) {
    order_.enforce_on_device();
    out_.comm.emplace(gpu_, *std::exchange(out_id_, {}), 2, kSender);
  }
  bool moved = propose();
  moved |= launch(out_);
  moved |= launch(in_);
  for (; has_moved_oldest(out_); moved = true) tell(kSent, drop_oldest(out_));
  return moved;
}

// A turn holds up the rank's other launches, so it is taken only when nothing else is missing.
bool NcclPipe::propose() {
  const auto next = std::ranges::find(in_.pieces, nullptr, &Piece::used);
  if (next == in_.pieces.end() ||
      size_t(next - in_.pieces.begin()) >= StagingPool::kPiecesInFlight || !in_.comm->ready() ||
      !take_slot(in_, *next))
    return false;
  tell(kProposal, next->turn.emplace(order_).number());
  return true;
}

bool NcclPipe::launch(Direction& direction) {
  if (direction.launched == direction.pieces.size() || !direction.comm) return false;
  Piece& piece = direction.pieces[direction.launched];
  if (!direction.comm->ready() || !piece.turn || !piece.turn->has_come()) return false;
  if (!std::exchange(piece.issued, true)) {
    const bool is_send = &direction == &out_;
    const GpuStream stream =
        gpu_.stream_for(peer_rank_, is_send ? Gpu::Purpose::nccl_send : Gpu::Purpose::nccl_receive);
    const auto calls = [=, slot = piece.slot, used = piece.used](const NcclComm::Launch& launch) {
      used->hold_up(stream);
      is_send ? launch.send(slot, kReceiver, stream) : launch.receive(slot, kSender, stream);
      used->record(stream);
    };
    // NCCL connects the ranks in the first launch, and so waits there for the peer's.
    if (direction.left + direction.launched == 0)
      return direction.comm->launch_in_background(calls), true;
    calls(NcclComm::Launch(*direction.comm));
  }
  piece.turn.reset();
  ++direction.launched;
  return true;
}

// Until NCCL has finished: if the peer died, somebody must be there to abort it.
bool NcclPipe::busy() const { return out_id_ || !out_.pieces.empty() || !in_.pieces.empty(); }

}  // namespace mesh
