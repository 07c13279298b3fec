// The second phase of a large collective: steps on each host, around an algorithm of the leaders.

#include "collective/shm/algorithms.h"

#include <algorithm>

#include "collective/hierarchical/hierarchical.h"
#include "collective/network/bruck.h"
#include "collective/network/rabenseifner.h"
#include "collective/network/recursive_halving.h"
#include "collective/network/tree.h"

namespace mesh {
namespace {

// One piece of each member's block, and a place for it in a buffer that is ordered by host.
struct PackedPieces {
  PackedPieces(std::span<const Block> blocks, size_t offset, size_t bytes, const HostMap& hosts,
               Scratch& scratch)
      : places(blocks.size()) {
    size_t total = 0;
    for (const Block block : blocks)
      total += pieces.emplace_back(clip(block, offset, bytes)).size();
    Block rest = all = scratch.take(total);
    for (const std::vector<int>& members : hosts.members) {
      const Block start = rest;
      for (const int member : members) {
        places[member] = rest.first(pieces[member].size());
        rest = rest.subspan(places[member].size());
      }
      by_host.blocks.push_back(start.first(start.size() - rest.size()));
    }
    for (const int member : hosts.local_members()) local_places.push_back(places[member]);
  }

  std::vector<Block> pieces, places;  // By member.
  std::vector<Block> local_places;
  Segments by_host{{}, true};
  Block all;
};

int local_index_of(const HostMap& hosts, int member) {
  const std::vector<int>& members = hosts.local_members();
  return static_cast<int>(std::ranges::find(members, member) - members.begin());
}

}  // namespace

void Hierarchical::broadcast(const Collective& call) {
  const int root = call.signature.root, root_host = hosts_.host_of[root];
  const Block whole = group_.me == root ? call.inputs[0] : call.outputs[0];
  std::optional<TreeBroadcast> tree;
  if (leads()) tree.emplace(network_, whole, root_host);
  const size_t step = selector_.piece_bytes();
  for (size_t offset = 0; offset < whole.size(); offset += step) {
    const Block piece = clip(whole, offset, step);
    if (hosts_.own == root_host) broadcast_locally(local_index_of(hosts_, root), piece, piece);
    if (tree) tree->forward_piece();
    if (hosts_.own != root_host) broadcast_locally(0, piece, piece);
  }
  if (tree) tree->finish();
}

void Hierarchical::all_reduce(const Collective& call) {
  const Block output = call.outputs[0];
  reduce_to_leader(call.signature, call.inputs[0], output);
  if (leads()) rabenseifner_all_reduce(network_, StepReducer(call, group_.size()), output);
  broadcast_locally(0, output, output);
}

void Hierarchical::reduce(const Collective& call) {
  const StepReducer reducer(call, group_.size());
  const int root = call.signature.root, root_host = hosts_.host_of[root];
  const Block input = call.inputs[0], output = call.outputs.empty() ? Block{} : call.outputs[0];
  if (is_alone()) return tree_reduce(network_, reducer, input, output, root_host);
  const size_t step = round_up(workspace_.tuning().network_bytes, selector_.piece_bytes());
  for (size_t offset = 0; offset < input.size(); offset += step) {
    const Block piece = clip(input, offset, step);
    const Block total = leads() ? packed_.take(piece.size()) : Block{};
    reduce_to_leader(call.signature, piece, total);
    if (leads()) tree_reduce(network_, reducer, total, total, root_host);
    if (hosts_.own != root_host) continue;
    std::vector<Block> parts(workspace_.size());
    parts[local_index_of(hosts_, root)] = total;
    hand_out(parts, clip(output, offset, step));
  }
}

void Hierarchical::reduce_scatter(const Collective& call) {
  const size_t largest = call.signature.bytes(), step = selector_.block_piece_bytes();
  if (hosts_.most_members == 1 && selector_.moves_blocks_singly(std::min(largest, step)))
    return halving_reduce_scatter(network_, call);
  const StepReducer reducer(call, group_.size());
  RecursiveHalving halving(network_, reducer);
  for (size_t offset = 0; offset < largest; offset += step) {
    const PackedPieces packed(call.inputs, offset, step, hosts_, packed_);
    for (int member = 0; member < group_.size(); ++member) {
      const Block piece = packed.pieces[member];
      copy_bytes(packed.places[member].data(), piece.data(), piece.size());
    }
    reduce_to_leader(call.signature, packed.all, packed.all);
    if (leads()) {
      halving.begin(packed.by_host, packed.by_host, network_.scratch.take(packed.all.size()));
      while (halving.advance()) {
      }
    }
    hand_out(packed.local_places, clip(call.outputs[0], offset, step));
  }
}

// This member's own output may be left unwritten.
void Hierarchical::all_gather(Block input, std::span<const Block> outputs, size_t largest) {
  BruckAllGather bruck(network_);
  if (hosts_.most_members == 1 && selector_.moves_blocks_singly(largest)) {
    Segments segments{{outputs.begin(), outputs.end()}};
    segments.blocks[group_.me] = input;
    return bruck.run(segments);
  }
  const size_t step = selector_.block_piece_bytes();
  for (size_t offset = 0; offset < largest; offset += step) {
    const PackedPieces packed(outputs, offset, step, hosts_, packed_);
    collect_at_leader(clip(input, offset, step), packed.local_places);
    if (leads()) bruck.run(packed.by_host);
    const bool singly = selector_.moves_blocks_singly(std::min(largest, step));
    if (!singly) broadcast_locally(0, packed.all, packed.all);
    for (int member = 0; member < group_.size(); ++member) {
      const Block place = packed.places[member], piece = packed.pieces[member];
      singly ? broadcast_locally(0, place, piece)
             : copy_bytes(piece.data(), place.data(), piece.size());
    }
  }
}

void Hierarchical::locally(Signature signature, std::span<const Block> inputs,
                           std::span<const Block> outputs) {
  run_in_workspace(workspace_, make_collective(signature, inputs, outputs, workspace_.me()));
}

void Hierarchical::broadcast_locally(int root, Block from, Block to) {
  const bool sends = workspace_.me() == root;
  locally({.kind = Kind::broadcast, .root = root}, {&from, sends}, {&to, !sends});
  if (sends && from.data() != to.data()) copy_bytes(to.data(), from.data(), to.size());
}

void Hierarchical::reduce_to_leader(const Signature& call, Block input, Block total) {
  // The division waits for the sum over all hosts.
  const Reduction reduction = call.reduction == Reduction::avg ? Reduction::sum : call.reduction;
  locally({.kind = Kind::reduce, .dtype = call.dtype, .reduction = reduction, .root = 0},
          {&input, 1}, {&total, leads()});
}

void Hierarchical::collect_at_leader(Block own, std::span<const Block> parts) {
  std::vector<Block> inputs(workspace_.size()), nothing(workspace_.size());
  inputs[0] = own;
  locally({Kind::all_to_all}, inputs, leads() ? parts : nothing);
}

void Hierarchical::hand_out(std::span<const Block> parts, Block own) {
  std::vector<Block> outputs(workspace_.size()), nothing(workspace_.size());
  outputs[0] = own;
  locally({Kind::all_to_all}, leads() ? parts : nothing, outputs);
}

}  // namespace mesh
