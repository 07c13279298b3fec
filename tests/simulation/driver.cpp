// The simulated driver's contexts, streams and events.

#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <sstream>
#include <thread>
#include <utility>

#include "simulation.h"

using namespace sim;
using namespace std::chrono_literals;

// A replay runs the nodes one after another, in the order of their capture.
struct Graph {
  std::vector<std::function<void()>> nodes;
  std::map<CUstream_st*, std::set<size_t>> reached;  // The nodes that each stream comes after.
};

struct CUstream_st {
  explicit CUstream_st(unsigned seed) : chance(seed) {
    std::thread([this] { run(); }).detach();
  }

  void run() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return !queue.empty(); });
      std::function<void()> work = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      if (chance() % 8 == 0) std::this_thread::sleep_for(chance() % 200 * 1us);
      work();
      work = nullptr;
      lock.lock();
      ++finished;
      changed.notify_all();
    }
  }

  uint64_t position() {
    const std::lock_guard lock(mutex);
    return enqueued;
  }
  bool has_passed(uint64_t place) {
    const std::lock_guard lock(mutex);
    return finished >= place;
  }
  void wait_for(uint64_t place) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return finished >= place; });
  }

  std::minstd_rand chance;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  uint64_t enqueued = 0, finished = 0;
  std::atomic<Graph*> capture{nullptr};
};

struct CUevent_st {
  std::mutex mutex;
  CUstream_st* stream = nullptr;  // Of the latest record.
  uint64_t place = 0;
  Graph* capture = nullptr;
  std::set<size_t> reached;
};

std::atomic<long> sim_inits, sim_device_syncs, sim_bytes_through_host, sim_kernels;

namespace {

struct Streams {
  std::recursive_mutex mutex;
  std::vector<CUstream_st*> all;
  std::map<int, CUstream_st*> defaults;
};
Streams& streams = *new Streams;
thread_local std::vector<int> contexts;
constexpr uintptr_t kPerThreadStream = 2;

struct Calls {
  std::mutex mutex;
  std::map<std::string, long> counts;
  std::string text;
};
Calls& calls = *new Calls;

CUstream_st* new_stream() {
  const std::lock_guard lock(streams.mutex);
  const auto seed =
      std::hash<std::string>()(setting("SIM_SEED") + setting("RANK")) + streams.all.size();
  return streams.all.emplace_back(new CUstream_st(static_cast<unsigned>(seed)));
}

CUstream_st& stream_of(cu::Stream stream) {
  const int ordinal = current_ordinal();
  if (reinterpret_cast<uintptr_t>(stream) > kPerThreadStream) return *stream;
  if (reinterpret_cast<uintptr_t>(stream) == kPerThreadStream) {
    static thread_local CUstream_st* const own = new_stream();
    return *own;
  }
  const std::lock_guard lock(streams.mutex);
  CUstream_st*& found = streams.defaults[ordinal];
  return *(found ? found : found = new_stream());
}

bool is_ignored(const char* call) { return setting("SIM_IGNORE") == call; }

void* pointer(cu::Pointer address) { return reinterpret_cast<void*>(address); }

// A copy with pageable memory holds up the host until the stream has got there.
cu::Result copy_with_host(const void* host, size_t bytes, cu::Stream stream,
                          std::function<void()> copy) {
  sim_bytes_through_host += static_cast<long>(bytes);
  enqueue(stream, std::move(copy));
  return is_pinned(host) ? 0 : cuStreamSynchronize(stream);
}

}  // namespace

void sim::violation(const std::string& rule) {
  std::fprintf(stderr, "the simulated GPU: %s\n", rule.c_str());
  _exit(86);
}

std::string sim::setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

void sim::note(const char* call) {
  const std::lock_guard lock(calls.mutex);
  ++calls.counts[call];
}

void sim::nap() { std::this_thread::sleep_for(30us); }

const std::vector<int>& sim::cards() {
  static const auto& visible = *new std::vector<int>([] {
    std::vector<int> list;
    std::istringstream text(setting("SIM_GPUS", "0"));
    for (std::string card; std::getline(text, card, ',');) list.push_back(std::stoi(card));
    return list;
  }());
  return visible;
}

int sim::current_ordinal() {
  if (contexts.empty()) violation("a call needs a current context, and this thread has none");
  return contexts.back();
}

cu::Context sim::context_of(int ordinal) {
  return reinterpret_cast<cu::Context>(uintptr_t(ordinal) + 1);
}

void sim::enqueue(cu::Stream handle, std::function<void()> work) {
  CUstream_st& stream = stream_of(handle);
  if (Graph* graph = stream.capture) {
    graph->reached[&stream].insert(graph->nodes.size());
    return graph->nodes.push_back(std::move(work));
  }
  if (reinterpret_cast<uintptr_t>(handle) == kPerThreadStream) {
    CUstream_st& legacy = stream_of(nullptr);
    work = [&legacy, place = legacy.position(), work] { legacy.wait_for(place), work(); };
  }
  const std::lock_guard lock(stream.mutex);
  stream.queue.push_back(std::move(work));
  ++stream.enqueued;
  stream.changed.notify_all();
}

bool sim::is_capturing(cu::Stream stream) { return stream_of(stream).capture != nullptr; }

bool sim::is_idle(cu::Stream stream) {
  if (is_capturing(stream)) violation("a stream is asked during its capture");
  return stream_of(stream).has_passed(stream_of(stream).position());
}

void sim::synchronize_device() {
  std::unique_lock lock(streams.mutex);
  const std::vector<CUstream_st*> all = streams.all;
  lock.unlock();
  for (CUstream_st* stream : all) stream->wait_for(stream->position());
}

extern "C" {

// "name=count ..." for the calls since the last time.
const char* sim_take_calls() {
  const std::lock_guard lock(calls.mutex);
  calls.text.clear();
  for (const auto& [name, count] : std::exchange(calls.counts, {}))
    calls.text += name + "=" + std::to_string(count) + " ";
  return calls.text.c_str();
}

void sim_begin_capture(int ordinal, cu::Stream stream) {
  contexts.push_back(ordinal);
  stream_of(stream).capture = new Graph;
  contexts.pop_back();
}

Graph* sim_end_capture(cu::Stream stream) {
  Graph* graph = stream->capture;
  if (graph->reached[stream].size() != graph->nodes.size())
    violation("a capture ends with work on a stream that was not joined");
  for (const auto& [member, reached] : graph->reached) member->capture = nullptr;
  return graph;
}

void sim_replay(int ordinal, cu::Stream stream, Graph* graph) {
  contexts.push_back(ordinal);
  for (const auto& node : graph->nodes) enqueue(stream, node);
  contexts.pop_back();
}

cu::Result cuInit(unsigned) {
  note(__func__);
  return ++sim_inits, 0;
}

cu::Result cuGetErrorString(cu::Result result, const char** text) {
  note(__func__);
  *text = result == cu::kOutOfMemory ? "out of memory"
          : result == kNoPeerAccess  ? "peer access is not supported"
                                     : "invalid argument";
  return 0;
}

cu::Result cuDeviceGet(int* device, int ordinal) {
  note(__func__);
  return *device = ordinal, ordinal < std::ssize(cards()) ? 0 : kInvalidValue;
}

cu::Result cuDeviceGetUuid_v2(cu::Uuid* uuid, int device) {
  note(__func__);
  return *uuid = {{char(cards()[device])}}, 0;
}
cu::Result cuDevicePrimaryCtxRetain(cu::Context* context, int device) {
  note(__func__);
  return *context = context_of(device), 0;
}

cu::Result cuCtxPushCurrent_v2(cu::Context context) {
  note(__func__);
  return contexts.push_back(static_cast<int>(reinterpret_cast<uintptr_t>(context) - 1)), 0;
}

cu::Result cuCtxPopCurrent_v2(cu::Context* context) {
  note(__func__);
  return *context = context_of(current_ordinal()), contexts.pop_back(), 0;
}

cu::Result cuStreamCreate(cu::Stream* stream, unsigned flags) {
  note(__func__);
  if (flags != cu::kNonBlockingStream)
    violation("a blocking stream would wait for the default one");
  return current_ordinal(), *stream = new_stream(), 0;
}

cu::Result cuCtxSynchronize() { return ++sim_device_syncs, synchronize_device(), 0; }

cu::Result cuStreamSynchronize(cu::Stream stream) {
  note(__func__);
  if (is_capturing(stream)) violation("the host waits for a stream during its capture");
  return stream_of(stream).wait_for(stream_of(stream).position()), 0;
}

cu::Result cuStreamIsCapturing(cu::Stream stream, int* status) {
  note(__func__);
  return *status = is_capturing(stream), 0;
}

cu::Result cuThreadExchangeStreamCaptureMode(int* mode) {
  note(__func__);
  static thread_local int current = 0;
  return std::swap(*mode, current), 0;
}

cu::Result cuEventCreate(cu::Event* event, unsigned) {
  note(__func__);
  return current_ordinal(), *event = new CUevent_st, 0;
}
cu::Result cuEventDestroy_v2(cu::Event event) {
  note(__func__);
  return delete event, 0;
}

cu::Result cuEventRecord(cu::Event event, cu::Stream stream) {
  note(__func__);
  const std::lock_guard lock(event->mutex);
  event->stream = &stream_of(stream);
  event->place = event->stream->position();
  if ((event->capture = event->stream->capture))
    event->reached = event->capture->reached[event->stream];
  return 0;
}

cu::Result cuEventQuery(cu::Event event) {
  note(__func__);
  const std::lock_guard lock(event->mutex);
  if (event->capture) violation("an event of a capture is asked");
  return !event->stream || event->stream->has_passed(event->place) ? 0 : cu::kNotReady;
}

cu::Result cuStreamWaitEvent(cu::Stream stream, cu::Event event, unsigned) {
  note(__func__);
  const std::lock_guard lock(event->mutex);
  if (event->capture) {
    if (event->stream->capture != event->capture) violation("an event is used after its capture");
    stream_of(stream).capture = event->capture;
    event->capture->reached[&stream_of(stream)].insert(event->reached.begin(),
                                                       event->reached.end());
    return 0;
  }
  if (event->stream && is_capturing(stream)) violation("a capture waits for work outside it");
  if (event->stream && !is_ignored("cuStreamWaitEvent"))
    enqueue(stream, [leader = event->stream, place = event->place] { leader->wait_for(place); });
  return 0;
}

// Beside each word, the simulation notes the latest value whose write has been enqueued.
cu::Result cuStreamWriteValue32_v2(cu::Stream stream, cu::Pointer word, uint32_t value, unsigned) {
  note(__func__);
  if (is_capturing(stream)) violation("every replay would write the same value to a counter");
  pinned_word(word)[1].store(value);
  return enqueue(stream, [=] { pinned_word(word)->store(value); }), 0;
}

cu::Result cuStreamWaitValue32_v2(cu::Stream stream, cu::Pointer word, uint32_t value, unsigned) {
  note(__func__);
  const auto reached = [=](int which) {
    return static_cast<int32_t>(pinned_word(word)[which].load() - value) >= 0;
  };
  if (!reached(0) && !reached(1))
    violation("a stream waits for a write that has not been enqueued");
  if (is_ignored("cuStreamWaitValue32")) return 0;
  enqueue(stream, [=] {
    while (!reached(0)) nap();
  });
  return 0;
}

cu::Result cuMemcpyDtoDAsync_v2(cu::Pointer to, cu::Pointer from, size_t bytes, cu::Stream stream) {
  note(__func__);
  if (to < from + bytes && from < to + bytes) violation("the two sides of a copy overlap");
  enqueue(stream,
          [=] { std::memcpy(resolve(pointer(to), bytes), resolve(pointer(from), bytes), bytes); });
  return 0;
}

cu::Result cuMemcpyHtoDAsync_v2(cu::Pointer to, const void* from, size_t bytes, cu::Stream stream) {
  note(__func__);
  return copy_with_host(from, bytes, stream,
                        [=] { std::memcpy(resolve(pointer(to), bytes), from, bytes); });
}

cu::Result cuMemcpyDtoHAsync_v2(void* to, cu::Pointer from, size_t bytes, cu::Stream stream) {
  note(__func__);
  return copy_with_host(to, bytes, stream,
                        [=] { std::memcpy(to, resolve(pointer(from), bytes), bytes); });
}

// Loading waits for the whole GPU, as lazy loading may.
cu::Result cuModuleLoad(cu::Module* module, const char* file) {
  note(__func__);
  ++sim_device_syncs, synchronize_device();
  return *module = nullptr, access(file, R_OK) == 0 ? 0 : kInvalidValue;
}

cu::Result cuModuleGetFunction(cu::Function* function, cu::Module, const char* name) {
  note(__func__);
  *function = reinterpret_cast<cu::Function>(&run_kernel);
  return std::string(name) == "mesh_reduce" ? 0 : kInvalidValue;
}

cu::Result cuLaunchKernel(cu::Function, unsigned blocks, unsigned, unsigned, unsigned threads,
                          unsigned, unsigned, unsigned, cu::Stream stream, void** parameters,
                          void**) {
  note(__func__);
  if (blocks == 0 || threads > ReduceLaunch::kThreads) return kInvalidValue;
  ++sim_kernels;
  enqueue(stream, [=, given = *static_cast<ReduceLaunch*>(parameters[0])] {
    ReduceLaunch launch = given;
    const auto on_host = [&](const std::byte* block) {
      if (launch.aligned && reinterpret_cast<uintptr_t>(block) % ReduceLaunch::kPacketBytes != 0)
        violation("the kernel loads from a misaligned address");
      return resolve(block, launch.count * size_of(launch.dtype));
    };
    launch.target = on_host(launch.target);
    for (int i = 0; i < launch.source_count; ++i) launch.sources[i] = on_host(launch.sources[i]);
    run_kernel(launch, blocks, threads);
  });
  return 0;
}

}  // extern "C"
