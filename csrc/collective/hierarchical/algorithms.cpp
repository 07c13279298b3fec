// The collectives that cross the network once per host. Each goes piece by piece, so that the
// leaders' buffers stay bounded.

#include <algorithm>

#include "collective/hierarchical/hierarchical.h"

namespace mesh {
namespace {

// One piece of each member's block, laid out by host.
struct Pieces {
  Pieces(std::span<const Block> blocks, const std::vector<std::vector<int>>& hosts, size_t offset,
         size_t bytes)
      : of_member(blocks.size()), position(blocks.size()) {
    for (const std::vector<int>& members : hosts) {
      const size_t start = total;
      for (const int member : members) {
        of_member[member] = clip(blocks[member], offset, bytes);
        position[member] = total;
        total += of_member[member].size();
      }
      host_start.push_back(start);
      host_bytes.push_back(static_cast<int64_t>(total - start));
    }
  }

  // A member's place in a buffer that begins with the byte `start` of the layout.
  Block in(Block buffer, int member, size_t start = 0) const {
    return clip(buffer, position[member] - start, of_member[member].size());
  }

  std::vector<Block> of_member;
  std::vector<size_t> position, host_start;
  std::vector<int64_t> host_bytes;
  size_t total = 0;
};

}  // namespace

void Hierarchical::reduce(std::vector<const std::byte*> sources, std::vector<std::byte*> targets,
                          size_t bytes) const {
  call_->kernel({targets.data(), static_cast<int>(targets.size()), sources.data(),
                 static_cast<int>(sources.size()), bytes / size_of(call_->signature.dtype),
                 call_->divisor_for(group_.size())});
}

void Hierarchical::broadcast() {
  const int root = call_->signature.root;
  const Block whole = group_.me == root ? call_->inputs[0] : call_->outputs[0];
  const bool at_source = host_of_[root] == leaders_.me;
  if (at_source)
    broadcast_locally(
        static_cast<int>(std::ranges::find(neighbours(), root) - neighbours().begin()), whole,
        whole);
  const size_t step = workspace_.tuning().network_bytes;
  for (size_t offset = 0; offset < whole.size(); offset += step) {
    const Block piece = clip(whole, offset, step);
    if (leads()) broadcast_between_hosts(piece, host_of_[root]);
    if (!at_source) broadcast_locally(0, piece, piece);
  }
}

void Hierarchical::all_reduce() {
  const Block input = call_->inputs[0];
  const int root = call_->signature.root;
  const size_t step = workspace_.tuning().network_bytes;
  for (size_t offset = 0; offset < input.size(); offset += step) {
    const Block piece = clip(input, offset, step);
    const size_t room = piece.size() + host_count() * kCacheLine;
    const auto [outgoing, incoming] = buffers(room, room);
    reduce_to_leader(piece, clip(outgoing, 0, piece.size()));
    const Block output = call_->outputs.empty() ? Block{} : clip(call_->outputs[0], offset, step);
    const Block result =
        leads() ? reduce_between_hosts(piece.size(), outgoing, incoming, output) : Block{};
    if (root < 0) {
      broadcast_locally(0, result, output);
    } else if (host_of_[root] == leaders_.me) {
      std::vector<Block> parts;
      for (const int member : neighbours()) parts.push_back(member == root ? result : Block{});
      hand_out(parts, output);
    }
  }
}

// Every element is reduced in the order of the hosts, so all hosts get the same bits.
Block Hierarchical::reduce_between_hosts(size_t bytes, Block outgoing, Block incoming,
                                         Block output) {
  const int me = leaders_.me;
  if (host_count() == 2) {
    // Swapping everything moves no more than two steps of half would.
    std::vector<int64_t> sizes(2);
    sizes[1 - me] = static_cast<int64_t>(bytes);
    all_to_all(outgoing, sizes, incoming, sizes);
    std::vector<const std::byte*> sources(2, incoming.data());
    sources[me] = outgoing.data();
    const Block result = output.empty() ? outgoing.first(bytes) : output;
    reduce(sources, {result.data()}, bytes);
    return result;
  }
  const size_t slice = round_up(divide_up(bytes, host_count()), kCacheLine);
  std::vector<int64_t> slices;
  for (int host = 0; host < host_count(); ++host)
    slices.push_back(std::ssize(clip(outgoing.first(bytes), host * slice, slice)));
  const std::vector<int64_t> own_slices(host_count(), slices[me]);
  all_to_all(outgoing, slices, incoming, own_slices);
  std::vector<const std::byte*> sources;
  std::vector<std::byte*> copies;
  for (int host = 0; host < host_count(); ++host) {
    sources.push_back(incoming.data() + host * slices[me]);
    copies.push_back(outgoing.data() + host * slices[me]);
  }
  reduce(sources, copies, slices[me]);
  all_to_all(outgoing, own_slices, incoming, slices);
  return incoming.first(bytes);
}

void Hierarchical::reduce_scatter() {
  const size_t step =
      round_up(divide_up(workspace_.tuning().network_bytes, group_.size()), kCacheLine);
  for (size_t offset = 0; offset < call_->signature.bytes(); offset += step) {
    const Pieces pieces(call_->inputs, hosts_, offset, step);
    const int64_t own_bytes = pieces.host_bytes[leaders_.me];
    const auto [outgoing, incoming] = buffers(pieces.total, own_bytes * host_count());
    for (int member = 0; member < group_.size(); ++member)
      reduce_to_leader(pieces.of_member[member], pieces.in(outgoing, member));
    if (leads()) {
      all_to_all(outgoing, pieces.host_bytes, incoming, std::vector(host_count(), own_bytes));
      std::vector<const std::byte*> sources;
      for (int host = 0; host < host_count(); ++host)
        sources.push_back(incoming.data() + host * own_bytes);
      reduce(sources, {incoming.data()}, own_bytes);
    }
    std::vector<Block> parts;
    for (const int member : neighbours())
      parts.push_back(pieces.in(incoming, member, pieces.host_start[leaders_.me]));
    hand_out(parts, clip(call_->outputs[0], offset, step));
  }
}

void Hierarchical::all_gather() {
  const size_t step =
      round_up(divide_up(workspace_.tuning().network_bytes, group_.size()), kCacheLine);
  for (size_t offset = 0; offset < call_->signature.bytes(); offset += step) {
    const Pieces pieces(call_->outputs, hosts_, offset, step);
    const int64_t own_bytes = pieces.host_bytes[leaders_.me];
    const auto [outgoing, incoming] = buffers(own_bytes * host_count(), pieces.total);
    std::vector<Block> parts;
    for (const int member : neighbours())
      parts.push_back(pieces.in(outgoing, member, pieces.host_start[leaders_.me]));
    collect_at_leader(clip(call_->inputs[0], offset, step), parts);
    if (leads()) {
      for (int host = 1; host < host_count(); ++host)
        copy_bytes(outgoing.data() + host * own_bytes, outgoing.data(), own_bytes);
      all_to_all(outgoing, std::vector(host_count(), own_bytes), incoming, pieces.host_bytes);
    }
    for (int member = 0; member < group_.size(); ++member)
      broadcast_locally(0, pieces.in(incoming, member), pieces.of_member[member]);
  }
}

}  // namespace mesh
