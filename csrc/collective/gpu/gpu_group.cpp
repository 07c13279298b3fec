#include "collective/gpu/gpu_group.h"

#include "collective/gpu/ipc_route.h"
#include "collective/gpu/nccl_route.h"

namespace mesh {
namespace {

int64_t wall_clock_microseconds() {
  return std::chrono::system_clock::now().time_since_epoch() / 1us;
}

}  // namespace

class GpuGroup::HostRound final : public GpuCall, private Payload {
 public:
  HostRound(GpuGroup& owner, Caller& caller, std::span<const Collective> calls)
      : GpuCall(owner.control_, caller, calls), owner_(owner), head_{signature} {}

  // It is the same first step as a call on the CPU takes, so that mixing the two is a mismatch.
  void rendezvous() override {
    RankStatus::add(owner_.rendezvous_count_, 1);
    own.first_arrival = own.last_arrival = wall_clock_microseconds();
    all = own;
    if (owner_.hierarchical_) {
      largest_block = owner_.hierarchical_->agree(caller, head_, *this);
      return;
    }
    static_assert(sizeof own <= Workspace::Post::kInline);
    Workspace& workspace = owner_.workspace_;
    std::memcpy(workspace.next(sizeof own), &own, sizeof own);
    workspace.open(signature);
    for (int member = 0; member < group.size(); ++member) {
      if (member != group.me) all.merge(posted_by(member));
      largest_block = std::max(largest_block, workspace.signature(member).bytes());
    }
  }

  LaunchInfo posted_by(int member) const override {
    LaunchInfo info;
    std::memcpy(&info, owner_.workspace_.posted(member, sizeof info), sizeof info);
    return info;
  }

 private:
  size_t pack(const Hop&, Block room) override {
    std::memcpy(room.data(), &all, sizeof all);
    return sizeof all;
  }
  void unpack(const Hop&, Block bytes) override {
    LaunchInfo theirs;
    if (bytes.size() != sizeof theirs) fail_garbled_step();
    std::memcpy(&theirs, bytes.data(), sizeof theirs);
    all.merge(theirs);
  }
  void deliver() override {}

  void fill_in_others(Block everyones) override {
    if (owner_.hierarchical_) return owner_.hierarchical_->share(caller, head_, everyones);
    const size_t bytes = everyones.size() / group.size();
    const auto part = [&](int member) { return everyones.subspan(member * bytes, bytes); };
    std::vector<GroupControl::Swap> swaps;
    for (int member = 0; member < group.size(); ++member) {
      if (member != group.me) swaps.push_back({group.ranks[member], part(group.me), part(member)});
    }
    control.swap(caller, signature, kBlockTag, swaps);
  }

  GpuGroup& owner_;
  const Collective head_;
};

GpuGroup::GpuGroup(GroupControl& control, Engine& engine, Workspace& workspace,
                   std::optional<Hierarchical>& hierarchical)
    : group_(control.group()),
      control_(control),
      engine_(engine),
      workspace_(workspace),
      hierarchical_(hierarchical),
      watchdog_(control, engine.gpu()) {}

void GpuGroup::run(Caller& caller, std::span<const Collective> calls) {
  Gpu& gpu = engine_.gpu().gpu();
  if (group_.size() == 1) {
    for (const Collective& call : calls) {
      if (!call.inputs.empty() && !call.outputs.empty())
        gpu.copy(call.outputs[0], call.inputs[0], call.stream);
    }
    return;
  }
  caller.release();  // The driver may block, as when its queue is full.
  HostRound gpu_call(*this, caller, calls);
  const bool captures = gpu.is_capturing(gpu_call.stream);
  gpu_call.own.any_captures = gpu_call.own.all_capture = captures;
  gpu_call.all = gpu_call.own;
  const bool has_data = std::ranges::any_of(calls, [](const Collective& call) {
    return call.signature.count != 0 || call.signature.kind == Kind::all_to_all;
  });
  // A failure in another group either finds this call being prepared, or is seen here.
  const GpuWatchdog::Preparation preparation(watchdog_, gpu_call.signature);
  engine_.gpu().require_valid_inputs();
  if (route_ && has_data && !captures) watchdog_.follow_previous_call(gpu_call.stream);
  const bool agrees =
      !route_ || !route_->runs_ahead_of_members() || engine_.settings().agree_between_hosts;
  const Instant not_before = agrees ? agree(gpu_call, has_data) : Instant{};
  control_.has_agreed = true;
  if (!has_data) return;
  try {
    if (!route_) set_up(gpu_call);
    if (captures) return capture(gpu_call);
    watchdog_.launch(gpu_call, not_before, [&] { route_->run(gpu_call); });
  } catch (const Error& error) {
    require_intact();  // If the watchdog has ended this call, it knows why.
    throw error.may_be_a_death ? control_.prefer_death_to(error) : error;
  }
}

Instant GpuGroup::agree(GpuCall& gpu_call, bool has_data) {
  const Instant arrived = Clock::now();
  gpu_call.is_prepared = route_ && has_data;
  try {
    if (gpu_call.is_prepared) route_->prepare(gpu_call);
    gpu_call.rendezvous();
    if (gpu_call.all.any_captures != gpu_call.all.all_capture) {
      gpu_call.refuse(concat("only some members of a group are capturing ",
                             describe(gpu_call.signature, group_),
                             " in a CUDA graph. Either all must, or none. No data was changed"));
    }
  } catch (...) {
    if (gpu_call.is_prepared && !gpu_call.own.any_captures) watchdog_.note_refused_call();
    throw;
  }
  const std::chrono::microseconds age(wall_clock_microseconds() - gpu_call.all.last_arrival);
  return std::max<Instant>(arrived, Clock::now() - std::max(age, 0us));
}

void GpuGroup::set_up(GpuCall& gpu_call) {
  std::shared_ptr<GpuWatchdog::Completion> completion;
  gpu_call.together([&] {
    completion = std::make_shared<GpuWatchdog::Completion>(engine_.gpu().gpu(), engine_.arena());
  });
  route_ = choose_route(gpu_call);
  route_name_.store(route_->name());
  watchdog_.start(*route_, std::move(completion));
  if (!gpu_call.own.any_captures) watchdog_.follow_previous_call(gpu_call.stream);
}

void GpuGroup::capture(GpuCall& gpu_call) {
  if (!route_->runs_ahead_of_members()) {
    gpu_call.refuse(concat(describe(gpu_call.signature, group_),
                           " cannot be captured in a CUDA graph: its members share a GPU, and so "
                           "their hosts take part in every call. Give each rank a GPU of its own"));
  }
  watchdog_.note_capture(gpu_call.signature);
  route_->run(gpu_call);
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
    gpu_call.refuse(
        concat("ranks ", first->second, " and ", group_.ranks[member],
               " share a GPU, which NCCL refuses, and ",
               hierarchical_ ? "a group that spans hosts" : "MESH_CUDA_IPC=0",
               " needs NCCL. Give each rank a GPU of its own, as with init(device='auto')"));
  }
  return std::make_unique<NcclRoute>(transport.gpu(), transport.reducer(), transport.launch_order(),
                                     gpu_call);
}

void GpuGroup::await_verdict(Caller& caller, const Signature& call) {
  control_.poll_until(caller, call, [&] { return has_judged_ended_work(); });
  require_intact();
}

void GpuGroup::finish(Caller& caller) {
  engine_.progress().wait(caller, [&] { return watchdog_.try_finish(); });
}

void GpuGroup::reset() {
  watchdog_.reset();
  route_.reset();
  route_name_.store(nullptr);
}

}  // namespace mesh
