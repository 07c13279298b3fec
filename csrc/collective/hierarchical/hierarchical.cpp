// How a group that spans hosts agrees on a call, and the steps that its collectives are made of.

#include "collective/hierarchical/hierarchical.h"

#include <algorithm>
#include <bit>

#include "collective/shm/algorithms.h"

namespace mesh {

Group local_part(const Group& group, const World& world) {
  Group part{group.context, {}, 0};
  for (const int rank : group.ranks) {
    if (rank == world.rank) part.me = part.size();
    if (world.is_local(rank)) part.ranks.push_back(rank);
  }
  return part;
}

Hierarchical::Hierarchical(GroupControl& control, Workspace& workspace)
    : group_(control.group()),
      control_(control),
      workspace_(workspace),
      leaders_{group_.context, {}, 0} {
  const World& world = control.progress().peers().world();
  std::map<int, int> indices;
  for (int member = 0; member < group_.size(); ++member) {
    const auto [entry, is_new] =
        indices.emplace(world.peers[group_.ranks[member]].host, host_count());
    if (is_new) hosts_.emplace_back(), leaders_.ranks.push_back(group_.ranks[member]);
    hosts_[entry->second].push_back(member);
    host_of_.push_back(entry->second);
  }
  leaders_.me = host_of_[group_.me];
}

void Hierarchical::run(Caller& caller, const Collective& call) {
  caller_ = &caller;
  call_ = &call;
  caller.release();
  const YieldingScope yielding(caller);
  const Kind kind = call.signature.kind;
  if (control_.settings().agree_between_hosts || kind == Kind::barrier)
    require_agreement(gather(caller, call, call.signature), group_);
  control_.has_agreed = true;
  switch (kind) {
    case Kind::barrier: break;
    case Kind::broadcast: broadcast(); break;
    case Kind::all_reduce:
    case Kind::reduce: all_reduce(); break;
    case Kind::reduce_scatter: reduce_scatter(); break;
    case Kind::all_gather: all_gather(); break;
    default: as_messages();
  }
}

std::vector<Signature> Hierarchical::gather(Caller& caller, const Collective& call, Signature own) {
  caller_ = &caller;
  call_ = &call;
  std::vector<Signature> by_host(group_.size());
  std::vector<Block> host_blocks;
  const Block all = std::as_writable_bytes(std::span(by_host));
  size_t offset = 0;
  for (const std::vector<int>& members : hosts_) {
    host_blocks.push_back(all.subspan(offset, members.size() * sizeof(Signature)));
    offset += host_blocks.back().size();
  }
  std::vector<Block> parts;
  for (int i = 0; i < workspace_.size(); ++i)
    parts.push_back(host_blocks[leaders_.me].subspan(i * sizeof own, sizeof own));
  collect_at_leader(bytes_of(own), parts);
  if (leads()) swap_with_leaders(host_blocks[leaders_.me], host_blocks);
  broadcast_locally(0, all, all);

  std::vector<Signature> by_member(group_.size());
  auto next = by_host.begin();
  for (const std::vector<int>& members : hosts_) {
    for (const int member : members) by_member[member] = *next++;
  }
  return by_member;
}

void Hierarchical::as_messages() {
  const auto block_for = [&](std::span<const Block> blocks, int member) {
    if (std::ssize(blocks) == group_.size()) return blocks[member];
    return !blocks.empty() && member == call_->signature.root ? blocks[0] : Block{};
  };
  std::vector<GroupControl::Swap> swaps;
  for (int member = 0; member < group_.size(); ++member) {
    const Block outgoing = block_for(call_->inputs, member);
    const Block incoming = block_for(call_->outputs, member);
    if (member != group_.me) {
      swaps.push_back({group_.ranks[member], outgoing, incoming});
    } else if (outgoing.data() != incoming.data()) {
      copy_bytes(incoming.data(), outgoing.data(), std::min(incoming.size(), outgoing.size()));
    }
  }
  control_.swap(*caller_, call_->signature, kBlockTag, swaps);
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

void Hierarchical::reduce_to_leader(Block input, Block total) {
  const Signature& whole = call_->signature;
  // The division waits for the sum over all hosts.
  const Reduction reduction = whole.reduction == Reduction::avg ? Reduction::sum : whole.reduction;
  locally({.kind = Kind::reduce, .dtype = whole.dtype, .reduction = reduction, .root = 0},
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

std::pair<Block, Block> Hierarchical::buffers(size_t outgoing_bytes, size_t incoming_bytes) {
  if (!leads()) return {};
  const size_t second = round_up(outgoing_bytes + 1, kCacheLine);
  if (scratch_.size() < second + incoming_bytes) scratch_ = Bytes(second + incoming_bytes);
  return {scratch_.block().first(outgoing_bytes), scratch_.block().subspan(second, incoming_bytes)};
}

void Hierarchical::all_to_all(Block outgoing, std::span<const int64_t> outgoing_sizes,
                              Block incoming, std::span<const int64_t> incoming_sizes) {
  std::vector<GroupControl::Swap> swaps;
  for (int host = 0; host < host_count(); ++host) {
    const Block sent = outgoing.first(outgoing_sizes[host]);
    const Block received = incoming.first(incoming_sizes[host]);
    outgoing = outgoing.subspan(sent.size());
    incoming = incoming.subspan(received.size());
    if (host == leaders_.me) {
      copy_bytes(received.data(), sent.data(), sent.size());
    } else {
      swaps.push_back({leaders_.ranks[host], sent, received});
    }
  }
  control_.swap(*caller_, call_->signature, kLeaderTag, swaps);
}

// This is a binomial tree. A host's parent is found by clearing the lowest bit of its distance from
// the root.
void Hierarchical::broadcast_between_hosts(Block data, int root_host) {
  const int hosts = host_count();
  const int distance = (leaders_.me - root_host + hosts) % hosts;
  const auto leader_at = [&](int other) { return leaders_.ranks[(root_host + other) % hosts]; };
  const int lowest_bit = distance == 0 ? std::bit_ceil<unsigned>(hosts) : distance & -distance;
  if (distance != 0) {
    const GroupControl::Swap from_parent{leader_at(distance - lowest_bit), {}, data};
    control_.swap(*caller_, call_->signature, kLeaderTag, {&from_parent, 1});
  }
  std::vector<GroupControl::Swap> to_children;
  for (int bit = lowest_bit / 2; bit > 0; bit /= 2) {
    if (distance + bit < hosts) to_children.push_back({leader_at(distance + bit), data, {}});
  }
  control_.swap(*caller_, call_->signature, kLeaderTag, to_children);
}

void Hierarchical::swap_with_leaders(Block own, std::span<const Block> by_host) {
  std::vector<GroupControl::Swap> swaps;
  for (int host = 0; host < host_count(); ++host) {
    if (host != leaders_.me) swaps.push_back({leaders_.ranks[host], own, by_host[host]});
  }
  control_.swap(*caller_, call_->signature, kLeaderTag, swaps);
}

}  // namespace mesh
