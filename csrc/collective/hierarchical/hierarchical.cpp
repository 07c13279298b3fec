// The first phase of a collective between hosts, and the choice of what follows it.

#include "collective/hierarchical/hierarchical.h"

#include "collective/network/pairwise.h"

namespace mesh {
namespace {

void copy_own_block(const Collective& call, const Group& group) {
  const Block from = block_for(call, group, group.me), to = block_from(call, group, group.me);
  if (from.data() != to.data() && from.size() == to.size())
    copy_piece(to.data(), from.data(), to.size(), to.size() * call.outputs.size());
}

}  // namespace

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
      workspace_(workspace),
      network_(control),
      doubling_(network_),
      partial_result_(hosts_),
      routed_blocks_(hosts_) {
  if (!leads()) return;
  std::vector<int> dependents;
  for (int member = 1; member < workspace_.size(); ++member)
    dependents.push_back(workspace_.rank_of(member));
  for (const Hop& hop : doubling_.hops()) {
    if (hop.sends) dependents.push_back(hosts_.leader_rank(hop.partner));
  }
  control.set_dependents(std::move(dependents));
}

void Hierarchical::begin(Caller& caller, const Collective& call) {
  network_.call.caller = &caller;
  network_.call.signature = &call.signature;
}

void Hierarchical::run(Caller& caller, const Collective& call) {
  begin(caller, call);
  const Kind kind = call.signature.kind;
  const size_t limit = selector_.piggyback_limit(kind);
  const size_t largest = run_first_phase(call, choose_payload(call, limit)).signature.bytes();
  if (largest > limit) {
    caller.release();
    switch (kind) {
      case Kind::barrier: break;
      case Kind::broadcast: broadcast(call); break;
      case Kind::all_reduce: all_reduce(call); break;
      case Kind::reduce: reduce(call); break;
      case Kind::reduce_scatter: reduce_scatter(call); break;
      case Kind::all_gather: all_gather(call.inputs[0], call.outputs, largest); break;
      default: pairwise_exchange(network_, call, limit);
    }
  }
  if (call.signature.reduction == Reduction::none) copy_own_block(call, group_);
}

size_t Hierarchical::agree(Caller& caller, const Collective& call, Payload& payload) {
  begin(caller, call);
  return run_first_phase(call, &payload).signature.bytes();
}

void Hierarchical::share(Caller& caller, const Collective& call, Block all) {
  begin(caller, call);
  const size_t bytes = all.size() / group_.size();
  std::vector<Block> parts;
  for (int member = 0; member < group_.size(); ++member)
    parts.push_back(all.subspan(member * bytes, bytes));
  all_gather(parts[group_.me], parts, bytes);
}

void Hierarchical::free_buffers() {
  doubling_.free_buffers();
  network_.scratch.free();
  packed_.free();
}

Payload* Hierarchical::choose_payload(const Collective& call, size_t limit) {
  const Kind kind = call.signature.kind;
  // No member of an all_to_all knows the sizes of all blocks, so there each small block rides.
  if (kind == Kind::barrier || (kind != Kind::all_to_all && call.signature.bytes() > limit))
    return nullptr;
  if (kind == Kind::all_reduce || kind == Kind::reduce) {
    partial_result_.begin(call);
    return &partial_result_;
  }
  routed_blocks_.begin(call, limit);
  return &routed_blocks_;
}

Summary Hierarchical::run_first_phase(const Collective& call, Payload* payload) {
  Summary summary{call.signature, network_.call.caller->scope_id()};
  leads() ? lead_first_phase(summary, payload) : follow_first_phase(summary, payload);
  if (!summary.all_agree()) fail_mismatch(call);
  return summary;
}

void Hierarchical::lead_first_phase(Summary& summary, Payload* payload) {
  if (!is_alone()) workspace_.gather(summary.signature);
  for (int member = 1; member < workspace_.size(); ++member)
    read_message({Hop::to_leader}, summary, payload, workspace_.staged_by(member));
  doubling_.run(summary, payload);
  if (summary.scopes_differ) [[unlikely]] {
    // A message may be left from a scope that its sender has cancelled, with the news still on its
    // way. Such a member takes no part in a second pass, so this call waits for the news.
    Summary again = summary;
    doubling_.run(again, nullptr);
  }
  if (!is_alone()) write_message({Hop::to_members}, summary, payload, workspace_.next_stage());
  // This may read the members' buffers, which they are free to reuse after the next round.
  deliver_if_agreed(summary, payload);
  if (!is_alone()) workspace_.gather(summary.signature);
}

void Hierarchical::follow_first_phase(Summary& summary, Payload* payload) {
  write_message({Hop::to_leader}, summary, payload, workspace_.next_stage());
  workspace_.gather(summary.signature);
  workspace_.gather(summary.signature);  // The leader joins this round when it has the result.
  read_message({Hop::to_members}, summary, payload, workspace_.staged_by(0));
  deliver_if_agreed(summary, payload);
}

void Hierarchical::deliver_if_agreed(const Summary& summary, Payload* payload) {
  if (!summary.all_agree()) return;
  network_.call.control.has_agreed = true;
  if (payload) payload->deliver();
}

// The summary does not say who made which call, so the error needs all signatures.
void Hierarchical::fail_mismatch(const Collective& call) {
  std::vector<Signature> signatures(group_.size(), call.signature);
  share(*network_.call.caller, call, std::as_writable_bytes(std::span(signatures)));
  require_agreement(signatures, group_);
  fail_garbled_step();
}

}  // namespace mesh
