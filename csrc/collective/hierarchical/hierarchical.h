#pragma once

#include "collective/shm/workspace.h"

namespace mesh {

// The collectives of a group whose members are on several hosts.
//
// The first member of each host is its leader. Members combine their data through shared memory,
// and only the leaders cross the network. Collectives with a block for each pair of members gain
// nothing from that, and go as messages.
class Hierarchical {
 public:
  Hierarchical(GroupControl& control, Workspace& workspace);

  void run(Caller& caller, const Collective& call);
  // Every member's `own`, as a step of `call`.
  std::vector<Signature> gather(Caller& caller, const Collective& call, Signature own);
  void free_buffers() { scratch_ = {}; }

 private:
  bool leads() const { return workspace_.me() == 0; }
  int host_count() const { return static_cast<int>(hosts_.size()); }
  const std::vector<int>& neighbours() const { return hosts_[leaders_.me]; }

  void as_messages();
  void broadcast();
  void all_reduce();
  void reduce_scatter();
  void all_gather();

  // Steps among the members of this host. Blocks that only the leader has are empty elsewhere.
  void locally(Signature signature, std::span<const Block> inputs, std::span<const Block> outputs);
  void broadcast_locally(int root, Block from, Block to);
  void reduce_to_leader(Block input, Block total);
  void collect_at_leader(Block own, std::span<const Block> parts);
  void hand_out(std::span<const Block> parts, Block own);

  // Steps of the leaders.
  std::pair<Block, Block> buffers(size_t outgoing_bytes, size_t incoming_bytes);
  // The parts of both buffers lie one after another, by host.
  void all_to_all(Block outgoing, std::span<const int64_t> outgoing_sizes, Block incoming,
                  std::span<const int64_t> incoming_sizes);
  void broadcast_between_hosts(Block data, int root_host);
  void swap_with_leaders(Block own, std::span<const Block> by_host);
  // Returns where the result is, which may be `output` if this leader has one.
  Block reduce_between_hosts(size_t bytes, Block outgoing, Block incoming, Block output);
  void reduce(std::vector<const std::byte*> sources, std::vector<std::byte*> targets,
              size_t bytes) const;

  const Group& group_;
  GroupControl& control_;
  Workspace& workspace_;
  std::vector<std::vector<int>> hosts_;  // The members of each host.
  std::vector<int> host_of_;             // By member.
  Group leaders_;                        // Its `me` is this rank's host.
  Bytes scratch_;
  Caller* caller_ = nullptr;
  const Collective* call_ = nullptr;
};

// The members of the group that are on this rank's host.
Group local_part(const Group& group, const World& world);

}  // namespace mesh
