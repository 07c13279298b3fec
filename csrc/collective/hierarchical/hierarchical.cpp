// How a group that spans hosts agrees on a call, and the steps that its collectives are made of.

#include "collective/hierarchical/hierarchical.h"

#include <algorithm>
#include <numeric>

#include "collective/shm/algorithms.h"

namespace mesh {

Group local_part(const Group& group, const Engine& engine) {
  Group part{group.context, {}, 0};
  for (const int rank : group.ranks) {
    if (rank == engine.rank()) part.me = part.size();
    if (engine.host_of(rank) == engine.host_of(engine.rank())) part.ranks.push_back(rank);
  }
  return part;
}

Hierarchical::Hierarchical(const Group& group, Engine& engine, Workspace& workspace)
    : group_(group),
      engine_(engine),
      messenger_(engine.messenger()),
      workspace_(workspace),
      leaders_{group.context, {}, 0} {
  std::map<int, int> indices;
  for (int member = 0; member < group.size(); ++member) {
    const auto [entry, is_new] = indices.emplace(engine.host_of(group.ranks[member]), host_count());
    if (is_new) hosts_.emplace_back(), leaders_.ranks.push_back(group.ranks[member]);
    hosts_[entry->second].push_back(member);
    host_of_.push_back(entry->second);
  }
  leaders_.me = host_of_[group.me];
}

void Hierarchical::run(Caller& caller, const Collective& call) {
  caller_ = &caller;
  call_ = &call;
  caller.release();
  const YieldingScope yielding(caller);
  const Kind kind = call.signature.kind;
  if (messenger_.settings().agree_between_hosts || kind == Kind::barrier)
    require_agreement(gather(caller, call, call.signature), group_);
  used_bridge_ = false;
  switch (kind) {
    case Kind::barrier: break;
    case Kind::broadcast: broadcast(); break;
    case Kind::all_reduce:
    case Kind::reduce: all_reduce(); break;
    case Kind::reduce_scatter: reduce_scatter(); break;
    case Kind::all_gather: all_gather(); break;
    default: as_messages();
  }
  if (!used_bridge_) return;
  // Gloo discards unsent bytes when it closes. So no leader returns, and perhaps exits, before all
  // have their data.
  std::vector<std::byte> receipts(host_count());
  std::vector<Block> blocks;
  for (std::byte& receipt : receipts) blocks.emplace_back(&receipt, 1);
  swap_with_leaders(blocks[leaders_.me], blocks);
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
  std::vector<Messenger::Swap> swaps;
  for (int member = 0; member < group_.size(); ++member) {
    const Block outgoing = block_for(call_->inputs, member);
    const Block incoming = block_for(call_->outputs, member);
    if (member != group_.me) {
      swaps.push_back({group_.ranks[member], outgoing, incoming});
    } else if (outgoing.data() != incoming.data()) {
      copy_bytes(incoming.data(), outgoing.data(), std::min(incoming.size(), outgoing.size()));
    }
  }
  messenger_.swap_with_members(*caller_, group_, call_->signature, kBlockTag, swaps);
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

// mesh's own memory, because a transfer that was given up may go on for long.
std::pair<Block, Block> Hierarchical::buffers(size_t outgoing_bytes, size_t incoming_bytes) {
  if (!leads()) return {};
  const size_t second = round_up(outgoing_bytes + 1, kCacheLine);
  if (!scratch_ || scratch_->size() < second + incoming_bytes)
    scratch_ = std::make_shared<Bytes>(second + incoming_bytes);
  return {scratch_->block().first(outgoing_bytes),
          scratch_->block().subspan(second, incoming_bytes)};
}

void Hierarchical::all_to_all(Block outgoing, std::vector<int64_t> outgoing_sizes, Block incoming,
                              std::vector<int64_t> incoming_sizes) {
  outgoing = outgoing.first(std::reduce(outgoing_sizes.begin(), outgoing_sizes.end()));
  incoming = incoming.first(std::reduce(incoming_sizes.begin(), incoming_sizes.end()));
  transfer([&](Bridge& bridge, Bridge::Done done) {
    bridge.all_to_all(scratch_, outgoing, std::move(outgoing_sizes), incoming,
                      std::move(incoming_sizes), std::move(done));
  });
}

void Hierarchical::swap_with_leaders(Block own, std::span<const Block> by_host) {
  std::vector<Messenger::Swap> swaps;
  for (int host = 0; host < host_count(); ++host) {
    if (host != leaders_.me) swaps.push_back({leaders_.ranks[host], own, by_host[host]});
  }
  messenger_.swap_with_members(*caller_, group_, call_->signature, kLeaderTag, swaps);
}

std::vector<std::string> Hierarchical::introduce(std::string own) {
  std::vector<uint32_t> sizes(host_count(), own.size());
  std::vector<Block> blocks;
  for (uint32_t& size : sizes) blocks.push_back(bytes_of(size));
  swap_with_leaders(blocks[leaders_.me], blocks);
  std::vector<std::string> texts(host_count(), own);
  for (int host = 0; host < host_count(); ++host) {
    texts[host].resize(sizes[host]);
    blocks[host] = std::as_writable_bytes(std::span(texts[host]));
  }
  swap_with_leaders(blocks[leaders_.me], blocks);
  return texts;
}

void Hierarchical::transfer(const std::function<void(Bridge&, Bridge::Done)>& start) {
  if (!bridge_)
    bridge_ = engine_.make_bridge(leaders_,
                                  [this](std::string own) { return introduce(std::move(own)); });
  used_bridge_ = true;
  struct Outcome {
    std::exception_ptr error;
    std::atomic<bool> ended{false};
  };
  const auto outcome = std::make_shared<Outcome>();
  start(*bridge_,
        [outcome, doorbell = std::weak_ptr(engine_.doorbell())](std::exception_ptr error) {
          outcome->error = std::move(error);
          outcome->ended.store(true, std::memory_order_release);
          if (const auto bell = doorbell.lock()) bell->ring();
        });

  // When Gloo fails, the links will in a moment say who died, which is the better error.
  Instant explained_by = kNever;
  const auto ended = [&] {
    if (!outcome->ended.load(std::memory_order_acquire)) return false;
    if (outcome->error && explained_by == kNever) explained_by = Clock::now() + 1s;
    return !outcome->error || Clock::now() > explained_by;
  };
  const auto awaited = [&] {
    std::vector<int> ranks = leaders_.ranks;
    std::erase(ranks, engine_.rank());
    return ranks;
  };
  messenger_.wait_for_members(*caller_, group_, call_->signature, ended, awaited);
  try {
    if (outcome->error) std::rethrow_exception(outcome->error);
  } catch (const std::exception& error) {
    fail(Failure::other, describe(call_->signature, group_), " failed between the hosts of ",
         name_ranks(leaders_.ranks), ": ", error.what());
  }
}

}  // namespace mesh
