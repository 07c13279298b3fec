#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "device/cuda/driver.h"
#include "p2p/gpu.h"

namespace mesh {

inline cu::Pointer address_of(Block block) { return reinterpret_cast<cu::Pointer>(block.data()); }
inline Block block_at(cu::Pointer address, size_t bytes) {
  return {reinterpret_cast<std::byte*>(address), bytes};
}

// One GPU, in the primary context that torch uses too. It lasts as long as the process.
class Gpu {
 public:
  static Gpu& of(int ordinal);

  // Makes the context current on this thread, which may be one that has never used the GPU.
  // It also keeps our calls from spoiling a CUDA graph that another thread is capturing.
  // One inside another costs nothing.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) : gpu_(gpu), outer_(std::exchange(innermost_, &gpu)) {
      if (outer_ == &gpu) return;
      cu::driver().cuCtxPushCurrent(gpu.context_);
      cu::driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
    }
    Scope(const Scope&) = delete;
    ~Scope() {
      if ((innermost_ = outer_) == &gpu_) return;
      cu::Context left;
      cu::driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
      cu::driver().cuCtxPopCurrent(&left);
    }

   private:
    static inline thread_local const Gpu* innermost_ = nullptr;

    const Gpu& gpu_;
    const Gpu* const outer_;
    int capture_mode_ = cu::kRelaxedCapture;
  };

  template <class Function, class... Arguments>
  cu::Result attempt(Function cu::Driver::* function, Arguments... arguments) const {
    const Scope scope(*this);
    return (cu::driver().*function)(arguments...);
  }
  template <class Function, class... Arguments>
  void call(const char* doing, Function cu::Driver::* function, Arguments... arguments) const {
    cu::check(attempt(function, arguments...), doing);
  }

  int ordinal() const { return ordinal_; }
  // Unlike the ordinal, the same in every process.
  const cu::Uuid& uuid() const { return uuid_; }
  // A stream for each peer and purpose, so that no transfer waits behind an unrelated one.
  enum class Purpose { buffered_send, buffered_receive, nccl_send, nccl_receive };
  GpuStream stream_for(int peer, Purpose purpose);

  void copy(Block to, Block from, GpuStream stream) const;
  // A stream that never waits for another, so that the host can afford to wait for it.
  GpuStream free_stream() const { return free_; }
  // Ready on the free stream. It is given back with cuMemFreeAsync.
  Block allocate(size_t bytes) const;
  // These return when the copy has ended.
  void upload(Block to, Block from, GpuStream stream) const;
  void download(Block to, Block from, GpuStream stream) const;
  void synchronize(GpuStream stream) const;
  // What `follower` is given from now on comes after what `leader` has so far.
  void order(GpuStream follower, GpuStream leader);
  bool is_capturing(GpuStream stream) const;

  // Keeps something until `is_idle`. Freeing may wait for the whole GPU, so that is left to
  // free_retired(), which runs only when a group or the world closes.
  void retire(std::shared_ptr<void> thing, std::function<bool()> is_idle);
  void free_retired();

 private:
  friend class GpuEvent;

  explicit Gpu(int ordinal);
  GpuStream new_stream() const;

  const int ordinal_;
  cu::Context context_;
  cu::Uuid uuid_;
  GpuStream free_;
  cu::Pool pool_;
  std::mutex mutex_;
  std::map<std::pair<int, Purpose>, GpuStream> streams_;
  std::vector<cu::Event> spare_events_;
  std::vector<std::pair<std::shared_ptr<void>, std::function<bool()>>> retired_;
};

// The driver's events are reused, since making and destroying one costs as much as a launch.
class GpuEvent {
 public:
  explicit GpuEvent(Gpu& gpu);
  GpuEvent(const GpuEvent&) = delete;
  ~GpuEvent();

  void record(GpuStream stream);
  // The stream waits for the latest record so far.
  void hold_up(GpuStream stream) const;
  // True too if it was never recorded. Throws if the GPU has failed.
  bool done() const;
  // Done, or failed.
  bool over() const { return query() != cu::kNotReady; }
  bool has_failed() const { return over() && query() != cu::kSuccess; }

 private:
  cu::Result query() const {
    return is_recorded_.load() ? gpu_.attempt(&cu::Driver::cuEventQuery, event_) : cu::kSuccess;
  }

  Gpu& gpu_;
  cu::Event event_;
  std::atomic<bool> is_recorded_{false};
};

}  // namespace mesh
