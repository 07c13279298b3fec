#include "collective/network/recursive_halving.h"

#include <algorithm>

#include "collective/network/pipeline.h"

namespace mesh {

void RecursiveHalving::begin(const Segments& inputs, const Segments& totals, Block incoming) {
  inputs_ = &inputs;
  totals_ = &totals;
  incoming_ = incoming;
  held_ = hosts_.count();
  reduced_ = 0;
  start_step();
}

std::byte* RecursiveHalving::latest(int distance) const {
  return (distance < reduced_ ? totals_ : inputs_)->blocks[hosts_.at(distance)].data();
}

void RecursiveHalving::start_step() {
  size_t offset = 0;
  inputs_->for_each_message(hosts_, 0, held_ - kept(), [&](int, Block block) {
    transfers_.receive(hosts_.leader_rank(hosts_.at(-kept())),
                       incoming_.subspan(offset, block.size()));
    offset += block.size();
  });
  inputs_->for_each_message(hosts_, kept(), held_, [&](int distance, Block block) {
    transfers_.send(hosts_.leader_rank(hosts_.at(kept())), {latest(distance), block.size()});
  });
  transfers_.start();
}

bool RecursiveHalving::advance() {
  transfers_.finish();
  const int received = held_ - kept();
  const std::byte* theirs = incoming_.data();
  totals_->for_each_message(hosts_, 0, received, [&](int distance, Block total) {
    reducer_(std::array<const std::byte*, 2>{latest(distance), theirs}, total, kept() == 1);
    theirs += total.size();
  });
  reduced_ = std::max(reduced_, received);
  held_ = kept();
  if (held_ > 1) start_step();
  return held_ > 1;
}

void halving_reduce_scatter(Network& network, const Collective& call) {
  const HostMap& hosts = network.hosts;
  const int half = hosts.count() / 2;
  const size_t piece = network.selector.block_piece_bytes(), slot_bytes = 2 * half * piece;
  const Block scratch = network.scratch.take(kChunksInFlight * slot_bytes);
  const StepReducer reducer(call, hosts.count());
  std::array<Segments, kChunksInFlight> inputs, totals;
  std::array<RecursiveHalving, kChunksInFlight> halvings{{{network, reducer}, {network, reducer}}};

  const auto begin = [&](size_t slot, size_t chunk) {
    const Block room = scratch.subspan(slot * slot_bytes, slot_bytes);
    std::vector<Block>&input = inputs[slot].blocks, &total = totals[slot].blocks;
    input.clear();
    for (const Block block : call.inputs) input.push_back(clip(block, chunk * piece, piece));
    total.resize(hosts.count());
    total[hosts.own] = clip(call.outputs[0], chunk * piece, piece);
    for (int distance = 1; distance < half; ++distance) {
      const int host = hosts.at(distance);
      total[host] = room.subspan(distance * piece, input[host].size());
    }
    halvings[slot].begin(inputs[slot], totals[slot], room.subspan(half * piece));
  };
  run_pipeline(divide_up(call.signature.bytes(), piece), begin,
               [&](size_t slot) { return halvings[slot].advance(); });
}

}  // namespace mesh
