#pragma once

// Asynchronous calls. Those on a GPU run on a side stream, after what the current stream has so
// far. Their wait() returns once all is enqueued, and makes the stream of its caller wait.

#include "collective/communicator.h"
#include "torch/operand.h"

namespace mesh {

// A procedure on the user's tensors.
class TensorProcedure : public Procedure {
 public:
  virtual void for_each_operand(const std::function<void(Operand&)>&) {}
  // Whether its steps are all collectives on its own device, whose results the host does not read.
  virtual bool only_enqueues() const { return false; }
};

std::shared_ptr<Work> start_procedure(Communicator& communicator, Caller& caller,
                                      std::unique_ptr<TensorProcedure> procedure);
// The request's attachment is its operand.
std::shared_ptr<Work> start_request(Communicator& communicator, Caller& caller,
                                    const std::shared_ptr<Request>& request);

// The request behind a work, or null.
const Request* request_of(const Work* work);
std::optional<c10::Device> gpu_of(const Work* work);
// Runs `step` with the stream current on which the work's results are ready.
void after_results(Work* work, FunctionRef<void> step);
// Lets go of the tensors of calls that nobody waited for, as far as the GPU has finished with them.
void release_finished_work();

}  // namespace mesh
