#include "runtime/cancellation.h"

#include <algorithm>

namespace mesh {
namespace {

// A record is needed until the scope's last frames have been read, which is long before this many
// further scopes have been cancelled.
constexpr size_t kScopesKept = 1 << 14;
constexpr size_t kNameUsesKept = 1 << 12;

std::span<const int> needed_ranks(const Request& request) {
  return request.peer == kAnySource ? request.group->ranks : std::span(&request.peer, 1);
}

}  // namespace

Cancellation::Scope& Cancellation::record_of(uint64_t scope) {
  in_use_.store(true, std::memory_order_release);
  if (scopes_.contains(scope)) return scopes_[scope];
  for (; oldest_first_.size() >= kScopesKept; oldest_first_.pop_front()) {
    scopes_.erase(oldest_first_.front());
    still_inside_.erase(oldest_first_.front());
    protocol_.inbox.forget_scope(oldest_first_.front());
  }
  oldest_first_.push_back(scope);
  return scopes_[scope];
}

bool Cancellation::is_cancelled_here(uint64_t scope) const {
  const auto found = scopes_.find(scope);
  return found != scopes_.end() && found->second.is_cancelled_here;
}

bool Cancellation::begin(uint64_t scope, const std::vector<int>& participants) {
  Scope& record = record_of(scope);
  if (std::exchange(record.is_cancelled_here, true)) return false;
  record.cancelled_at = Clock::now();
  std::set<int>& inside = still_inside_[scope] = {protocol_.rank()};
  for (const int rank : participants) {
    if (!record.leavers.contains(rank)) inside.insert(rank);
  }
  catch_up(record);
  protocol_.inbox.discard_scope(scope);
  return true;
}

void Cancellation::announce(uint64_t scope, const std::string& reason, Peer& peer) {
  for (const NameUse& use : recent_names_) {
    if (use.scope != scope) continue;
    peer.outbox.notify({.kind = FrameKind::name_count,
                        .tag = static_cast<int32_t>(use.count),
                        .context = use.name,
                        .count = scope});
  }
  const size_t bytes = std::min(reason.size(), peer.connection->out.largest_payload());
  peer.outbox.notify({.kind = FrameKind::scope_left, .count = scope}, reason.data(), bytes);
}

void Cancellation::on_frame(int source, const Frame& frame) {
  const uint64_t scope = frame.header.count;
  if (scope == 0) throw ProtocolError("a frame cancels no scope");
  Scope& record = record_of(scope);
  if (frame.header.kind == FrameKind::name_count) {
    uint32_t& count = record.name_counts[frame.header.context];
    count = std::max(count, static_cast<uint32_t>(frame.header.tag));
    // While this rank is inside the scope, it may yet use the name as the sender did.
    if (record.is_cancelled_here) catch_up(record);
    return;
  }
  const std::string reason(reinterpret_cast<const char*>(frame.payload), frame.bytes);
  record.leavers.insert_or_assign(source, Leaver{reason, protocol_.inbox.next_order()});
  note_left(scope, source);
  fail_requests_that_need(scope, source);
}

void Cancellation::note_left(uint64_t scope, int rank) {
  if (rank != protocol_.rank())
    record_of(scope).leavers.emplace(rank,
                                     Leaver{"has left the call", protocol_.inbox.next_order()});
  const auto found = still_inside_.find(scope);
  if (found == still_inside_.end()) return;
  found->second.erase(rank);
  if (found->second.empty()) still_inside_.erase(found);
}

bool Cancellation::has_left(uint64_t scope) const {
  const auto found = still_inside_.find(scope);
  return is_cancelled_here(scope) &&
         (found == still_inside_.end() || !found->second.contains(protocol_.rank()));
}

void Cancellation::on_gone(int rank) {
  for (auto& [scope, inside] : still_inside_) inside.erase(rank);
  std::erase_if(still_inside_, [](const auto& entry) { return entry.second.empty(); });
}

void Cancellation::fail_requests_that_need(uint64_t scope, int rank) {
  std::vector<Request*> requests = protocol_.requests();
  // A receive that has its message is left to end by itself.
  std::erase_if(requests, [&](const Request* request) {
    return request->scope != scope || request->arrival ||
           std::ranges::count(needed_ranks(*request), rank) == 0;
  });
  for (Request* request : requests)
    protocol_.cancel(*request, *failure(scope, {&rank, 1}, [&] { return request->describe(); }));
}

std::optional<Error> Cancellation::failure(uint64_t scope, std::span<const int> ranks,
                                           FunctionRef<std::string> call) const {
  const auto found = scopes_.find(scope);
  if (found == scopes_.end()) return std::nullopt;
  const Scope& record = found->second;
  for (const int rank : ranks) {
    const auto leaver = record.leavers.find(rank);
    if (leaver == record.leavers.end()) continue;
    return Error(Failure::cancelled,
                 concat("rank ", protocol_.rank(), " cannot finish ", call(), ": rank ", rank, " ",
                        leaver->second.reason),
                 rank);
  }
  if (!record.is_cancelled_here) return std::nullopt;
  return Error(Failure::cancelled,
               concat(call(), " did not finish: the call that started it has failed"));
}

std::optional<Error> Cancellation::refusal(const Request& receive) const {
  const auto found = scopes_.find(receive.scope);
  if (found == scopes_.end()) return std::nullopt;
  const Scope& record = found->second;
  const ArrivalPtr waiting = protocol_.inbox.unexpected().find(receive.group->context, receive.tag,
                                                               receive.generation, receive.peer);
  if (waiting && !record.is_cancelled_here && !waiting->is_withdrawn()) {
    // What a rank had sent before it left can still be received.
    const auto leaver = record.leavers.find(waiting->source);
    if (leaver == record.leavers.end() || waiting->order < leaver->second.order)
      return std::nullopt;
  }
  return failure(receive.scope, needed_ranks(receive), [&] { return receive.describe(); });
}

std::set<int> Cancellation::winding_down(uint64_t own, Instant before) const {
  std::set<int> ranks;
  for (const auto& [scope, inside] : still_inside_) {
    if (scope != own && scopes_.at(scope).cancelled_at <= before)
      ranks.insert(inside.begin(), inside.end());
  }
  return ranks;
}

void Cancellation::note_abandoned(uint64_t scope, uint64_t context) {
  in_use_.store(true, std::memory_order_release);
  if (scope != 0)
    abandonments_[context] += record_of(scope).abandoned_groups.insert(context).second;
}

bool Cancellation::has_abandoned(uint64_t scope, uint64_t context) const {
  const auto found = scopes_.find(scope);
  return found != scopes_.end() && found->second.abandoned_groups.contains(context);
}

uint32_t Cancellation::count_name(uint64_t name, bool advance, uint64_t scope) {
  uint32_t& count = name_counts_[name];
  if (!advance) return count;
  if (scope != 0) recent_names_.push_back({scope, name, count + 1});
  if (recent_names_.size() > kNameUsesKept) recent_names_.pop_front();
  return count++;
}

void Cancellation::catch_up(Scope& record) {
  for (const auto& [name, count] : std::exchange(record.name_counts, {}))
    name_counts_[name] = std::max(name_counts_[name], count);
}

}  // namespace mesh
