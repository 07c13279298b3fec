#include "collective/network/tree.h"

#include <bit>

#include "collective/network/pipeline.h"

namespace mesh {
namespace {

int distance_from(const HostMap& hosts, int root_host) {
  return (hosts.own - root_host + hosts.count()) % hosts.count();
}

}  // namespace

// A host's parent is found by clearing the lowest bit of its distance from the root.
Tree Tree::binomial(const HostMap& hosts, int root_host) {
  const int distance = distance_from(hosts, root_host);
  const int lowest_bit =
      distance == 0 ? std::bit_ceil<unsigned>(hosts.count()) : distance & -distance;
  Tree tree;
  if (distance != 0) tree.parent = hosts.leader_rank(hosts.at(-lowest_bit));
  for (int bit = lowest_bit / 2; bit > 0; bit /= 2) {
    if (distance + bit < hosts.count()) tree.children.push_back(hosts.leader_rank(hosts.at(bit)));
  }
  return tree;
}

Tree Tree::chain(const HostMap& hosts, int root_host) {
  Tree tree;
  if (hosts.own != root_host) tree.parent = hosts.leader_rank(hosts.at(-1));
  if (hosts.at(1) != root_host) tree.children.push_back(hosts.leader_rank(hosts.at(1)));
  return tree;
}

TreeBroadcast::TreeBroadcast(Network& network, Block data, int root_host)
    : tree_(network.selector.prefers_chain(data.size()) ? Tree::chain(network.hosts, root_host)
                                                        : Tree::binomial(network.hosts, root_host)),
      data_(data),
      piece_bytes_(network.selector.piece_bytes()),
      transfers_(network.call, kLeaderTag) {
  for (size_t offset = 0; tree_.parent && offset < data.size(); offset += piece_bytes_)
    transfers_.receive(*tree_.parent, clip(data, offset, piece_bytes_));
  transfers_.start();
}

void TreeBroadcast::forward_piece() {
  if (tree_.parent) transfers_.await(forwarded_);
  const Block piece = clip(data_, forwarded_++ * piece_bytes_, piece_bytes_);
  for (const int child : tree_.children) transfers_.send(child, piece);
  transfers_.start();
}

// The tree is binomial at every size, because a chain would round a narrow float once per host.
void tree_reduce(Network& network, const StepReducer& reducer, Block input, Block output,
                 int root_host) {
  const Tree tree = Tree::binomial(network.hosts, root_host);
  const size_t step = network.selector.piece_bytes(), children = tree.children.size();
  const size_t stride = round_up(std::min(step, input.size()), kCacheLine);
  const Block scratch = network.scratch.take(kChunksInFlight * (children + 1) * stride);
  struct Slot {
    Transfers receives, send;
    size_t offset = 0;
  };
  const RunningCall& call = network.call;
  std::array<Slot, kChunksInFlight> slots{
      {{{call, kLeaderTag}, {call, kLeaderTag}}, {{call, kLeaderTag}, {call, kLeaderTag}}}};
  const auto own = [&](size_t slot) { return clip(input, slots[slot].offset, step); };
  const auto buffer = [&](size_t slot, size_t index) {
    return scratch.subspan((slot * (children + 1) + index) * stride, own(slot).size());
  };

  const auto begin = [&](size_t slot, size_t piece) {
    slots[slot].offset = piece * step;
    for (size_t child = 0; child < children; ++child)
      slots[slot].receives.receive(tree.children[child], buffer(slot, child));
    slots[slot].receives.start();
  };
  std::vector<const std::byte*> sources;
  const auto pass_up = [&](size_t slot) {
    auto& [receives, send, offset] = slots[slot];
    receives.finish();
    send.finish();  // The slot's previous piece has now left its buffer.
    Block total = own(slot);
    if (children != 0) {
      sources.assign(1, total.data());
      for (size_t child = children; child-- > 0;) sources.push_back(buffer(slot, child).data());
      total = tree.parent ? buffer(slot, children) : clip(output, offset, step);
      reducer(sources, total, !tree.parent);
    }
    if (tree.parent) send.send(*tree.parent, total);
    send.start();
    return false;
  };
  run_pipeline(divide_up(input.size(), step), begin, pass_up);
  for (Slot& slot : slots) slot.send.finish();
}

}  // namespace mesh
