#include "collective/network/rabenseifner.h"

#include "collective/network/bruck.h"
#include "collective/network/pipeline.h"
#include "collective/network/recursive_halving.h"

namespace mesh {
namespace {

class ChunkInFlight {
 public:
  ChunkInFlight(Network& network, const StepReducer& reducer)
      : segments_{std::vector<Block>(network.hosts.count()), true},
        halving_(network, reducer),
        bruck_(network) {}

  void begin(Block chunk, size_t slice, Block incoming) {
    for (size_t host = 0; host < segments_.blocks.size(); ++host)
      segments_.blocks[host] = clip(chunk, host * slice, slice);
    is_reduced_ = false;
    halving_.begin(segments_, segments_, incoming);
  }

  bool advance() {
    if (is_reduced_) return bruck_.advance();
    is_reduced_ = !halving_.advance();
    if (is_reduced_) bruck_.begin(segments_);
    return true;
  }

 private:
  Segments segments_;
  RecursiveHalving halving_;
  BruckAllGather bruck_;
  bool is_reduced_ = false;
};

// Between two hosts this moves as much as two steps of half would.
void swap_and_reduce(Network& network, const StepReducer& reducer, Block data) {
  const int own = network.hosts.own, partner = network.hosts.leader_rank(1 - own);
  const Block incoming = network.scratch.take(data.size());
  Transfers transfers(network.call, kLeaderTag);
  transfers.receive(partner, incoming);
  transfers.send(partner, data);
  transfers.finish();
  std::array<const std::byte*, 2> sources{incoming.data(), incoming.data()};
  sources[own] = data.data();
  reducer(sources, data, true);
}

}  // namespace

void rabenseifner_all_reduce(Network& network, const StepReducer& reducer, Block data) {
  if (network.selector.swaps_whole(data.size())) return swap_and_reduce(network, reducer, data);
  const size_t hosts = network.hosts.count();
  const size_t chunks = divide_up(data.size(), network.selector.all_reduce_chunk_bytes());
  const size_t slice = round_up(divide_up(data.size(), chunks * hosts), kCacheLine);
  const size_t chunk_bytes = hosts * slice, incoming_bytes = hosts / 2 * slice;
  const Block scratch = network.scratch.take(kChunksInFlight * incoming_bytes);
  std::array<ChunkInFlight, kChunksInFlight> slots{{{network, reducer}, {network, reducer}}};
  const auto begin = [&](size_t slot, size_t chunk) {
    slots[slot].begin(clip(data, chunk * chunk_bytes, chunk_bytes), slice,
                      scratch.subspan(slot * incoming_bytes, incoming_bytes));
  };
  run_pipeline(divide_up(data.size(), chunk_bytes), begin,
               [&](size_t slot) { return slots[slot].advance(); });
}

}  // namespace mesh
