#include "collective/network/recursive_doubling.h"

#include <algorithm>
#include <bit>

namespace mesh {
namespace {

int count_shared_corners(const HostMap& hosts) {
  return hosts.count() - static_cast<int>(std::bit_floor<unsigned>(hosts.count()));
}

int corner_of(const HostMap& hosts, int host) {
  const int shared = count_shared_corners(hosts);
  return host < 2 * shared ? host / 2 : host - shared;
}

int first_host_at(const HostMap& hosts, int corner) {
  return corner + std::min(corner, count_shared_corners(hosts));
}

}  // namespace

void Summary::merge(const Summary& other) {
  calls_differ |= other.calls_differ || !same_call(signature, other.signature);
  scopes_differ |= other.scopes_differ || scope != other.scope;
  if (signature.kind != Kind::all_to_all) return;
  signature.count = std::max(signature.count, other.signature.count);
  signature.digest += other.signature.digest;
}

bool Hop::leads_to(const HostMap& hosts, int member) const {
  const int host = hosts.host_of[member];
  switch (kind) {
    case to_leader: return member != hosts.group.me;
    case fold_in: return host != hosts.own;
    case exchange:
      return ((corner_of(hosts, host) ^ corner_of(hosts, partner)) >> dimension) % 2 == 0;
    case fold_out: return host == partner;
    default: return host == hosts.own && member != hosts.group.me;
  }
}

Block write_message(const Hop& hop, const Summary& summary, Payload* payload, Block room) {
  Summary head = summary;
  head.payload_bytes =
      payload && !summary.calls_differ ? payload->pack(hop, room.subspan(sizeof head)) : 0;
  std::memcpy(room.data(), &head, sizeof head);
  return room.first(sizeof head + head.payload_bytes);
}

void read_message(const Hop& hop, Summary& summary, Payload* payload, Block room) {
  Summary head;
  std::memcpy(static_cast<void*>(&head), room.data(), sizeof head);
  if (head.payload_bytes > room.size() - sizeof head) fail_garbled_step();
  hop.is_return() ? void(summary = head) : summary.merge(head);
  if (payload && !summary.calls_differ)
    payload->unpack(hop, room.subspan(sizeof head, head.payload_bytes));
}

RecursiveDoubling::RecursiveDoubling(Network& network)
    : network_(network), transfers_(network.call, kLeaderTag) {
  const HostMap& hosts = network.hosts;
  const int own = hosts.own, corner = corner_of(hosts, own);
  const bool shares_corner = corner < count_shared_corners(hosts);
  const bool is_first = own == first_host_at(hosts, corner);
  if (shares_corner) hops_.push_back({Hop::fold_in, own ^ 1, 0, !is_first, is_first});
  for (int dimension = 0; is_first && 2 << dimension <= hosts.count(); ++dimension)
    hops_.push_back({Hop::exchange, first_host_at(hosts, corner ^ 1 << dimension), dimension});
  if (shares_corner) hops_.push_back({Hop::fold_out, own ^ 1, 0, is_first, !is_first});
}

void RecursiveDoubling::run(Summary& summary, Payload* payload) try {
  take_hops(summary, payload);
} catch (...) {
  transfers_.cancel();
  throw;
}

// All receives are posted at the start. So a message that comes early is not buffered and copied,
// all partners are dialled at once, and the death of any of them ends the first wait.
void RecursiveDoubling::take_hops(Summary& summary, Payload* payload) {
  const size_t room = sizeof(Summary) + network_.selector.piggyback_capacity();
  const size_t stride = round_up(room, kCacheLine);
  const Block buffers = buffers_.take((hops_.size() + 1) * stride);
  const Block outgoing = buffers.first(room);
  const auto incoming = [&](size_t step) { return buffers.subspan((step + 1) * stride, room); };
  const auto rank_of = [&](const Hop& hop) { return network_.hosts.leader_rank(hop.partner); };

  size_t next_receive = hops_[0].sends;
  for (size_t step = 0; step < hops_.size(); ++step) {
    const Hop& hop = hops_[step];
    const size_t send = transfers_.count();
    if (hop.sends) transfers_.send(rank_of(hop), write_message(hop, summary, payload, outgoing));
    for (size_t later = 0; step == 0 && later < hops_.size(); ++later) {
      if (hops_[later].receives) transfers_.receive_at_most(rank_of(hops_[later]), incoming(later));
    }
    transfers_.start();
    if (hop.receives) {
      network_.call.caller->only_source = rank_of(hop);
      transfers_.await(next_receive++);
      read_message(hop, summary, payload, incoming(step));
    }
    if (hop.sends) transfers_.await(send);
  }
  transfers_.finish();
}

}  // namespace mesh
