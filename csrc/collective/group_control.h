#pragma once

#include "collective/collective.h"
#include "runtime/messenger.h"

namespace mesh {

// How the members of a group wait for each other in collectives, give up on one, and go on.
//
// A member that leaves a collective half-way tells the others, and the group's generation is then
// abandoned. After a timeout, an interrupt or a death, that is the end of the group's collectives.
// After a cancellation, each member moves to the next generation when it next enters one, with a
// new workspace, and with messages that those of the old generation cannot match.
class GroupControl {
 public:
  struct Swap {
    int rank;
    Block outgoing;
    Block incoming;
  };

  GroupControl(const Group& group, Progress& progress, Messenger& messenger)
      : group_(group), progress_(progress), messenger_(messenger) {}

  const Group& group() const { return group_; }
  const Settings& settings() const { return progress_.settings(); }
  Progress& progress() const { return progress_; }
  Messenger& messenger() const { return messenger_; }

  // Between hosts, these ranks hear from the other members only through this one.
  void set_dependents(std::vector<int> ranks) { dependents_ = std::move(ranks); }

  // Waits inside the collective `call`, and throws if it times out or can no longer finish.
  // `awaited` lists the ranks that it still needs. If one of them is enough to end this wait, that
  // is `next_needed`.
  void wait(Caller& caller, const Signature& call, FunctionRef<bool> ready,
            FunctionRef<std::vector<int>> awaited, std::optional<int> next_needed = {});
  // The same for something that the GPU or NCCL does, which rings no doorbell.
  void poll_until(Caller& caller, const Signature& call, FunctionRef<bool> ready);
  // Sends a message to each rank and receives one from it, as part of `call`, unless it is empty.
  void swap(Caller& caller, const Signature& call, int tag, std::span<const Swap> swaps);
  // Whether wait() has a better error than that of a message to or from this rank.
  bool explains_failure_of(int rank);

  // Tells the other members that this one has given up on the group's collectives.
  // Departure::generation counts from the present one.
  void give_up(Departure departure, const Error* error = nullptr);
  // The same, and fails the GPU's sends that are under way. Returns whether there were any.
  bool give_up_on_gpu(Departure departure, const Error& error);
  // Ends this rank's part in the group. `memory` is kept until no member can be reading it.
  void leave(std::shared_ptr<void> memory);

  // These are for the GPU. They do not wait for the engine's lock, because its holder may be stuck
  // behind the very work that they are asked about.
  bool has_left(int rank) const { return progress_.peers().state(rank) != PeerState::alive; }
  bool has_died(int rank) const { return is_death(progress_.peers().state(rank)); }
  struct News {
    bool is_complete;              // False if the engine's lock was taken.
    std::optional<Error> failure;  // Why work that the GPU has for the call may never end.
    bool is_urgent = false;        // That work may soon end with garbage.
  };
  News read_news(const Signature& call);
  // A transport's error is often the first sign of a death. This returns PeerDied if a member has
  // died, and may sleep for a second to find out.
  Error prefer_death_to(const Error& error) const;

  // The rest is for cancel scopes. Unless Progress::has_cancellations(), none of it is needed.

  // Whether the scope can run no more collectives in this group, and why.
  std::optional<Error> cancellation(uint64_t scope, const Signature& call);
  // The running collective ends half-way, so the generation is abandoned.
  void abandon_running(const ScopePtr& scope);
  // This rank leaves out a collective of the scope, which others may have begun. Once it has left
  // the scope, this has an effect only with `is_owed`.
  void skip(const ScopePtr& scope, bool is_owed = false);
  // Waits until no member is in a scope that was cancelled here before the collective was `called`.
  // Returns the generation in which the collective will run.
  uint32_t await_generation(Caller& caller, const Signature& call, Instant called = kNever);
  // Whether await_generation() might return a later generation than the present one.
  bool expects_renewal();
  // Moves to that generation. Returns whether this rank took part in a scope that ended the others.
  bool renew(uint32_t generation);
  // Starts a new generation with a message from each member. So each then knows all the scopes
  // whose collectives the others have skipped, and none of those can pair with a later scope's.
  void meet(Caller& caller, const Signature& call);
  // Throws if the caller's collective belongs with one that the other members have cancelled.
  void require_not_overtaken(Caller& caller, const Signature& call);
  // The user has been given an error for the cancellation that ended the present generation.
  void note_reported() { reported_generation_ = group_.generation; }

  // These belong to the thread that runs the group's collective.
  void note_finished() { RankStatus::add(finished_, 1); }
  bool has_agreed = false;  // The running one has heard from all, and may have written outputs.

 private:
  using Lock = Progress::Lock;

  std::optional<Error> find_failure(uint64_t scope, std::span<const int> awaited,
                                    const Signature& call);
  std::optional<Error> find_remote_death(const Signature& call);
  const Membership::Abandonment* find_abandonment(const Lock& lock) const;
  void give_up(const Lock& lock, Departure departure, const Error* error);
  void abandon(const Lock& lock, const ScopePtr& scope);
  Error timeout_error(Caller& caller, const Signature& call, std::span<const int> awaited);
  std::vector<int> trace_late_ranks(std::span<const int> awaited);
  void tell_dependents(std::span<const int> awaited, std::vector<int>& last_told);
  // This dials every member, so it is only for failures.
  void notify_members(const Lock& lock, Departure departure, const CancelScope* scope = nullptr);
  std::vector<int> members_winding_down(uint64_t own_scope, Instant called);

  const Group& group_;
  Progress& progress_;
  Messenger& messenger_;
  std::vector<int> dependents_;
  std::atomic<uint64_t> finished_{0};  // This counts the collectives of the present generation.
  // This is the latest cancellation of a scope that this rank was no part of.
  std::optional<Membership::Abandonment> foreign_cancellation_;
  std::optional<uint32_t> reported_generation_;
};

}  // namespace mesh
