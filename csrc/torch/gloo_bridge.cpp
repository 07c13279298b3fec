#include "torch/gloo_bridge.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/error.h"
#include "torch/python_caller.h"

namespace mesh {
namespace {

// mesh's own wait applies the user's timeout.
constexpr std::chrono::hours kGlooTimeout{24 * 365};

at::Tensor as_tensor(Block block, std::shared_ptr<void> owner) {
  return at::from_blob(
      block.data(), {std::ssize(block)}, [owner = std::move(owner)](void*) {},
      at::TensorOptions(at::kByte));
}

class GlooBridge final : public Bridge {
 public:
  explicit GlooBridge(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  ~GlooBridge() override {
    // Gloo's destructor would wait for a transfer that may never end.
    if (latest_ && !latest_->completed()) gloo_.release();
  }

  void all_to_all(std::shared_ptr<void> owner, Block outgoing, std::vector<int64_t> outgoing_sizes,
                  Block incoming, std::vector<int64_t> incoming_sizes, Done done) override {
    at::Tensor output = as_tensor(incoming, owner), input = as_tensor(outgoing, owner);
    c10d::AllToAllOptions options;
    options.timeout = kGlooTimeout;
    follow(*gloo_->alltoall_base(output, input, incoming_sizes, outgoing_sizes, options),
           std::move(done));
  }

  void broadcast(std::shared_ptr<void> owner, Block data, int root_host, Done done) override {
    std::vector<at::Tensor> tensors{as_tensor(data, std::move(owner))};
    c10d::BroadcastOptions options;
    options.rootRank = root_host;
    options.timeout = kGlooTimeout;
    follow(*gloo_->broadcast(tensors, options), std::move(done));
  }

 private:
  void follow(c10d::Work& work, Done done) {
    latest_ = work.getFuture();
    latest_->addCallback(
        [done = std::move(done)](c10::ivalue::Future& ended) { done(ended.exception_ptr()); });
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<c10::ivalue::Future> latest_;
};

}  // namespace

BridgeFactory gloo_bridges(PyObject* connect) {
  return [connect = hold(connect)](const Group& leaders,
                                   const Introduce& introduce) -> std::unique_ptr<Bridge> {
    const Gil gil;
    // Kept here, so that it comes out as it was, and not as whatever Gloo wraps it in.
    std::exception_ptr own_error;
    const py::cpp_function all_gather([&](std::string own) {
      const py::gil_scoped_release release;
      try {
        return introduce(std::move(own));
      } catch (const std::exception&) {
        own_error = std::current_exception();
        throw std::runtime_error("the ranks could not be introduced");
      }
    });
    try {
      const py::object gloo = py::handle(connect.get())(leaders.me, leaders.size(), all_gather);
      return std::make_unique<GlooBridge>(gloo.cast<c10::intrusive_ptr<c10d::Backend>>());
    } catch (py::error_already_set& error) {
      if (own_error) std::rethrow_exception(own_error);
      if (!error.matches(PyExc_Exception)) throw;
      fail(Failure::other, "Gloo could not connect ", name_ranks(leaders.ranks), ": ",
           std::string(py::str(error.value())));
    }
  };
}

}  // namespace mesh
