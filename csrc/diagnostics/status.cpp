#include "diagnostics/status.h"

#include "base/call_kind.h"
#include "base/error.h"

namespace mesh {

std::string ShownWait::describe() const {
  const std::string_view where(place, strnlen(place, sizeof place));
  std::string text = concat(std::string_view(call, strnlen(call, sizeof call)),
                            where.empty() ? "" : " at ", where);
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

std::string RankStatus::describe() const {
  std::string text;
  for (const ShownWait& wait : waits())
    text += (text.empty() ? "waits in " : "; and in ") + wait.describe();
  return text.empty() ? "is not waiting in mesh; its last call was " + describe_last_call() : text;
}

}  // namespace mesh
