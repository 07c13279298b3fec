#include "torch/gpu_work.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>

namespace mesh {
namespace {

// The host's part of a call that has run on its caller's thread.
class EndedWork final : public Work {
 public:
  explicit EndedWork(std::exception_ptr error) { finish(std::move(error)); }
  void wait(Caller&) override { rethrow(); }
  bool poll(Caller&) override { return true; }
};

class GpuWork final : public Work, public std::enable_shared_from_this<GpuWork> {
 public:
  GpuWork(Gpu& gpu, StreamUser user, std::unique_ptr<Attachment> tensors, bool is_captured)
      : assigned(side_stream(gpu.ordinal(), user)),
        side(*assigned),
        is_captured_(is_captured),
        origin_(current_stream(gpu.ordinal())),
        ready_(gpu),
        ended_(gpu),
        tensors_(std::move(tensors)) {
    ready_.record(handle_of(origin_));
  }

  void begin() const { ready_.hold_up(handle_of(side)); }
  // The host's part is over. `last_step` runs on the side stream if that part succeeded.
  void conclude(std::exception_ptr error, FunctionRef<void> last_step);

  void wait(Caller& caller) override {
    // Also after an error, the stream must come after whatever was enqueued.
    try {
      host_part->wait(caller);
    } catch (...) {
      if (done()) join();
      throw;
    }
    join();
    rethrow();
    if (const auto failure = late_failure()) std::rethrow_exception(failure);
  }

  std::exception_ptr late_failure() override {
    const auto reason = verdict ? verdict->get() : std::nullopt;
    return reason ? std::make_exception_ptr(*reason) : nullptr;
  }

  bool poll(Caller& caller) override {
    if (host_part->poll(caller)) host_part->settle();
    const bool over = done() && has_ended_on_gpu();
    if (over) allow_resizing();
    return over;
  }

  void expect_no_wait() override { host_part->expect_no_wait(); }

  void cancel(std::exception_ptr reason) override {
    host_part->cancel(std::move(reason));
    if (host_part->done()) host_part->settle();
    if (done()) join();
  }

  // The tensors are kept for as long as torch's allocator could otherwise hand them out too soon.
  bool try_release(bool ordered = false) {
    std::unique_lock lock(tensors_mutex_);
    if (tensors_ && !ordered && (is_captured_ || !ended_.over())) return false;
    const auto released = std::move(tensors_);
    lock.unlock();
    allow_resizing();
    return true;
  }

  // Once the user has heard of the end, freeing a storage follows torch's own rules for streams.
  void allow_resizing() {
    std::unique_lock lock(tensors_mutex_);
    const auto released = std::exchange(resize_locks, {});
    lock.unlock();
  }

  std::vector<std::shared_ptr<void>> resize_locks;
  const std::shared_ptr<const c10::Stream> assigned;
  const c10::Stream side;
  std::shared_ptr<Work> host_part;
  std::shared_ptr<const VoidResults> verdict;  // For a collective.

 private:
  // An event inside a CUDA graph may not be asked.
  bool has_ended_on_gpu() const { return is_captured_ || ended_.over(); }

  void join() {
    const c10::Stream current = current_stream(side.device_index());
    ended_.hold_up(handle_of(current));
    if (!try_release(current == origin_)) allow_resizing();
  }

  const bool is_captured_;
  const c10::Stream origin_;
  GpuEvent ready_, ended_;
  std::mutex tensors_mutex_;
  std::unique_ptr<Attachment> tensors_;
};

// Never destroyed: that would run after Python has ended.
struct Unreleased {
  std::mutex mutex;
  std::deque<std::shared_ptr<GpuWork>> works;
};
Unreleased& unreleased = *new Unreleased;

void GpuWork::conclude(std::exception_ptr error, FunctionRef<void> last_step) {
  try {
    const c10::StreamGuard on_side(side);
    if (!error) last_step();
    ended_.record(handle_of(side));
  } catch (const std::exception&) {
    if (!error) error = std::current_exception();
  }
  if (!is_captured_) {
    const std::lock_guard lock(unreleased.mutex);
    unreleased.works.push_back(shared_from_this());
  }
  finish(std::move(error));
  settle();
}

class OnSideStream final : public Procedure {
 public:
  OnSideStream(std::shared_ptr<GpuWork> work, Procedure& inner, const GpuGroup& group)
      : work_(std::move(work)), inner_(inner), group_(group) {}

  Signature signature() const override { return inner_.signature(); }
  void perform(Steps& steps) override {
    const c10::StreamGuard on_side(work_->side);
    work_->begin();
    inner_.perform(steps);
    work_->verdict = group_.verdict();
  }
  void conclude(std::exception_ptr error) override {
    work_->conclude(std::move(error), [] {});
  }

 private:
  const std::shared_ptr<GpuWork> work_;
  Procedure& inner_;
  const GpuGroup& group_;
};

class MessageEnd final : public Attachment {
 public:
  MessageEnd(std::shared_ptr<GpuWork> work, Operand& operand)
      : work_(std::move(work)), operand_(operand) {}

  void conclude(std::exception_ptr error) override {
    work_->conclude(std::move(error), [&] { operand_.scatter_outputs(); });
  }

 private:
  const std::shared_ptr<GpuWork> work_;
  Operand& operand_;
};

void run_on_this_thread(Communicator& communicator, Caller& caller,
                        const std::shared_ptr<GpuWork>& work, Procedure& inner) {
  OnSideStream procedure(work, inner, communicator.gpu_group());
  std::exception_ptr error;
  try {
    communicator.run(caller, procedure);
  } catch (...) {
    error = std::current_exception();
  }
  work->host_part = std::make_shared<EndedWork>(error);
  procedure.conclude(error);
  if (error) work->wait(caller);  // It joins the streams, and throws.
}

std::shared_ptr<Work> start_on_host(Communicator& communicator, Caller& caller,
                                    std::unique_ptr<TensorProcedure> procedure) {
  std::vector<OutputPlace> outputs;
  procedure->for_each_operand([&](const Operand& operand) {
    if (auto place = operand.output_place()) outputs.push_back(std::move(*place));
  });
  const auto work = communicator.start(caller, std::move(procedure));
  work->check_result = [outputs = std::move(outputs)] {
    for (const OutputPlace& output : outputs) output.require_unmoved();
  };
  return work;
}

}  // namespace

std::shared_ptr<Work> start_procedure(Communicator& communicator, Caller& caller,
                                      std::unique_ptr<TensorProcedure> procedure) {
  TensorProcedure& inner = *procedure;
  if (inner.gpu() == kOnHost) return start_on_host(communicator, caller, std::move(procedure));
  Gpu& gpu = communicator.engine().gpu().use(inner.gpu());
  const bool is_captured = gpu.is_capturing(*current_side(inner.gpu()));
  if (is_captured && !inner.only_enqueues())
    require_not_capturing(inner.gpu(),
                          "a sparse all_reduce, or a gradient sync with MESH_OVERLAP=1,");
  release_finished_work();
  const auto work =
      std::make_shared<GpuWork>(gpu, StreamUser{StreamUser::group, communicator.group().context},
                                std::move(procedure), is_captured);
  inner.for_each_operand(
      [&](Operand& operand) { work->resize_locks.push_back(operand.take_resize_lock()); });
  // Without the agreement there is nothing to wait for, and the order of the calls must be that of
  // the launches. A capture must have the launch before it ends.
  if (is_captured ||
      (inner.only_enqueues() && !communicator.engine().settings().agree_between_hosts))
    run_on_this_thread(communicator, caller, work, inner);
  else
    work->host_part = communicator.start(
        caller, std::make_unique<OnSideStream>(work, inner, communicator.gpu_group()));
  return work;
}

std::shared_ptr<Work> start_request(Communicator& communicator, Caller& caller,
                                    const std::shared_ptr<Request>& request) {
  auto& operand = static_cast<Operand&>(*request->attachment);
  if (operand.gpu() == kOnHost) {
    if (auto place = operand.output_place())
      request->check_result = [place = std::move(*place)] { place.require_unmoved(); };
    communicator.start(caller, request);
    return request;
  }
  require_not_capturing(operand.gpu(), "a message");
  release_finished_work();
  const StreamUser user{request->is_send() ? StreamUser::sends : StreamUser::receives,
                        static_cast<uint64_t>(request->peer)};
  const auto work = std::make_shared<GpuWork>(communicator.engine().gpu().use(operand.gpu()), user,
                                              std::move(request->attachment), false);
  work->resize_locks.push_back(operand.take_resize_lock());
  work->begin();
  if (!request->data.empty()) request->side = handle_of(work->side);
  work->host_part = request;
  request->attachment = std::make_unique<MessageEnd>(work, operand);
  try {
    communicator.start(caller, request);
  } catch (...) {
    if (!request->self) request->attachment.reset();  // It and the work hold each other.
    throw;
  }
  return work;
}

const Request* request_of(const Work* work) {
  const auto* on_gpu = dynamic_cast<const GpuWork*>(work);
  return dynamic_cast<const Request*>(on_gpu ? on_gpu->host_part.get() : work);
}

std::optional<c10::Device> gpu_of(const Work* work) {
  const auto* on_gpu = dynamic_cast<const GpuWork*>(work);
  return on_gpu ? std::optional(on_gpu->side.device()) : std::nullopt;
}

void after_results(Work* work, FunctionRef<void> step) {
  auto* on_gpu = dynamic_cast<GpuWork*>(work);
  if (on_gpu) on_gpu->allow_resizing();
  const c10::OptionalStreamGuard on_side(on_gpu ? std::optional(on_gpu->side) : std::nullopt);
  step();
}

void release_finished_work() {
  std::unique_lock lock(unreleased.mutex);
  while (!unreleased.works.empty()) {
    std::shared_ptr<GpuWork> oldest = std::move(unreleased.works.front());
    unreleased.works.pop_front();
    lock.unlock();  // Releasing may run Python code.
    if (oldest->try_release()) oldest.reset();
    lock.lock();
    if (oldest) return unreleased.works.push_front(std::move(oldest));
  }
}

}  // namespace mesh
