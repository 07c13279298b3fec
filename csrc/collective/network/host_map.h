#pragma once

#include <vector>

#include "base/group.h"
#include "transport/peer_table.h"

namespace mesh {

// Which members of a group share a host. Hosts are numbered in the order of their first members,
// and that member is the host's leader.
struct HostMap {
  HostMap(const Group& group, const World& world);

  int count() const { return static_cast<int>(members.size()); }
  const std::vector<int>& local_members() const { return members[own]; }
  // The host that many places after this rank's, around the ring of hosts.
  int at(int distance) const { return (own + distance + count()) % count(); }
  int leader_rank(int host) const { return group.ranks[members[host][0]]; }

  const Group& group;
  std::vector<std::vector<int>> members;  // By host.
  std::vector<int> host_of;               // By member.
  int own;
  size_t most_members = 0;  // Of any one host.
};

}  // namespace mesh
