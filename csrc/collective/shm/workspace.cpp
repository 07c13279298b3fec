#include "collective/shm/workspace.h"

#include <thread>
#include <utility>

#include "p2p/direct_copy.h"

namespace mesh {

static_assert(offsetof(Workspace::Post, payload) + Workspace::Post::kInline == kCacheLine);

Workspace::Workspace(GroupControl& control, Group members)
    : sources(members.size()),
      targets(members.size()),
      buffers(members.size()),
      control_(control),
      members_(std::move(members)),
      // Every member needs a lane of at least a cache line.
      capacity_(round_up(std::max<size_t>(tuning().stage_bytes, size() * kCacheLine), kCacheLine)),
      lane_capacity_(round_down(capacity_ / std::max(size() - 1, 1), kCacheLine)),
      peers_(size()),
      headers_(size()),
      signatures_(size()) {}

void Workspace::connect() {
  PeerTable& table = control_.progress().peers();
  const size_t bytes = round_up(sizeof(Header) + 3 * capacity_, kPage);
  memory_.push_back(table.endpoint().arena()->allocate(bytes));
  headers_[me()] = reinterpret_cast<Header*>(memory_.back()->block.data());
  std::vector<uint64_t> offsets(size(), memory_.back()->offset);
  const auto offset_of = [&](int member) { return bytes_of(offsets[member]); };

  std::vector<GroupControl::Swap> swaps;
  for (int member = 0; member < size(); ++member) {
    if (member != me()) swaps.push_back({rank_of(member), offset_of(me()), offset_of(member)});
  }
  swap(swaps, kWorkspaceTag);
  memory_.erase(memory_.begin(), memory_.end() - 1);
  for (int member = 0; member < size(); ++member) {
    if (member == me()) continue;
    peers_[member] = table.find_local(rank_of(member)).get();
    headers_[member] = reinterpret_cast<Header*>(
        peer(member).arena().at(round_down(offsets[member], kPage), bytes));
  }
  // The members choose an algorithm by the routes that are open, so both sides must know them.
  const auto unready = [&] {
    std::vector<int> ranks;
    for (int member = 0; member < size(); ++member) {
      if (member != me() && !peer(member).is_ready()) ranks.push_back(rank_of(member));
    }
    return ranks;
  };
  control_.wait(*caller_, *reported_, [&] { return unready().empty(); }, unready);
  connected_ = true;
}

void Workspace::reset() {
  connected_ = wrote_lane_ = false;
  round_ = trades_ = 0;
}

void Workspace::open(const Signature& signature) { require_agreement(gather(signature), members_); }

std::span<const Signature> Workspace::gather(const Signature& signature) {
  headers_[me()]->posts[(round_ + 1) & 1].signature = signature;
  sync();
  // A post that its owner has abandoned may be of a cancelled scope, and this call of a later one.
  if (caller_->scope()) require_not_abandoned();
  control_.has_agreed |= size() == control_.group().size();
  for (int member = 0; member < size(); ++member) {
    signatures_[member] =
        member == me() ? signature : headers_[member]->posts[round_ & 1].signature;
  }
  return signatures_;
}

void Workspace::sync() {
  const uint64_t round = ++round_;
  headers_[me()]->posts[round & 1].round.store(2 * round + wrote_lane_, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (ShmConnection* other : peers_) {
    if (other) other->doorbell().ring_after_fence();
  }
  int arrived = 0;
  bool trade = std::exchange(wrote_lane_, false);
  const auto all_arrived = [&] {
    for (; arrived < size(); ++arrived) {
      if (arrived == me()) continue;
      const uint64_t word =
          headers_[arrived]->posts[round & 1].round.load(std::memory_order_acquire);
      if (word / 2 != round) return false;
      trade |= word % 2;
    }
    return true;
  };
  control_.wait(*caller_, *reported_, all_arrived, [&] { return late_ranks(); });
  trades_ += trade;
}

std::vector<int> Workspace::late_ranks() const {
  std::vector<int> ranks;
  for (int member = 0; member < size(); ++member) {
    if (headers_[member]->posts[round_ & 1].round.load(std::memory_order_acquire) / 2 != round_)
      ranks.push_back(rank_of(member));
  }
  return ranks;
}

void Workspace::sync_after_direct_reads() {
  sync();
  // The fence in sync() came after our reads. So a member that is not marked yet had not returned
  // to its user while we read.
  require_not_abandoned();
}

void Workspace::require_not_abandoned() {
  for (int member = 0; member < size(); ++member) {
    const uint64_t round = headers_[member]->abandoned_in.load();
    if (round != 0 && round <= round_) fail_because_of(member);
  }
}

void Workspace::begin_writing() {
  // Sequentially consistent, as in abandon(): we see its mark, or it sees ours and waits.
  headers_[me()]->writing.store(true);
  for (int member = 0; member < size(); ++member) {
    if (headers_[member]->abandoned_in.load() != 0) end_writing(), fail_because_of(member);
  }
}

void Workspace::abandon() {
  if (!connected_) return;
  end_writing();
  headers_[me()]->abandoned_in.store(std::max<uint64_t>(round_, 1));
  // On a weakly ordered processor, the user's next writes could otherwise show before that mark.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!open_to_writes) return;
  for (int member = 0; member < size(); ++member) {
    while (member != me() && headers_[member]->writing.load() &&
           peer(member).state() == PeerState::alive) {
      std::this_thread::sleep_for(50us);
    }
  }
}

void Workspace::fail_copy(int member, int code) {
  if (code != ESRCH && headers_[member]->abandoned_in.load() == 0)
    throw direct_copy_error(rank_of(member), code);
  fail_because_of(member);
}

void Workspace::fail_because_of(int member) {
  // The member's own account, or the news of its death, is about to arrive.
  for (;;) {
    control_.wait(
        *caller_, *reported_, [] { return false; }, [&] { return std::vector{rank_of(member)}; });
  }
}

}  // namespace mesh
