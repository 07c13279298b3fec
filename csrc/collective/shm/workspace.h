#pragma once

#include <vector>

#include "collective/group_control.h"
#include "collective/transfers.h"
#include "transport/shm/shm_connection.h"

namespace mesh {

// Where the members of a group that share a host show each other their data.
//
// Each member owns two buffers and uses them in turn. In a round, everyone fills a buffer, posts
// the round's number, waits for all the others' numbers, and reads their buffers. Having seen
// everyone post round r + 1 proves that they have all finished reading round r, so that buffer is
// free again.
//
// Data for a single reader goes through that pair's two lanes instead, and the pair trades lanes
// after every round in which any were used. Each thus writes the cache lines that it has just read,
// and already has; between cores that share no cache, that is more than twice as fast as taking
// them back from a reader.
//
// The release store of the number publishes the buffer and ends this member's reads of the previous
// round. It pairs with the acquire loads of those who wait.
class Workspace {
 public:
  // One per buffer. A tiny payload shares the cache line of the number that announces it.
  struct alignas(2 * kCacheLine) Post {
    static constexpr size_t kInline = 32;

    std::atomic<uint64_t> round;  // Doubled, plus one if the owner wrote into a lane.
    Signature signature;
    alignas(16) std::byte payload[kInline];
  };

  // The two stage buffers follow it, and then a lane for each other member.
  struct alignas(kPage) Header {
    Post posts[2];
    // The round in which the owner gave up, or zero. From then on its user's buffers are void.
    alignas(2 * kCacheLine) std::atomic<uint64_t> abandoned_in;
    // Set while the owner writes into other members' buffers.
    alignas(2 * kCacheLine) std::atomic<bool> writing;
  };

  // `members` has the group's context, and those of its ranks that are on this host.
  Workspace(GroupControl& control, Group members);

  int size() const { return members_.size(); }
  int me() const { return members_.me; }
  const Tuning& tuning() const { return control_.settings().tuning; }
  size_t capacity() const { return capacity_; }
  ShmConnection& peer(int member) const { return *peers_[member]; }
  int rank_of(int member) const { return members_.ranks[member]; }

  // Starts a call. `reported` is what errors say that this rank was doing.
  void begin(Caller& caller, const Signature& reported) {
    caller_ = &caller;
    reported_ = &reported;
    open_to_writes = false;
    if (!connected_ && size() > 1) connect();
  }
  Caller& caller() const { return *caller_; }

  // This member's buffer for the coming round, and a member's for the round just passed. `bytes`,
  // the size of all that the owner puts in, decides where the buffer lies.
  std::byte* next(size_t bytes) {
    return size() == 2 ? lane_to(1 - me(), bytes) : buffer(me(), round_ + 1, bytes);
  }
  const std::byte* posted(int member, size_t bytes) const {
    return size() == 2 ? lane_from(member, bytes) : buffer(member, round_, bytes);
  }

  // The same for data whose size its readers do not know. These buffers are never a pair's lanes,
  // so writing the next one leaves the others' intact.
  Block next_stage() { return {buffer(me(), round_ + 1, capacity_), capacity_}; }
  Block staged_by(int member) const { return {buffer(member, round_, capacity_), capacity_}; }

  // Buffers for what only one member reads. `bytes`, at most lane_capacity(), is the size of the
  // writer's largest block.
  size_t lane_capacity() const { return lane_capacity_; }
  std::byte* lane_to(int member, size_t bytes) {
    wrote_lane_ |= !lanes_fit_inline(bytes);
    return lane(me(), member, round_ + 1, trades_, bytes);
  }
  const std::byte* lane_from(int member, size_t bytes) const {
    return lane(member, me(), round_, trades_ - 1, bytes);
  }

  // The first round of a collective. Throws on every member, leaving them in step, if they
  // disagree.
  void open(const Signature& signature);
  // The same without the comparison.
  std::span<const Signature> gather(const Signature& signature);
  const Signature& signature(int member) const { return signatures_[member]; }
  void sync();
  // A round that also vouches for what this member read straight from the others' own buffers.
  void sync_after_direct_reads();

  // A message to or from each of these members, as part of the current call.
  void swap(std::span<const GroupControl::Swap> swaps, int tag) {
    control_.swap(*caller_, *reported_, tag, swaps);
  }

  // What a list of transfers needs to be part of the current call.
  RunningCall running_call() const { return {control_, caller_, reported_}; }

  // Brackets writes into the other members' own buffers. Throws if one has given up on them.
  void begin_writing();
  void end_writing() { headers_[me()]->writing.store(false, std::memory_order_release); }

  // Throws why a direct copy from `member` failed with this errno.
  [[noreturn]] void fail_copy(int member, int code);
  // Call when leaving a collective half-way. On return no member touches this one's user buffers.
  void abandon();

  // Starts afresh, for the group's next generation.
  void reset();
  // Returns the memory that other members may still be reading.
  std::shared_ptr<void> memory() const { return std::make_shared<decltype(memory_)>(memory_); }

  // Whether the current call lets other members write into this one's user buffers.
  bool open_to_writes = false;

  // Room for an algorithm's pointers, so that it need not allocate.
  std::vector<const std::byte*> sources;
  std::vector<std::byte*> targets;
  std::vector<std::byte*> buffers;

 private:
  std::byte* buffer(int member, uint64_t round, size_t bytes) const {
    Header* header = headers_[member];
    if (bytes <= Post::kInline) return header->posts[round & 1].payload;
    return reinterpret_cast<std::byte*>(header + 1) + (round & 1) * capacity_;
  }

  bool lanes_fit_inline(size_t bytes) const { return bytes * (size() - 1) <= Post::kInline; }
  std::byte* lane(int writer, int reader, uint64_t round, uint64_t trades, size_t bytes) const {
    const auto index = [](int owner, int other) { return other - (other > owner); };
    if (lanes_fit_inline(bytes))
      return headers_[writer]->posts[round & 1].payload + index(writer, reader) * bytes;
    const int owner = trades & 1 ? writer : reader;
    return reinterpret_cast<std::byte*>(headers_[owner] + 1) + 2 * capacity_ +
           index(owner, writer + reader - owner) * lane_capacity_;
  }

  void connect();
  void require_not_abandoned();
  [[noreturn]] void fail_because_of(int member);
  std::vector<int> late_ranks() const;

  GroupControl& control_;
  const Group members_;
  const size_t capacity_;
  const size_t lane_capacity_;
  std::vector<ShmConnection*> peers_;  // Null for this member.
  // The last is in use. Those of earlier generations stay until all members have moved on.
  std::vector<std::shared_ptr<Arena::Allocation>> memory_;
  std::vector<Header*> headers_;
  std::vector<Signature> signatures_;
  bool connected_ = false;
  uint64_t round_ = 0;
  uint64_t trades_ = 0;
  bool wrote_lane_ = false;
  Caller* caller_ = nullptr;
  const Signature* reported_ = nullptr;
};

}  // namespace mesh
