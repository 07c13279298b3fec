#include "collective/gpu/gpu_group.h"

#include "collective/gpu/ipc_route.h"
#include "collective/gpu/nccl_route.h"

namespace mesh {

struct GpuGroup::Completion {
  Completion(Gpu& gpu, Arena& arena)
      : gpu(gpu), page(arena.allocate(kPage)), pinned(gpu, page->block), ended(gpu) {}

  std::atomic<uint32_t>& word() const {
    return *reinterpret_cast<std::atomic<uint32_t>*>(page->block.data());
  }
  bool has_finished(uint32_t operation) const {
    return static_cast<int32_t>(word().load(std::memory_order_acquire) - operation) >= 0;
  }
  void mark_end() {
    gpu.call("signal from a stream", &cu::Driver::cuStreamWriteValue32, stream,
             pinned.address_of(&word()), launched, cu::kWriteAfterFence);
    ended.record(stream);
  }

  Gpu& gpu;
  const std::unique_ptr<Arena::Allocation> page;
  const Pinned pinned;
  // Of the latest call. These belong to the thread whose turn it is.
  GpuEvent ended;
  GpuStream stream = nullptr;
  uint32_t launched = 0;
};

class GpuGroup::HostRound final : public GpuCall {
 public:
  HostRound(GpuGroup& owner, Caller& caller, const Collective& call)
      : GpuCall(owner.control_, caller, call), owner_(owner) {}

  std::span<const Signature> gather(const Signature& own) override {
    if (!owner_.hierarchical_) return owner_.workspace_.gather(own);
    return gathered_ = share(own);
  }

  // The same first step as a call on the CPU takes, so that mixing the two is a mismatch.
  void agree() {
    if (owner_.hierarchical_) {
      largest_block = owner_.hierarchical_->agree(caller, call);
      return;
    }
    const std::span<const Signature> signatures = gather(call.signature);
    require_agreement(signatures, group);
    for (const Signature& signature : signatures)
      largest_block = std::max(largest_block, signature.bytes());
  }

 private:
  void fill_in_others(Block all) override {
    if (owner_.hierarchical_) return owner_.hierarchical_->share(caller, call, all);
    const size_t bytes = all.size() / group.size();
    const auto part = [&](int member) { return all.subspan(member * bytes, bytes); };
    std::vector<GroupControl::Swap> swaps;
    for (int member = 0; member < group.size(); ++member) {
      if (member != group.me) swaps.push_back({group.ranks[member], part(group.me), part(member)});
    }
    control.swap(caller, call.signature, kBlockTag, swaps);
  }

  GpuGroup& owner_;
  std::vector<Signature> gathered_;
};

GpuGroup::GpuGroup(GroupControl& control, Engine& engine, Workspace& workspace,
                   std::optional<Hierarchical>& hierarchical)
    : group_(control.group()),
      control_(control),
      engine_(engine),
      workspace_(workspace),
      hierarchical_(hierarchical),
      watcher_([this] { return watch(); }) {}

void GpuGroup::run(Caller& caller, const Collective& call) {
  if (group_.size() == 1) {
    if (!call.inputs.empty() && !call.outputs.empty())
      engine_.gpu().gpu().copy(call.outputs[0], call.inputs[0], call.stream);
    return;
  }
  caller.release();  // The driver may block, as when its queue is full.
  HostRound gpu_call(*this, caller, call);
  const bool agrees =
      !route_ || !route_->runs_ahead_of_members() || engine_.settings().agree_between_hosts;
  if (agrees) gpu_call.agree();
  control_.has_agreed = true;
  if (call.signature.count == 0 && call.signature.kind != Kind::all_to_all) return;
  try {
    if (!route_) {
      std::shared_ptr<Completion> completion;
      gpu_call.together(
          [&] { completion = std::make_shared<Completion>(engine_.gpu().gpu(), engine_.arena()); });
      auto chosen = choose_route(gpu_call);
      const std::lock_guard lock(mutex_);
      completion_ = std::move(completion);
      route_ = std::move(chosen);
    }
    launch(gpu_call);
  } catch (const Error& error) {
    require_intact();  // If the watcher has ended this call, it knows why.
    throw error.may_be_a_death ? control_.prefer_death_to(error) : error;
  }
}

void GpuGroup::launch(GpuCall& gpu_call) {
  const Collective& call = gpu_call.call;
  // The route's buffers serve one call after another, whatever their streams.
  if (std::exchange(completion_->stream, call.stream) != call.stream)
    completion_->ended.hold_up(call.stream);
  const auto set_deadline = [&](Duration allowance) {
    const std::lock_guard lock(mutex_);
    if (!in_flight_.empty())
      in_flight_.back().deadline =
          deadline_after(gpu_call.caller.timeout(), Clock::now() + allowance);
  };
  {
    // Watched from now on, since this thread may block behind its own stream.
    const std::lock_guard lock(mutex_);
    in_flight_.push_back({++completion_->launched, call.signature, kNever});
  }
  set_deadline(1s);  // So that the host's own timeout, which names the late ranks, comes first.
  watcher_.kick();
  try {
    route_->run(gpu_call);
  } catch (...) {
    completion_->mark_end();
    throw;
  }
  set_deadline(0s);
  completion_->mark_end();
}

std::unique_ptr<GpuRoute> GpuGroup::choose_route(GpuCall& gpu_call) {
  GpuTransport& transport = engine_.gpu();
  struct PeerInfo {
    cu::Uuid gpu;
    uint64_t nccl_host;  // NCCL takes ranks with different NCCL_HOSTIDs for different hosts.
  };
  const char* host_id = std::getenv("NCCL_HOSTID");
  const std::vector<PeerInfo> infos = gpu_call.share(
      PeerInfo{transport.gpu().uuid(), std::hash<std::string>()(host_id ? host_id : "")});
  std::map<std::string, int> users;
  for (int member = 0; member < group_.size(); ++member) {
    const std::string identity(reinterpret_cast<const char*>(&infos[member]), sizeof(PeerInfo));
    const auto [first, is_new] = users.emplace(identity, group_.ranks[member]);
    if (is_new) continue;
    if (!hierarchical_ && engine_.settings().cuda_ipc)
      return std::make_unique<IpcRoute>(transport.gpu(), transport.reducer(), gpu_call);
    Error error(
        Failure::other,
        concat("ranks ", first->second, " and ", group_.ranks[member],
               " share a GPU, which NCCL refuses, and ",
               hierarchical_ ? "a group that spans hosts" : "MESH_CUDA_IPC=0",
               " needs NCCL. Give each rank a GPU of its own, as with init(device='auto')"));
    error.unanimous = true;
    throw error;
  }
  return std::make_unique<NcclRoute>(transport.gpu(), transport.reducer(), transport.launch_order(),
                                     gpu_call);
}

bool GpuGroup::watch() {
  std::unique_lock lock(mutex_);
  if (in_flight_.empty()) return false;
  const bool had_failed = failure_.has_value();
  retire_finished();
  if (!in_flight_.empty() && failure_) {
    route_->cut_short();  // Again, in case a slow member has since set its counter back.
  } else if (!in_flight_.empty() && Clock::now() >= next_look_) {
    next_look_ = Clock::now() + kTick;
    if (const auto failure = find_failure(in_flight_.front()))
      cut_short(in_flight_.front().signature, *failure);
  }
  if (had_failed || !failure_) return true;
  const Error failure = *failure_;
  lock.unlock();
  // After a cancellation the members know already, and may be in the next generation.
  if (failure.failure != Failure::cancelled) control_.give_up(departure_for(failure), &failure);
  return true;
}

void GpuGroup::retire_finished() {
  if (in_flight_.empty()) return;
  const Signature oldest = in_flight_.front().signature;
  while (!in_flight_.empty() && completion_->has_finished(in_flight_.front().number)) {
    in_flight_.pop_front();
    abandoned_since_ = kNever;
  }
  try {
    // Afterwards, because work also ends by being cut short.
    if (!failure_) route_->check();
  } catch (const Error& error) {
    const Error cause = control_.prefer_death_to(error);
    cut_short(oldest, control_.find_failure(oldest).value_or(cause));
  }
}

std::optional<Error> GpuGroup::find_failure(const Operation& oldest) {
  const Instant now = Clock::now();
  if (std::ranges::any_of(in_flight_,
                          [&](const Operation& operation) { return now >= operation.deadline; })) {
    return Error(Failure::timeout, "its timeout passed before every member's GPU had got that far");
  }
  const auto failure = control_.find_failure(oldest.signature);
  if (!failure || failure->failure == Failure::peer_died) return failure;
  // A member has given up, but perhaps only on a later call than this.
  abandoned_since_ = std::min(abandoned_since_, now);
  const auto has_left = [&](int rank) { return control_.has_left(rank); };
  const bool may_never_end =
      route_->runs_ahead_of_members() || std::ranges::any_of(group_.ranks, has_left);
  return may_never_end && now - abandoned_since_ > 1s ? failure : std::nullopt;
}

void GpuGroup::cut_short(const Signature& call, const Error& cause) {
  failure_ = Error(cause.failure,
                   concat("on rank ", engine_.rank(), ", the results of ", describe(call, group_),
                          " and of the group's later collectives are not valid: ", cause.what()),
                   cause.rank);
  // Before the streams go on, so that whoever reads the results has been told.
  failed_.store(true, std::memory_order_release);
  Caller().warn(failure_->what());
  route_->cut_short();
}

void GpuGroup::throw_failure() const {
  const std::lock_guard lock(mutex_);
  throw failure_.value_or(Error(Failure::other, "a collective on the GPU was cut short"));
}

bool GpuGroup::is_busy() const {
  const std::lock_guard lock(mutex_);
  return !in_flight_.empty();
}

const char* GpuGroup::route_name() const {
  const std::lock_guard lock(mutex_);
  return route_ ? route_->name() : nullptr;
}

void GpuGroup::finish(Caller& caller) {
  const auto finished = [&] {
    std::unique_lock lock(mutex_);
    if (!route_ || failure_) return true;
    if (in_flight_.empty()) return route_->is_flushed();
    const auto completion = completion_;
    lock.unlock();
    return completion->ended.has_failed();  // Then the GPU will never get there.
  };
  engine_.progress().wait(caller, finished);
}

void GpuGroup::reset() {
  std::unique_lock lock(mutex_);
  if (!route_) return;
  retire_finished();
  if (!in_flight_.empty() && !failure_)
    cut_short(in_flight_.front().signature,
              Error(Failure::other, "the group was closed before its GPU had finished"));
  const auto is_idle = [completion = std::move(completion_)] { return completion->ended.over(); };
  route_->retire(is_idle);
  engine_.gpu().gpu().retire(nullptr, is_idle);  // It holds the page that the stream writes to.
  route_.reset();
  in_flight_.clear();
  failure_.reset();
  failed_.store(false);
}

}  // namespace mesh
