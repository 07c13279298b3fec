// The simulated driver's contexts, streams and events.

#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <sstream>
#include <thread>

#include "simulation.h"

using namespace sim;
using namespace std::chrono_literals;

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
};

struct CUevent_st {
  std::mutex mutex;
  CUstream_st* stream = nullptr;  // Of the latest record.
  uint64_t place = 0;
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

CUstream_st* new_stream() {
  const std::lock_guard lock(streams.mutex);
  const auto seed =
      std::hash<std::string>()(setting("SIM_SEED") + setting("RANK")) + streams.all.size();
  return streams.all.emplace_back(new CUstream_st(static_cast<unsigned>(seed)));
}

CUstream_st& stream_of(cu::Stream stream) {
  const int ordinal = current_ordinal();
  if (reinterpret_cast<uintptr_t>(stream) > 1) return *stream;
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
  const std::lock_guard lock(stream.mutex);
  stream.queue.push_back(std::move(work));
  ++stream.enqueued;
  stream.changed.notify_all();
}

bool sim::is_idle(cu::Stream stream) {
  return stream_of(stream).has_passed(stream_of(stream).position());
}

void sim::synchronize_device() {
  std::unique_lock lock(streams.mutex);
  const std::vector<CUstream_st*> all = streams.all;
  lock.unlock();
  for (CUstream_st* stream : all) stream->wait_for(stream->position());
}

extern "C" {

cu::Result cuInit(unsigned) { return ++sim_inits, 0; }

cu::Result cuGetErrorString(cu::Result result, const char** text) {
  *text = result == cu::kOutOfMemory ? "out of memory"
          : result == kNoPeerAccess  ? "peer access is not supported"
                                     : "invalid argument";
  return 0;
}

cu::Result cuDeviceGet(int* device, int ordinal) {
  return *device = ordinal, ordinal < std::ssize(cards()) ? 0 : kInvalidValue;
}

cu::Result cuDeviceGetUuid_v2(cu::Uuid* uuid, int device) {
  return *uuid = {{char(cards()[device])}}, 0;
}
cu::Result cuDevicePrimaryCtxRetain(cu::Context* context, int device) {
  return *context = context_of(device), 0;
}

cu::Result cuCtxPushCurrent_v2(cu::Context context) {
  return contexts.push_back(static_cast<int>(reinterpret_cast<uintptr_t>(context) - 1)), 0;
}

cu::Result cuCtxPopCurrent_v2(cu::Context* context) {
  return *context = context_of(current_ordinal()), contexts.pop_back(), 0;
}

cu::Result cuStreamCreate(cu::Stream* stream, unsigned flags) {
  if (flags != cu::kNonBlockingStream)
    violation("a blocking stream would wait for the default one");
  return current_ordinal(), *stream = new_stream(), 0;
}

cu::Result cuStreamDestroy_v2(cu::Stream) { return 0; }

cu::Result cuStreamSynchronize(cu::Stream stream) {
  return stream_of(stream).wait_for(stream_of(stream).position()), 0;
}

cu::Result cuStreamIsCapturing(cu::Stream, int* status) {
  return *status = !setting("SIM_CAPTURING").empty(), 0;
}

cu::Result cuThreadExchangeStreamCaptureMode(int* mode) {
  static thread_local int current = 0;
  return std::swap(*mode, current), 0;
}

cu::Result cuEventCreate(cu::Event* event, unsigned) {
  return current_ordinal(), *event = new CUevent_st, 0;
}
cu::Result cuEventDestroy_v2(cu::Event event) { return delete event, 0; }

cu::Result cuEventRecord(cu::Event event, cu::Stream stream) {
  const std::lock_guard lock(event->mutex);
  event->stream = &stream_of(stream);
  event->place = event->stream->position();
  return 0;
}

cu::Result cuEventQuery(cu::Event event) {
  const std::lock_guard lock(event->mutex);
  return !event->stream || event->stream->has_passed(event->place) ? 0 : cu::kNotReady;
}

cu::Result cuStreamWaitEvent(cu::Stream stream, cu::Event event, unsigned) {
  const std::lock_guard lock(event->mutex);
  if (event->stream && !is_ignored("cuStreamWaitEvent"))
    enqueue(stream, [leader = event->stream, place = event->place] { leader->wait_for(place); });
  return 0;
}

// Beside each word, the simulation notes the latest value whose write has been enqueued.
cu::Result cuStreamWriteValue32_v2(cu::Stream stream, cu::Pointer word, uint32_t value, unsigned) {
  pinned_word(word)[1].store(value);
  return enqueue(stream, [=] { pinned_word(word)->store(value); }), 0;
}

cu::Result cuStreamWaitValue32_v2(cu::Stream stream, cu::Pointer word, uint32_t value, unsigned) {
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
  if (to < from + bytes && from < to + bytes) violation("the two sides of a copy overlap");
  enqueue(stream,
          [=] { std::memcpy(resolve(pointer(to), bytes), resolve(pointer(from), bytes), bytes); });
  return 0;
}

cu::Result cuMemcpyHtoDAsync_v2(cu::Pointer to, const void* from, size_t bytes, cu::Stream stream) {
  return copy_with_host(from, bytes, stream,
                        [=] { std::memcpy(resolve(pointer(to), bytes), from, bytes); });
}

cu::Result cuMemcpyDtoHAsync_v2(void* to, cu::Pointer from, size_t bytes, cu::Stream stream) {
  return copy_with_host(to, bytes, stream,
                        [=] { std::memcpy(to, resolve(pointer(from), bytes), bytes); });
}

// Loading waits for the whole GPU, as lazy loading may.
cu::Result cuModuleLoad(cu::Module* module, const char* file) {
  ++sim_device_syncs, synchronize_device();
  return *module = nullptr, access(file, R_OK) == 0 ? 0 : kInvalidValue;
}

cu::Result cuModuleGetFunction(cu::Function* function, cu::Module, const char* name) {
  *function = reinterpret_cast<cu::Function>(&run_kernel);
  return std::string(name) == "mesh_reduce" ? 0 : kInvalidValue;
}

cu::Result cuLaunchKernel(cu::Function, unsigned blocks, unsigned, unsigned, unsigned threads,
                          unsigned, unsigned, unsigned, cu::Stream stream, void** parameters,
                          void**) {
  if (blocks == 0 || threads > ReduceLaunch::kThreads) return kInvalidValue;
  ++sim_kernels;
  enqueue(stream, [=, launch = *static_cast<ReduceLaunch*>(parameters[0])]() mutable {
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
