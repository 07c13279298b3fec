// A simulated NCCL, as unforgiving as the real one may be.
//
// - A send waits until its receive runs, and a process runs one kernel at a time. They start in the
//   order of their launches only with NCCL_LAUNCH_ORDER_IMPLICIT=1.
// - Making a communicator, and its first launch, hold up the host until all ranks have got there.
// - Work that needs a dead rank ends only by an abort, and an abort waits for all work. A kernel
//   that is aborted lets those of the other ranks end too, with garbage.
// - An abort frees the communicator, even while another thread is inside a call.
// - A communicator cannot end while a CUDA graph has captured it.
// - Sums are rounded at every step, and an average multiplies by 1/n before it sums.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#include "device/nccl/library.h"
#include "kernels/number_formats.h"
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
  std::atomic<int> connected;
  std::atomic<bool> has_garbage;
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
  std::vector<Transfer> transfers;
  std::vector<std::function<void()>> afterwards;
};

thread_local std::unique_ptr<Launch> open_group;
thread_local const char* last_error = "";
std::mutex& launch_mutex = *new std::mutex;
std::mutex& device_mutex = *new std::mutex;
std::atomic<uint64_t> launched, finished;

}  // namespace

struct ncclComm {
  Shared* shared;
  int size, me;
  std::atomic<bool> aborted{false}, freed{false}, captured{false};
  std::atomic<int> inside{0};
  bool connected = false, finalized = false;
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

void run(Launch launch) {
  auto& transfers = launch.transfers;
  if (std::ranges::count(transfers, 0, &Transfer::bytes) != 0) violation("a transfer is empty");
  while (!transfers.empty()) {
    if (launch.comm->aborted) return launch.comm->shared->has_garbage.store(true);
    if (launch.comm->shared->has_garbage) {
      for (const Transfer& transfer : transfers) {
        if (transfer.sends) continue;
        std::memset(transfer.on_host ? transfer.on_host : resolve(transfer.data, transfer.bytes),
                    0x4e, transfer.bytes);
      }
      break;
    }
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

void put_on_stream(const Launch& launch) {
  const std::lock_guard lock(launch_mutex);
  const bool is_captured = is_capturing(launch.stream);
  if (is_captured) launch.comm->captured = true;
  const bool is_ordered = !is_captured && setting("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
  enqueue(launch.stream, [=, turn = is_captured ? 0 : launched++] {
    while (is_ordered && finished < turn) nap();
    const std::lock_guard alone(device_mutex);
    run(launch);
    finished += !is_captured;
  });
}

nccl::Result submit(const Launch& launch) {
  ncclComm& comm = *launch.comm;
  ++comm.inside;
  if (!std::exchange(comm.connected, true)) ++comm.shared->connected;
  while (comm.shared->connected < comm.size && !comm.aborted) nap();
  const bool is_connected = !comm.aborted;
  if (is_connected) note("launch"), put_on_stream(launch);
  --comm.inside;
  return is_connected ? 0 : kInvalidUsage;
}

// Outside a group, a call is launched at once.
nccl::Result add(ncclComm* comm, cu::Stream stream, const std::function<void(Launch&)>& describe) {
  if (comm->freed || comm->finalized) violation("a communicator is used after its end");
  Launch alone;
  Launch& launch = open_group ? *open_group : alone;
  if (launch.comm && (launch.comm != comm || launch.stream != stream))
    violation("the simulation takes one communicator and one stream for each group");
  launch.comm = comm;
  launch.stream = stream;
  describe(launch);
  return open_group ? 0 : submit(alone);
}

void await_kernels(const ncclComm& comm) {
  for (const uint64_t all = launched; finished < all || comm.captured;) nap();
}

DType dtype_of(int type) {
  constexpr DType kTypes[] = {DType::int8,    DType::uint8,   DType::int32,   DType::uint32,
                              DType::int64,   DType::uint64,  DType::float16, DType::float32,
                              DType::float64, DType::bfloat16};
  return kTypes[type];
}

// So many times 1/n, rounded to a floating dtype.
std::vector<std::byte> reciprocals(DType dtype, size_t count, int n) {
  const double in_double = 1.0 / n;
  const float in_float = 1.0f / n;
  const uint16_t in_half =
      dtype == DType::float16 ? Float16::store(in_float) : BFloat16::store(in_float);
  const size_t size = size_of(dtype);
  const void* one = size == 8   ? static_cast<const void*>(&in_double)
                    : size == 4 ? static_cast<const void*>(&in_float)
                                : &in_half;
  std::vector<std::byte> all(count * size);
  for (size_t i = 0; i < count; ++i) std::memcpy(&all[i * size], one, size);
  return all;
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
                                  Reduction::min, Reduction::sum};
    const DType dtype = dtype_of(type);
    const auto combine = [&](std::byte* into, const std::byte* other, Reduction reduction) {
      run_kernel({into, {into, other}, count, 2, 2, dtype, reduction, false}, 1, 1);
    };
    std::memcpy((*parts)[comm.me].data(), resolve(input, bytes), bytes);
    if (op == nccl::kAvg) {
      const std::vector<std::byte> factors = reciprocals(dtype, count, comm.size);
      for (auto& part : *parts) combine(part.data(), factors.data(), Reduction::product);
    }
    // Last to first, since NCCL promises no order.
    for (int peer = comm.size - 2; peer >= 0; --peer)
      combine(parts->back().data(), (*parts)[peer].data(), kOps[op]);
    std::memcpy(resolve(output, bytes), parts->back().data(), bytes);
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
  note(__func__);
  return *version = std::stoi(setting("SIM_NCCL_VERSION", "22809")), 0;
}
const char* ncclGetErrorString(nccl::Result) { return "invalid usage"; }
const char* ncclGetLastError(nccl::Comm) { return last_error; }

nccl::Result ncclGetUniqueId(nccl::UniqueId* id) {
  note(__func__);
  const int file = memfd_create("simulated-nccl", MFD_CLOEXEC);
  std::snprintf(id->bytes, sizeof id->bytes, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(Shared));
}

nccl::Result ncclCommInitRank(nccl::Comm* comm, int size, nccl::UniqueId id, int me) {
  note(__func__);
  const int file = open(id.bytes, O_RDWR | O_CLOEXEC);
  if (file < 0) return last_error = "the rank that made the id cannot be reached", kInvalidUsage;
  auto* shared = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  const uint64_t place =
      std::hash<std::string>()(setting("NCCL_HOSTID")) << 8 | (current_card() + 1);
  if (shared->places[me].exchange(place) != 0)
    violation("a unique id is used for two communicators");
  while (std::count(shared->places, shared->places + size, 0) != 0) nap();
  std::vector<uint64_t> places(shared->places, shared->places + size);
  std::ranges::sort(places);
  if (std::ranges::adjacent_find(places) != places.end())
    return last_error = "Duplicate GPU detected", kInvalidUsage;
  ++sim_nccl_communicators;
  return *comm = new ncclComm{shared, size, me}, 0;
}

nccl::Result ncclCommGetAsyncError(nccl::Comm comm, nccl::Result* state) {
  note(__func__);
  if (comm->freed) violation("a communicator is used after its end");
  return *state = nccl::kSuccess, 0;
}

nccl::Result ncclCommFinalize(nccl::Comm comm) {
  note(__func__);
  if (comm->aborted || std::exchange(comm->finalized, true))
    violation("a communicator is finalized after its end");
  return await_kernels(*comm), 0;
}

nccl::Result ncclCommDestroy(nccl::Comm comm) {
  note(__func__);
  if (!comm->finalized || comm->freed.exchange(true))
    violation("a communicator is destroyed twice, or without having been finalized");
  return --sim_nccl_communicators, 0;
}

nccl::Result ncclCommRevoke(nccl::Comm comm, int) {
  note(__func__);
  return comm->aborted = true, 0;
}

nccl::Result ncclCommAbort(nccl::Comm comm) {
  note(__func__);
  if (comm->inside != 0 || comm->freed.exchange(true))
    violation("a communicator is freed twice, or while a thread is inside a call");
  comm->aborted = true;
  await_kernels(*comm);
  return --sim_nccl_communicators, 0;
}

nccl::Result ncclGroupStart() {
  note(__func__);
  return open_group = std::make_unique<Launch>(), 0;
}

nccl::Result ncclGroupEnd() {
  note(__func__);
  const std::unique_ptr<Launch> group = std::move(open_group);
  return group->comm ? submit(*group) : 0;
}

nccl::Result ncclSend(const void* data, size_t count, int type, int peer, nccl::Comm comm,
                      cu::Stream stream) {
  note(__func__);
  return add(comm, stream, [&](Launch& launch) {
    launch.transfers.push_back({true, peer, data, count * size_of(dtype_of(type)), 0});
  });
}

nccl::Result ncclRecv(void* data, size_t count, int type, int peer, nccl::Comm comm,
                      cu::Stream stream) {
  note(__func__);
  return add(comm, stream, [&](Launch& launch) {
    launch.transfers.push_back({false, peer, data, count * size_of(dtype_of(type)), 0});
  });
}

nccl::Result ncclBroadcast(const void* input, void* output, size_t count, int type, int root,
                           nccl::Comm comm, cu::Stream stream) {
  note(__func__);
  return add(comm, stream, [&](Launch& launch) {
    add_broadcast(launch, input, output, count * size_of(dtype_of(type)), root, 1);
  });
}

nccl::Result ncclAllGather(const void* input, void* output, size_t count, int type, nccl::Comm comm,
                           cu::Stream stream) {
  note(__func__);
  const size_t bytes = count * size_of(dtype_of(type));
  return add(comm, stream, [&](Launch& launch) {
    for (int root = 0; root < comm->size; ++root)
      add_broadcast(launch, input, static_cast<std::byte*>(output) + root * bytes, bytes, root, 2);
  });
}

nccl::Result ncclReduce(const void* input, void* output, size_t count, int type, int op, int root,
                        nccl::Comm comm, cu::Stream stream) {
  note(__func__);
  return add(comm, stream,
             [&](Launch& launch) { add_reduce(launch, input, output, count, type, op, root, 3); });
}

nccl::Result ncclAllReduce(const void* input, void* output, size_t count, int type, int op,
                           nccl::Comm comm, cu::Stream stream) {
  note(__func__);
  return add(comm, stream, [&](Launch& launch) {
    for (int root = 0; root < comm->size; ++root)
      add_reduce(launch, input, output, count, type, op, root, 4);
  });
}

nccl::Result ncclReduceScatter(const void* input, void* output, size_t count, int type, int op,
                               nccl::Comm comm, cu::Stream stream) {
  note(__func__);
  const size_t bytes = count * size_of(dtype_of(type));
  return add(comm, stream, [&](Launch& launch) {
    for (int root = 0; root < comm->size; ++root) {
      add_reduce(launch, static_cast<const std::byte*>(input) + root * bytes, output, count, type,
                 op, root, 5);
    }
  });
}

}  // extern "C"
