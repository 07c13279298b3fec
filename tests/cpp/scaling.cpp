#include "scaling.h"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>

#include "ranks.h"

namespace mesh::test {
namespace {

// The sizes that matter here are the defaults of mesh/_settings.py.
Settings real_settings() {
  Settings settings = tiny_settings();
  Tuning& tuning = settings.tuning;
  tuning.ring_bytes = 512 << 10;
  tuning.eager_bytes = 32 << 10;
  tuning.frame_bytes = 16 << 10;
  tuning.network_bytes = 4 << 20;
  tuning.piggyback_bytes = 256 << 10;
  tuning.network_piece_bytes = 512 << 10;
  return settings;
}

size_t count_sockets() {
  size_t sockets = 0;
  std::error_code has_closed;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    sockets += std::stoi(entry.path().filename()) > 2 && entry.is_socket(has_closed);
  return sockets;
}

Cost cost_so_far(Engine& engine) {
  const auto connections = engine.peers().endpoint().connections();
  Cost cost{0, connections.size(), count_sockets(), engine.peers().notice_count()};
  const Progress::QuietLock lock(engine.progress());
  for (const auto& connection : connections) cost.messages += connection->frames_posted();
  return cost;
}

// Member i's block for member j holds 1000 i + j, and a single block is the one for member 0.
void run_collective(Communicator& group, Kind kind) {
  const int me = group.group().me, size = group.group().size(), root = size / 3;
  const int32_t sum = 500 * size * (size - 1);
  std::vector<int32_t> input = numbers(1, 1000 * me), expected;
  const auto from_each = [&](int to) {
    for (int from = 0; from < size; ++from) expected.push_back(1000 * from + to);
  };
  Signature signature{kind, DType::int32};
  if (kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::reduce_scatter)
    signature.reduction = Reduction::sum;
  if (kind == Kind::broadcast || kind == Kind::reduce || kind == Kind::gather ||
      kind == Kind::scatter)
    signature.root = root;
  if (kind == Kind::scatter || kind == Kind::reduce_scatter || kind == Kind::all_to_all)
    input = numbers(size, 1000 * me);
  if (kind == Kind::barrier || ((kind == Kind::broadcast || kind == Kind::scatter) && me != root))
    input.clear();

  if (kind == Kind::all_reduce || (kind == Kind::reduce && me == root)) expected = {sum};
  if (kind == Kind::broadcast && me != root) expected = {1000 * root};
  if (kind == Kind::all_gather || (kind == Kind::gather && me == root)) from_each(0);
  if (kind == Kind::scatter) expected = {1000 * root + me};
  if (kind == Kind::reduce_scatter) expected = {sum + size * me};
  if (kind == Kind::all_to_all) from_each(me);

  std::vector<int32_t> output(expected.size(), -1);
  std::vector<Block> inputs, outputs;
  for (int32_t& value : input) inputs.push_back(bytes_of(value));
  for (int32_t& value : output) outputs.push_back(bytes_of(value));
  SingleCall call(make_collective(signature, inputs, outputs, me));
  Caller caller;
  group.run(caller, call);
  CHECK(output == expected);
}

}  // namespace

std::array<Cost, kCountedCalls.size()> count_costs(int hosts) {
  using Costs = std::array<Cost, kCountedCalls.size()>;
  void* shared = mmap(nullptr, hosts * sizeof(Costs), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared != MAP_FAILED);
  const std::span by_rank(static_cast<Costs*>(shared), hosts);
  const Counter arrivals;

  run_world(numbers(hosts, 0), [&](World world, std::vector<Descriptor> listeners) {
    const auto engine = std::make_shared<Engine>(std::move(world), std::move(listeners),
                                                 real_settings(), Engine::GpuOptions{});
    Caller caller;
    size_t call = 0, messages = 0;
    int meetings = 0;
    const auto record = [&] {
      Cost& cost = by_rank[engine->rank()][call++] = cost_so_far(*engine);
      cost.messages -= std::exchange(messages, cost.messages);
    };
    // No rank counts while another is still in the call, or already in the next.
    const auto record_together = [&] {
      arrivals.meet(++meetings * hosts);
      record();
      arrivals.meet(++meetings * hosts);
    };

    CHECK(engine->await_neighbours(caller).empty());
    const auto group = engine->open(0, numbers(hosts, 0), kForever);
    record_together();
    for (const Kind kind :
         {Kind::all_reduce, Kind::barrier, Kind::broadcast, Kind::reduce, Kind::all_gather,
          Kind::gather, Kind::scatter, Kind::reduce_scatter, Kind::all_to_all}) {
      CHECK(std::string_view(name_of(kind)) == kCountedCalls[call]);
      run_collective(*group, kind);
      record_together();
    }
    engine->close(*group, caller);
    // The count includes what a rank passes on later, until it has forgotten the group.
    Progress& progress = engine->progress();
    progress.wait(caller,
                  [&] { return !Progress::QuietLock(progress)->membership.has_absences(); });
    record_together();
    engine->shutdown(caller, PeerState::shut_down);
    record();
  });

  Costs most{};
  for (const Costs& costs : by_rank) {
    for (size_t call = 0; call < most.size(); ++call) {
      for (const auto field : {&Cost::messages, &Cost::connections, &Cost::sockets, &Cost::notices})
        most[call].*field = std::max(most[call].*field, costs[call].*field);
    }
  }
  munmap(shared, by_rank.size_bytes());
  return most;
}

}  // namespace mesh::test
