#pragma once

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/gpu_work.h"
#include "torch/python_caller.h"

namespace mesh {

// A call of the backend, as torch sees it. Without attached work it is one that ran at once.
class BackendWork final : public c10d::Work {
 public:
  BackendWork(int rank, c10d::OpType type, const char* title, c10::ArrayRef<at::Tensor> inputs,
              std::vector<at::Tensor> outputs, uint64_t sequence)
      : c10d::Work(rank, type, at::hasCallbacks() ? title : nullptr,
                   at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
        outputs_(std::move(outputs)),
        sequence_(sequence) {}

  // For a message, `patience` is the group's timeout, which torch counts from the call of wait().
  void attach(std::shared_ptr<mesh::Work> work, Duration patience = kForever) {
    work_ = std::move(work);
    patience_ = patience;
    if (!recordFunctionEndCallback_) return;
    auto end_profiling = std::exchange(recordFunctionEndCallback_, nullptr);
    work_ ? work_->then(std::move(end_profiling)) : end_profiling();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (!work_) return true;
    const bool own_timeout = timeout != kNoTimeout;
    PythonCaller caller(own_timeout ? from_seconds(timeout.count() / 1e3) : patience_);
    // dist.recv is irecv and wait. Left posted, it would swallow the next receive's message.
    const auto give_up = [&] {
      if (!own_timeout)
        work_->cancel(std::make_exception_ptr(
            Error(Failure::other, "an earlier wait() gave up on this call")));
    };
    try {
      work_->wait(caller);
    } catch (const Error&) {
      give_up();
      if (!work_->done() || work_->error()) throw;
      work_->wait(caller);  // It has just succeeded, unless its results on the GPU are void.
    } catch (...) {
      give_up();
      throw;
    }
    if (const auto error = work_->outcome()) std::rethrow_exception(error);
    return true;
  }

  bool isCompleted() override {
    PythonCaller caller;
    if (work_ && !work_->poll(caller)) return false;
    if (work_) work_->outcome();  // From now on the user may move the outputs.
    return true;
  }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return work_ ? work_->outcome() : nullptr; }
  uint64_t getSequencenumber() const override { return sequence_; }
  std::vector<at::Tensor> result() override { return outputs_; }
  void abort() override {
    if (work_)
      work_->cancel(std::make_exception_ptr(Error(Failure::other, "this call was aborted")));
  }

  int sourceRank() const override {
    const auto* request = request_of(work_.get());
    if (!request || !request->done() || request->source < 0)
      fail(Failure::other, "only a receive that has succeeded has a source");
    const std::vector<int>& ranks = request->group->ranks;
    return static_cast<int>(std::ranges::find(ranks, request->source) - ranks.begin());
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    std::vector<c10::Device>
        devices;  // Without them, a future would not order its callbacks' streams.
    if (!outputs_.empty() && is_gpu(outputs_[0].device())) devices.push_back(outputs_[0].device());
    const auto future = future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
    lock.unlock();
    // The callback belongs to the work, so a plain pointer to that is enough.
    auto complete = [future, outputs = outputs_, work = work_.get()] {
      if (work && work->outcome()) return future->setError(work->outcome());
      after_results(work, [&] { future->markCompleted(c10::IValue(outputs)); });
    };
    work_ ? work_->then(std::move(complete)) : complete();
    return future;
  }

 private:
  std::shared_ptr<mesh::Work> work_;
  Duration patience_ = kForever;
  const std::vector<at::Tensor> outputs_;
  const uint64_t sequence_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// The calls between startCoalescing() and endCoalescing().
class CombinedWork final : public c10d::Work {
 public:
  using Parts = std::vector<c10::intrusive_ptr<c10d::Work>>;

  CombinedWork(int rank, Parts parts)
      : c10d::Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& part : parts_) part->wait(timeout);
    return true;
  }
  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const auto& part) { return part->isCompleted(); });
  }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override {
    for (const auto& part : parts_) {
      if (const auto error = part->exception()) return error;
    }
    return nullptr;
  }

 private:
  const Parts parts_;
};

}  // namespace mesh
