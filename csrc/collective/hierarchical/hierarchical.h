#pragma once

#include "collective/network/piggyback.h"
#include "collective/shm/workspace.h"

namespace mesh {

// The collectives of a group whose members are on several hosts.
//
// The first member of each host is its leader. Members combine their data through shared memory,
// and the leaders cross the network. Every call begins with the same first phase
// (network/recursive_doubling.h), which compares the calls and is all that a small one needs.
class Hierarchical {
 public:
  Hierarchical(GroupControl& control, Workspace& workspace);

  void run(Caller& caller, const Collective& call);
  // Only runs the first phase. Returns the size of the largest block of any member.
  size_t agree(Caller& caller, const Collective& call, Payload& payload);
  // A step of `call` that fills in the other members' equal parts of `all`.
  void share(Caller& caller, const Collective& call, Block all);
  void free_buffers();

 private:
  bool leads() const { return workspace_.me() == 0; }
  bool is_alone() const { return workspace_.size() == 1; }

  void begin(Caller& caller, const Collective& call);
  Payload* choose_payload(const Collective& call, size_t limit);
  // Throws on every member, leaving them in step, if they disagree.
  Summary run_first_phase(const Collective& call, Payload* payload);
  void lead_first_phase(Summary& summary, Payload* payload);
  void follow_first_phase(Summary& summary, Payload* payload);
  void deliver_if_agreed(const Summary& summary, Payload* payload);
  [[noreturn]] void fail_mismatch(const Collective& call);

  // The second phase.
  void broadcast(const Collective& call);
  void all_reduce(const Collective& call);
  void reduce(const Collective& call);
  void reduce_scatter(const Collective& call);
  void all_gather(Block input, std::span<const Block> outputs, size_t largest);

  // Steps among the members of this host. Blocks that only the leader has are ignored elsewhere.
  void locally(Signature signature, std::span<const Block> inputs, std::span<const Block> outputs);
  void broadcast_locally(int root, Block from, Block to);
  void reduce_to_leader(const Signature& call, Block input, Block total);
  void collect_at_leader(Block own, std::span<const Block> parts);
  void hand_out(std::span<const Block> parts, Block own);

  const Group& group_;
  Workspace& workspace_;
  Network network_;
  const HostMap& hosts_ = network_.hosts;
  const Selector& selector_ = network_.selector;
  RecursiveDoubling doubling_;
  PartialResult partial_result_;
  RoutedBlocks routed_blocks_;
  Scratch packed_;  // This holds a host's data between the local steps and the network's.
};

// The members of the group that are on this rank's host.
Group local_part(const Group& group, const World& world);

}  // namespace mesh
