#include "collective/network/host_map.h"

#include <algorithm>
#include <map>

namespace mesh {

HostMap::HostMap(const Group& group, const World& world) : group(group) {
  std::map<int, int> numbers;
  for (int member = 0; member < group.size(); ++member) {
    const auto [entry, is_new] = numbers.emplace(world.peers[group.ranks[member]].host, count());
    if (is_new) members.emplace_back();
    members[entry->second].push_back(member);
    host_of.push_back(entry->second);
    most_members = std::max(most_members, members[entry->second].size());
  }
  own = host_of[group.me];
}

}  // namespace mesh
