#include "collective/network/pairwise.h"

namespace mesh {

// In step k a member sends k places ahead and receives from k places behind, so that the senders
// are spread over the receivers. A few steps run at once, to hide the latency.
void pairwise_exchange(Network& network, const Collective& call, size_t moved) {
  constexpr int kStepsAtOnce = 16;
  const Group& group = network.hosts.group;
  Transfers transfers(network.call, kBlockTag);
  for (int step = 1; step < group.size(); ++step) {
    const int ahead = (group.me + step) % group.size();
    const int behind = (group.me - step + group.size()) % group.size();
    if (const Block block = block_from(call, group, behind); block.size() > moved)
      transfers.receive(group.ranks[behind], block);
    if (const Block block = block_for(call, group, ahead); block.size() > moved)
      transfers.send(group.ranks[ahead], block);
    if (step % kStepsAtOnce == 0) transfers.finish();
  }
  transfers.finish();
}

}  // namespace mesh
