#include "diagnostics/status.h"

#include "base/call_kind.h"
#include "base/error.h"

namespace mesh {
namespace {

struct CountedPeer {
  std::atomic<int> rank;
  std::atomic<uint64_t> sent, read;
};

}  // namespace

std::string ShownWait::describe() const {
  const std::string where = read_text(place);
  std::string text = concat(read_text(call), where.empty() ? "" : " at ", where);
  if (rank_count != 0)
    text += concat(", for ", needs == Awaiting::any && rank_count > 1 ? "any of " : "",
                   name_ranks(awaited()));
  return text;
}

void WaitSlot::write(const ShownWait& wait) {
  uint64_t copy[sizeof words_ / 8] = {};
  std::memcpy(copy, &wait, sizeof wait);
  version_.fetch_add(1);
  for (size_t i = 0; i < std::size(copy); ++i) words_[i].store(copy[i]);
  version_.fetch_add(1);
}

std::optional<ShownWait> WaitSlot::read() const {
  const uint32_t version = version_.load();
  if (!taken.load() || version % 2 != 0) return std::nullopt;
  uint64_t copy[sizeof words_ / 8];
  for (size_t i = 0; i < std::size(copy); ++i) copy[i] = words_[i].load();
  ShownWait wait;
  std::memcpy(static_cast<void*>(&wait), copy, sizeof wait);
  if (version_.load() != version || wait.serial == 0) return std::nullopt;
  return wait;
}

std::vector<ShownWait> RankStatus::waits() const {
  std::vector<ShownWait> shown;
  for (const WaitSlot& slot : slots) {
    if (const auto wait = slot.read()) shown.push_back(*wait);
  }
  return shown;
}

std::string RankStatus::describe_last_call() const {
  const uint64_t word = last_call.load(std::memory_order_relaxed);
  if (word == 0) return "init";
  const uint64_t kind = (word & 0xffffffff) - 1;
  const auto peer = static_cast<int32_t>(word >> 32);
  if (kind == kSend) return concat("send to rank ", peer);
  if (kind == kReceive) return peer < 0 ? "recv from any rank" : concat("recv from rank ", peer);
  return kind < kFirstPurpose ? name_of(static_cast<Kind>(kind))
                              : name_of(static_cast<Purpose>(kind - kFirstPurpose));
}

size_t RankStatus::bytes(int world_size) {
  return sizeof(RankStatus) + world_size * sizeof(CountedPeer);
}

// This is a sequence lock too.
void RankStatus::write_frame_counts(uint64_t at_activity, const FrameCounts& counts) {
  counts_version.fetch_add(1);
  auto* entry = reinterpret_cast<CountedPeer*>(this + 1);
  for (const auto& [peer, count] : counts)
    entry->rank = peer, entry->sent = count.sent, entry->read = count.read, ++entry;
  counted_peers.store(counts.size());
  counted_at_activity.store(at_activity);
  counts_version.fetch_add(1);
}

std::optional<FrameCounts> RankStatus::read_frame_counts(uint64_t at_activity) const {
  const uint64_t version = counts_version.load();
  if (version == 0 || version % 2 != 0 || counted_at_activity.load() != at_activity)
    return std::nullopt;
  FrameCounts counts;
  const std::span table(reinterpret_cast<const CountedPeer*>(this + 1),
                        std::min<uint64_t>(counted_peers.load(), world_size));
  for (const CountedPeer& entry : table) counts[entry.rank] = {entry.sent, entry.read};
  if (counts_version.load() != version) return std::nullopt;
  return counts;
}

}  // namespace mesh
