// A simulated NCCL, as unforgiving as the real one may be.
//
// A send waits until its receive runs. All of a process's groups run one at a time, in the order of
// their launches, over all communicators. Work that needs a dead rank ends only by an abort, and an
// abort waits for all work. A group is launched only once ncclInProgress has been polled away.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>

#include "device/nccl/library.h"
#include "simulation.h"

using namespace sim;

namespace {

constexpr int kMostRanks = 8;
constexpr nccl::Result kInvalidUsage = 5;
constexpr size_t kChunk = 64 << 10;

struct Wire {
  std::atomic<uint64_t> wanted, written, read;
  uint64_t what;  // The sender's idea of the operation.
  std::byte data[kChunk];
};

struct Shared {
  std::atomic<uint64_t> places[kMostRanks];  // Each rank's host and card, once it has joined.
  Wire wires[kMostRanks][kMostRanks];
};

struct Transfer {
  bool sends;
  int peer;
  const void* data;
  size_t bytes;
  uint64_t what;
  std::byte* on_host = nullptr;  // In place of `data`.
  size_t done = 0;
  bool asked = false;
};

struct Launch {
  ncclComm* comm = nullptr;
  cu::Stream stream = nullptr;
  int ordinal = 0;
  std::vector<Transfer> transfers;
  std::vector<std::function<void()>> afterwards;
};

thread_local std::unique_ptr<Launch> open_group;
thread_local const char* last_error = "";
std::mutex& launch_mutex = *new std::mutex;
std::atomic<uint64_t> launched, finished;

}  // namespace

struct ncclComm {
  Shared* shared;
  int size, me;
  std::atomic<bool> aborted{false}, joined{false};
  std::shared_ptr<Launch> pending{};
  int polls_left = 0;
};

namespace {

bool advance(ncclComm& comm, Transfer& transfer) {
  Wire& wire = transfer.sends ? comm.shared->wires[comm.me][transfer.peer]
                              : comm.shared->wires[transfer.peer][comm.me];
  const size_t bytes = std::min(kChunk, transfer.bytes - transfer.done);
  const auto piece = [&] {
    return transfer.on_host
               ? transfer.on_host + transfer.done
               : resolve(static_cast<const std::byte*>(transfer.data) + transfer.done, bytes);
  };
  const uint64_t what = transfer.what * 1000003 + transfer.bytes;
  if (transfer.sends) {
    if (wire.wanted == wire.written) return false;
    std::memcpy(wire.data, piece(), bytes);
    wire.what = what;
    ++wire.written;
  } else {
    if (!transfer.asked) ++wire.wanted, transfer.asked = true;
    if (wire.written == wire.read) return false;
    if (wire.what != what) violation("two ranks' NCCL calls differ, which NCCL does not check");
    std::memcpy(piece(), wire.data, bytes);
    ++wire.read, transfer.asked = false;
  }
  transfer.done += bytes;
  return true;
}

void run(Launch& launch) {
  auto& transfers = launch.transfers;
  while (!transfers.empty()) {
    if (launch.comm->aborted) return;
    bool moved = false;
    for (auto it = transfers.begin(); it != transfers.end(); ++it) {
      const auto shares_wire = [&](const Transfer& other) {
        return other.sends == it->sends && other.peer == it->peer;
      };
      if (std::none_of(transfers.begin(), it, shares_wire)) moved |= advance(*launch.comm, *it);
    }
    std::erase_if(transfers,
                  [](const Transfer& transfer) { return transfer.done == transfer.bytes; });
    if (!moved) nap();
  }
  for (const auto& step : launch.afterwards) step();
}

void put_on_stream(const std::shared_ptr<Launch>& launch) {
  const std::lock_guard lock(launch_mutex);
  cu::Context left;
  cuCtxPushCurrent_v2(context_of(launch->ordinal));
  enqueue(launch->stream, [launch, turn = launched++] {
    while (finished != turn) nap();
    run(*launch);
    ++finished;
  });
  cuCtxPopCurrent_v2(&left);
}

Launch& group_for(ncclComm* comm, cu::Stream stream) {
  if (comm->aborted || !comm->joined || comm->pending)
    violation("a communicator is used before it is ready, or after its abort");
  if (!open_group) violation("the simulation takes NCCL calls in groups only");
  open_group->comm = comm;
  open_group->stream = stream;
  return *open_group;
}

DType dtype_of(int type) {
  constexpr DType kTypes[] = {DType::int8,    DType::uint8,   DType::int32,   DType::uint32,
                              DType::int64,   DType::uint64,  DType::float16, DType::float32,
                              DType::float64, DType::bfloat16};
  return kTypes[type];
}

// Every rank sends its part for `root` there.
void add_reduce(Launch& group, const void* input, void* output, size_t count, int type, int op,
                int root, int call) {
  ncclComm& comm = *group.comm;
  const size_t bytes = count * size_of(dtype_of(type));
  const uint64_t what = call * 1000 + type * 10 + op;
  if (root != comm.me) return group.transfers.push_back({true, root, input, bytes, what});
  const auto parts = std::make_shared<std::vector<std::vector<std::byte>>>(
      comm.size, std::vector<std::byte>(bytes));
  for (int peer = 0; peer < comm.size; ++peer) {
    if (peer != comm.me)
      group.transfers.push_back({false, peer, nullptr, bytes, what, (*parts)[peer].data()});
  }
  group.afterwards.push_back([=, &comm] {
    constexpr Reduction kOps[] = {Reduction::sum, Reduction::product, Reduction::max,
                                  Reduction::min, Reduction::avg};
    ReduceLaunch launch{resolve(output, bytes), {},       count, comm.size, comm.size,
                        dtype_of(type),         kOps[op], false};
    // Last to first, since NCCL promises no order.
    for (int peer = 0; peer < comm.size; ++peer)
      launch.sources[comm.size - 1 - peer] =
          peer == comm.me ? resolve(input, bytes) : (*parts)[peer].data();
    run_kernel(launch, 1, 1);
  });
}

void add_broadcast(Launch& group, const void* input, void* output, size_t bytes, int root,
                   int call) {
  if (root != group.comm->me)
    return group.transfers.push_back({false, root, output, bytes, uint64_t(call)});
  for (int peer = 0; peer < group.comm->size; ++peer) {
    if (peer != root) group.transfers.push_back({true, peer, input, bytes, uint64_t(call)});
  }
  group.afterwards.push_back(
      [=] { std::memmove(resolve(output, bytes), resolve(input, bytes), bytes); });
}

}  // namespace

extern "C" {

std::atomic<long> sim_nccl_communicators;

nccl::Result ncclGetVersion(int* version) {
  return *version = std::stoi(setting("SIM_NCCL_VERSION", "22809")), 0;
}
const char* ncclGetErrorString(nccl::Result) { return "invalid usage"; }
const char* ncclGetLastError(nccl::Comm) { return last_error; }

nccl::Result ncclGetUniqueId(nccl::UniqueId* id) {
  const int file = memfd_create("simulated-nccl", MFD_CLOEXEC);
  std::snprintf(id->bytes, sizeof id->bytes, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(Shared));
}

nccl::Result ncclCommInitRankConfig(nccl::Comm* comm, int size, nccl::UniqueId id, int me,
                                    nccl::Config* config) {
  if (config->blocking != 0) violation("a blocking communicator cannot be aborted safely");
  const int file = open(id.bytes, O_RDWR | O_CLOEXEC);
  if (file < 0) return last_error = "the rank that made the id cannot be reached", kInvalidUsage;
  auto* shared = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  const uint64_t place =
      std::hash<std::string>()(setting("NCCL_HOSTID")) << 8 | (current_card() + 1);
  if (shared->places[me].exchange(place) != 0)
    violation("a unique id is used for two communicators");
  ++sim_nccl_communicators;
  return *comm = new ncclComm{shared, size, me}, nccl::kInProgress;
}

nccl::Result ncclCommGetAsyncError(nccl::Comm comm, nccl::Result* state) {
  if (comm->aborted) violation("a communicator is used after its abort");
  std::vector<uint64_t> places(comm->shared->places, comm->shared->places + comm->size);
  std::ranges::sort(places);
  *state = nccl::kInProgress;
  if (places.front() == 0) return 0;
  if (std::ranges::adjacent_find(places) != places.end())
    return last_error = "Duplicate GPU detected", *state = kInvalidUsage, 0;
  comm->joined = true;
  if (comm->pending && comm->polls_left-- > 0) return 0;
  if (comm->pending) put_on_stream(comm->pending), comm->pending.reset();
  return *state = nccl::kSuccess, 0;
}

nccl::Result ncclCommFinalize(nccl::Comm) { return nccl::kInProgress; }

nccl::Result ncclCommAbort(nccl::Comm comm) {
  comm->aborted = true;
  for (const uint64_t all = launched; finished < all;) nap();
  return --sim_nccl_communicators, 0;
}

nccl::Result ncclGroupStart() {
  open_group = std::make_unique<Launch>();
  return open_group->ordinal = current_ordinal(), 0;
}

nccl::Result ncclGroupEnd() {
  const std::shared_ptr<Launch> group = std::move(open_group);
  if (!group->comm) return 0;
  group->comm->pending = group;
  group->comm->polls_left = static_cast<int>(launched % 3);
  return nccl::kInProgress;
}

nccl::Result ncclSend(const void* data, size_t count, int type, int peer, nccl::Comm comm,
                      cu::Stream stream) {
  return group_for(comm, stream)
             .transfers.push_back({true, peer, data, count * size_of(dtype_of(type)), 0}),
         0;
}

nccl::Result ncclRecv(void* data, size_t count, int type, int peer, nccl::Comm comm,
                      cu::Stream stream) {
  return group_for(comm, stream)
             .transfers.push_back({false, peer, data, count * size_of(dtype_of(type)), 0}),
         0;
}

nccl::Result ncclBroadcast(const void* input, void* output, size_t count, int type, int root,
                           nccl::Comm comm, cu::Stream stream) {
  return add_broadcast(group_for(comm, stream), input, output, count * size_of(dtype_of(type)),
                       root, 1),
         0;
}

nccl::Result ncclAllGather(const void* input, void* output, size_t count, int type, nccl::Comm comm,
                           cu::Stream stream) {
  const size_t bytes = count * size_of(dtype_of(type));
  for (int root = 0; root < comm->size; ++root)
    add_broadcast(group_for(comm, stream), input, static_cast<std::byte*>(output) + root * bytes,
                  bytes, root, 2);
  return 0;
}

nccl::Result ncclReduce(const void* input, void* output, size_t count, int type, int op, int root,
                        nccl::Comm comm, cu::Stream stream) {
  return add_reduce(group_for(comm, stream), input, output, count, type, op, root, 3), 0;
}

nccl::Result ncclAllReduce(const void* input, void* output, size_t count, int type, int op,
                           nccl::Comm comm, cu::Stream stream) {
  for (int root = 0; root < comm->size; ++root)
    add_reduce(group_for(comm, stream), input, output, count, type, op, root, 4);
  return 0;
}

nccl::Result ncclReduceScatter(const void* input, void* output, size_t count, int type, int op,
                               nccl::Comm comm, cu::Stream stream) {
  for (int root = 0; root < comm->size; ++root) {
    const auto* part =
        static_cast<const std::byte*>(input) + root * count * size_of(dtype_of(type));
    add_reduce(group_for(comm, stream), part, output, count, type, op, root, 5);
  }
  return 0;
}

}  // extern "C"
