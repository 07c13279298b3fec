#include "p2p/direct_copy.h"

#include <algorithm>
#include <system_error>

#include "p2p/peer.h"
#include "transport/shm/shm_connection.h"

namespace mesh {
namespace {

// There are at least two chunks, so that each side can take one.
struct Chunks {
  Chunks(uint64_t total, const Tuning& tuning)
      : bytes(std::min(tuning.chunk_bytes, round_up(total / 2 + 1, kCacheLine))),
        count(divide_up(total, bytes)) {}

  uint64_t bytes;
  uint64_t count;
};

// Reads the bytes that follow those already received. Returns 0 or an errno.
int read_piece(Arrival& arrival, Block piece) {
  ShmConnection& sender = *arrival.peer->connection->local();
  const ReadyToSend& announced = arrival.rendezvous;
  if (announced.gathered == 0) return sender.read(announced.source, arrival.received, piece);
  // After a withdrawal the list may be garbage. That can only spoil a message that is discarded.
  GatherList& buffers = arrival.senders_buffers;
  if (buffers.count() == 0) {
    buffers = GatherList(announced.gathered);
    if (const int code = sender.read(announced.source, 0, buffers.table())) return code;
  }
  return buffers.for_each(arrival.received, piece.size(), [&](size_t offset, Block there) {
    return sender.read({reinterpret_cast<uintptr_t>(there.data())}, 0,
                       piece.subspan(offset - arrival.received, there.size()));
  });
}

}  // namespace

Pull pull_chunk(Arrival& arrival, const Tuning& tuning) {
  CopyState& state = arrival.copy_state();
  const Chunks chunks(arrival.bytes, tuning);
  if (state.outcome.load(std::memory_order_acquire) != CopyState::open) return Pull::withdrawn;

  if (!arrival.all_claimed) {
    if (state.claimed.fetch_add(1, std::memory_order_relaxed) < chunks.count) {
      const Block piece = clip(arrival.target, arrival.received, chunks.bytes);
      arrival.copy_error = read_piece(arrival, piece);
      arrival.received += piece.size();
      ++arrival.chunks_pulled;
      if (arrival.copy_error == 0) return Pull::moved;
      // We claim the rest, so that the sender stops writing before we give up.
      const uint64_t claimed = state.claimed.fetch_add(chunks.count, std::memory_order_relaxed);
      arrival.chunks_pulled += chunks.count - std::min(claimed, chunks.count);
    }
    arrival.all_claimed = true;
  }
  // This load is an acquire, so that the sender's chunks are in our buffer.
  if (arrival.chunks_pulled + state.pushed.load(std::memory_order_acquire) < chunks.count ||
      arrival.copy_error == ESRCH)
    return Pull::waiting;
  if (arrival.copy_error != 0) {
    // A sender that has withdrawn may have freed its buffer, which is no fault of this receive.
    const bool is_open = state.outcome.load(std::memory_order_acquire) == CopyState::open;
    return is_open ? Pull::failed : Pull::withdrawn;
  }
  // This is a release, so that our reads are over before the sender can reuse its buffer.
  auto expected = CopyState::open;
  if (!state.outcome.compare_exchange_strong(expected, CopyState::taken, std::memory_order_acq_rel))
    return Pull::withdrawn;
  arrival.received = arrival.bytes;
  return Pull::complete;
}

std::optional<int> push_chunk(ShmConnection& connection, CopyState& state, const Request& send,
                              const Location& target, uint64_t& pushed, const Tuning& tuning) {
  const Chunks chunks(send.bytes(), tuning);
  // The claim only divides the work, so it can be relaxed. The receiver waits for each such chunk.
  if (state.claimed.fetch_add(1, std::memory_order_relaxed) >= chunks.count) return std::nullopt;
  const size_t offset = (chunks.count - ++pushed) * chunks.bytes;
  const size_t bytes = std::min(chunks.bytes, send.bytes() - offset);
  const auto write = [&](size_t at, Block part) { return connection.write(target, at, part); };
  const int code = send.gathered ? send.gathered->for_each(offset, bytes, write)
                                 : write(offset, send.data.subspan(offset, bytes));
  if (code == 0) state.pushed.fetch_add(1, std::memory_order_release);
  return code;
}

Error direct_copy_error(int peer, int code) {
  return Error(Failure::other,
               concat("could not copy from the memory of rank ", peer, ": ",
                      std::generic_category().message(code),
                      ". If this process may not do that, set MESH_DIRECT_COPY=0"),
               peer);
}

}  // namespace mesh
