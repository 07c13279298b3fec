#include "device/nccl/nccl_pipe.h"

#include <algorithm>

#include "p2p/outbox.h"

namespace mesh {
namespace {

constexpr size_t kNcclSlots = 4;
constexpr int kSender = 0, kReceiver = 1;  // Their ranks in a communicator.

// The tags of `pipe` frames. The receiver says all but `kSettled`.
enum Said { kUniqueId, kProposal, kSettled, kTaken };

}  // namespace

struct NcclPipe::Slots {
  Slots(Gpu& gpu, size_t piece_bytes)
      : gpu(gpu),
        piece_bytes(piece_bytes),
        memory(gpu, kNcclSlots * piece_bytes),
        stream(gpu.new_stream()) {
    for (size_t i = 0; i < 2 * kNcclSlots; ++i) events.emplace_back(gpu);
  }
  ~Slots() { gpu.attempt(&cu::Driver::cuStreamDestroy, stream); }

  Block of(uint64_t piece, size_t bytes) const {
    return memory.block().subspan(piece % kNcclSlots * piece_bytes, bytes);
  }
  // The latest copy between the slot and a tensor, and NCCL's latest use of the slot.
  GpuEvent& copied(uint64_t piece) { return events[piece % kNcclSlots]; }
  GpuEvent& moved(uint64_t piece) { return events[kNcclSlots + piece % kNcclSlots]; }

  Gpu& gpu;
  const size_t piece_bytes;
  const DeviceMemory memory;
  const GpuStream stream;
  std::deque<GpuEvent> events;
};

NcclPipe::~NcclPipe() {
  for (const auto& slots : {out_.slots, in_.slots}) {
    if (slots)
      gpu_.retire(slots, [kept = slots.get()] {
        return std::ranges::all_of(kept->events, &GpuEvent::over);
      });
  }
}

uint64_t NcclPipe::open() {
  nccl::library();
  if (!out_.slots) out_.slots = std::make_shared<Slots>(gpu_, piece_bytes_);
  return 0;
}

void NcclPipe::connect(uint64_t) {
  if (in_.comm) return;
  const nccl::UniqueId id = NcclComm::make_id();
  if (!in_.slots) in_.slots = std::make_shared<Slots>(gpu_, piece_bytes_);
  in_.comm.emplace(gpu_, id, 2, kReceiver);
  outbox_.notify({.kind = FrameKind::pipe, .tag = kUniqueId}, &id, sizeof id);
}

void NcclPipe::tell(int what, uint64_t number) {
  outbox_.notify({.kind = FrameKind::pipe, .tag = what, .count = number});
}

bool NcclPipe::try_push(Block piece, GpuStream stream) {
  if (out_.added - out_.left == kNcclSlots) return false;
  gpu_.copy(out_.slots->of(out_.added, piece.size()), piece, stream);
  out_.slots->copied(out_.added++).record(stream);
  out_.unlaunched.emplace_back(piece.size());
  return true;
}

void NcclPipe::expect(size_t bytes) {
  if (!in_.comm) throw ProtocolError("a piece came that nobody asked for");
  in_.unlaunched.emplace_back(bytes);
  ++in_.added;
}

bool NcclPipe::has_arrived() {
  if (in_.left == in_.launched || !in_.slots->moved(in_.left).done()) return false;
  in_.comm->ready();  // NCCL's kernels also end when it fails.
  return true;
}

void NcclPipe::pop(Block to, GpuStream stream) {
  if (!to.empty()) {
    gpu_.copy(to, in_.slots->of(in_.left, to.size()), stream);
    in_.slots->copied(in_.left).record(stream);
  }
  tell(kTaken, ++in_.left);
}

void NcclPipe::on_frame(const Frame& frame) {
  const auto first_unsettled = [](Direction& direction) {
    return std::ranges::find_if(direction.unlaunched, [](const Piece& piece) {
      return !piece.turn || !piece.turn->is_settled();
    });
  };
  const int said = frame.header.tag;
  if (said == kUniqueId && out_.slots && !out_.comm && frame.bytes == sizeof(nccl::UniqueId)) {
    std::memcpy(&out_id_.emplace(), frame.payload, frame.bytes);
  } else if (const auto sent = first_unsettled(out_);
             said == kProposal && sent != out_.unlaunched.end()) {
    sent->turn.emplace(order_).settle(frame.header.count);
    tell(kSettled, sent->turn->number());
  } else if (const auto due = first_unsettled(in_);
             said == kSettled && due != in_.unlaunched.end() && due->turn) {
    due->turn->settle(frame.header.count);
  } else if (said == kTaken) {
    taken_ = frame.header.count;
  } else {
    throw ProtocolError("a frame does not fit its pipe");
  }
}

bool NcclPipe::progress() {
  if (out_id_) out_.comm.emplace(gpu_, *std::exchange(out_id_, {}), 2, kSender);
  bool moved = propose();
  moved |= launch(out_);
  moved |= launch(in_);
  for (; out_.left != out_.launched && out_.slots->moved(out_.left).done(); moved = true)
    ++out_.left;
  for (Direction* direction : {&out_, &in_}) {
    if (direction->left != direction->launched) direction->comm->ready();
  }
  return moved;
}

// A turn holds up the rank's other launches, so it is taken only when nothing else is missing.
bool NcclPipe::propose() {
  uint64_t number = in_.launched;
  for (Piece& piece : in_.unlaunched) {
    if (!piece.turn) {
      if (number - in_.left >= kNcclSlots || (number == 0 && !in_.comm->ready())) return false;
      tell(kProposal, piece.turn.emplace(order_).number());
      return true;
    }
    ++number;
  }
  return false;
}

bool NcclPipe::launch(Direction& direction) {
  if (direction.unlaunched.empty() || !direction.comm) return false;
  Piece& piece = direction.unlaunched.front();
  if (!direction.comm->ready() || !piece.turn || !piece.turn->has_come()) return false;
  Slots& slots = *direction.slots;
  if (std::exchange(piece.issued, true)) {
    slots.moved(direction.launched++).record(slots.stream);
    direction.unlaunched.pop_front();
    return true;
  }
  slots.copied(direction.launched).hold_up(slots.stream);
  const Block data = slots.of(direction.launched, piece.bytes);
  direction.comm->issue([&] {
    &direction == &out_ ? out_.comm->add_send(data, kReceiver, slots.stream)
                        : in_.comm->add_receive(data, kSender, slots.stream);
  });
  return true;
}

// Until NCCL has finished: if the peer died, somebody must be there to abort it.
bool NcclPipe::busy() const { return out_id_ || out_.left != out_.added || in_.left != in_.added; }

}  // namespace mesh
