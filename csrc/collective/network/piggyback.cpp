#include "collective/network/piggyback.h"

#include <algorithm>

namespace mesh {

void PartialResult::begin(const Collective& call) {
  call_ = &call;
  reducer_ = StepReducer(call, hosts_.group.size());
  sources_.assign(1, call.inputs[0].data());
  is_final_ = false;
}

void PartialResult::reduce_into(Block target, bool is_last) {
  if (sources_.size() > 1 || (is_last && !is_final_)) {
    reducer_(sources_, target, is_last);
  } else if (sources_[0] != target.data()) {
    copy_bytes(target.data(), sources_[0], target.size());
  }
  sources_.assign(1, target.data());
  is_final_ = is_last;
}

size_t PartialResult::pack(const Hop& hop, Block room) {
  const int root = call_->signature.root;
  if (root >= 0 && (sources_.empty() || !hop.leads_to(hosts_, root))) return 0;
  const Block target = room.first(call_->inputs[0].size());
  reduce_into(target, root < 0 && hop.is_return());
  if (root >= 0) sources_.clear();
  return target.size();
}

void PartialResult::unpack(const Hop& hop, Block bytes) {
  if (bytes.empty()) return;
  if (bytes.size() != call_->inputs[0].size()) fail_garbled_step();
  if (call_->signature.root < 0 && hop.is_return()) sources_.clear(), is_final_ = true;
  const bool comes_first = hop.kind == Hop::exchange && hop.partner < hosts_.own;
  sources_.insert(comes_first ? sources_.begin() : sources_.end(), bytes.data());
}

void PartialResult::deliver() {
  if (!call_->outputs.empty()) reduce_into(call_->outputs[0], true);
}

size_t RoutedBlocks::largest_block(size_t capacity, size_t blocks) {
  return std::max(round_down(capacity / blocks, sizeof(Label)), sizeof(Label)) - sizeof(Label);
}

void RoutedBlocks::begin(const Collective& call, size_t limit) {
  call_ = &call;
  held_.clear();
  if (call.inputs.empty()) return;
  const Group& group = hosts_.group;
  const auto hold = [&](int to, Block block) {
    if (to != group.me && !block.empty() && block.size() <= limit)
      held_.push_back({{group.me, to, block.size()}, block.data()});
  };
  switch (call.signature.kind) {
    case Kind::broadcast:
    case Kind::all_gather: return hold(kEveryone, call.inputs[0]);
    case Kind::gather: return hold(call.signature.root, call.inputs[0]);
    default:
      for (int member = 0; member < group.size(); ++member) hold(member, call.inputs[member]);
  }
}

bool RoutedBlocks::takes(const Hop& hop, const Label& label) const {
  if (label.to != kEveryone) return hop.leads_to(hosts_, label.to);
  return hop.kind != Hop::fold_out || hosts_.host_of[label.from] != hop.partner;
}

size_t RoutedBlocks::pack(const Hop& hop, Block room) {
  size_t used = 0, kept = 0;
  for (const Held& block : held_) {
    const Label& label = block.label;
    const bool is_taken = takes(hop, label);
    if (is_taken) {
      const size_t bytes = sizeof label + round_up(label.bytes, sizeof label);
      if (bytes > room.size() - used) fail_garbled_step();
      std::memcpy(room.data() + used, &label, sizeof label);
      std::memcpy(room.data() + used + sizeof label, block.data, label.bytes);
      used += bytes;
    }
    if (!is_taken || label.to == kEveryone) held_[kept++] = block;
  }
  held_.resize(kept);
  return used;
}

void RoutedBlocks::unpack(const Hop&, Block bytes) {
  const int members = hosts_.group.size();
  while (bytes.size() >= sizeof(Label)) {
    Label label;
    std::memcpy(&label, bytes.data(), sizeof label);
    bytes = bytes.subspan(sizeof label);
    if (label.from < 0 || label.from >= members || label.to < kEveryone || label.to >= members ||
        label.bytes > bytes.size())
      fail_garbled_step();
    held_.push_back({label, bytes.data()});
    bytes = clip(bytes, round_up(label.bytes, sizeof label), bytes.size());
  }
}

void RoutedBlocks::deliver() {
  const Group& group = hosts_.group;
  const bool reduces = call_->signature.kind == Kind::reduce_scatter;
  if (reduces) sources_.assign(group.size(), call_->inputs[group.me].data());
  for (const auto& [label, data] : held_) {
    if (label.from == group.me || (label.to != group.me && label.to != kEveryone)) continue;
    const Block output = reduces ? call_->outputs[0] : block_from(*call_, group, label.from);
    if (label.bytes != output.size()) fail_garbled_step();
    reduces ? void(sources_[label.from] = data) : copy_bytes(output.data(), data, output.size());
  }
  if (reduces) StepReducer(*call_, group.size())(sources_, call_->outputs[0], true);
}

}  // namespace mesh
