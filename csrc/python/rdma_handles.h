#pragma once

// What Python holds of an RdmaService. Each handle keeps the memory that the service may touch, and
// takes it back from the service before it lets go of it.

#include "rdma/service.h"

namespace mesh {

using RdmaServicePtr = std::shared_ptr<RdmaService>;

class Exposure {
 public:
  Exposure(RdmaServicePtr service, uint64_t id, std::shared_ptr<Window> window,
           std::shared_ptr<void> memory = nullptr)
      : service_(std::move(service)), id_(id), memory_(std::move(memory)) {
    service_->expose(id, std::move(window));
  }
  Exposure(const Exposure&) = delete;
  ~Exposure() { withdraw(); }

  void withdraw() {
    if (!service_->inherited()) service_->withdraw(id_);
    memory_.reset();
  }

 private:
  const RdmaServicePtr service_;
  const uint64_t id_;
  std::shared_ptr<void> memory_;
};

struct LinkHandle {
  ~LinkHandle() { close(); }
  void close() const {
    if (!service->inherited()) service->disconnect(link);
  }

  const RdmaServicePtr service;
  const RdmaService::Link link;
};

class TransferHandle {
 public:
  // `check` runs when the result is taken. Without `memory`, the transfer outlives its handle.
  TransferHandle(std::shared_ptr<LinkHandle> link, std::shared_ptr<RdmaTransfer> transfer,
                 uint64_t token, std::shared_ptr<void> memory = nullptr,
                 std::function<void()> check = {})
      : link_(std::move(link)),
        transfer_(std::move(transfer)),
        memory_(std::move(memory)),
        check_(std::move(check)) {
    transfer_->token = token;
    link_->service->post(link_->link, transfer_);
  }
  TransferHandle(const TransferHandle&) = delete;
  ~TransferHandle() {
    if (memory_) cancel();
  }

  bool is_done() const { return transfer_->is_done; }
  bool wait(Duration longest) const { return link_->service->wait(*transfer_, longest); }
  // Unless the transfer is done, it ends with Failure::timeout.
  void cancel() {
    if (!link_->service->inherited())
      link_->service->cancel(link_->link, *transfer_, {Failure::timeout, "it did not answer"});
  }
  // Returns a call's answer, or throws the transfer's error.
  const std::string& result() const {
    if (!is_done()) fail(Failure::other, "the transfer is still under way");
    if (transfer_->error) throw *transfer_->error;
    if (check_) check_();
    return transfer_->answer;
  }

 private:
  const std::shared_ptr<LinkHandle> link_;
  const std::shared_ptr<RdmaTransfer> transfer_;
  const std::shared_ptr<void> memory_;
  const std::function<void()> check_;
};

}  // namespace mesh
