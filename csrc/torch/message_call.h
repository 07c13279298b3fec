#pragma once

#include "torch/gpu_work.h"

namespace mesh {

inline int checked_tag(int64_t tag) {
  if (tag < 0 || tag > INT32_MAX)
    fail(Failure::bad_value, "'tag' must be between 0 and ", INT32_MAX, ", not ", tag);
  return static_cast<int>(tag);
}

inline std::unique_ptr<Operand> make_operand(Request::Direction direction, Array array) {
  return std::make_unique<Operand>(
      array, direction == Request::Direction::send ? Use::read : Use::write, "tensor");
}

// An asynchronous send or receive, ready for start_request.
inline std::shared_ptr<Request> make_request(Caller& caller, Request::Direction direction,
                                             const Group& group, std::unique_ptr<Operand> operand,
                                             int peer, int tag, bool is_object = false) {
  if (operand->is_packed()) caller.before_copy(operand->block().size());
  operand->gather_inputs();
  auto request = std::make_shared<Request>(
      direction, group, peer, tag, is_object ? DType::object : operand->dtype(), operand->block());
  request->attachment = std::move(operand);
  return request;
}

}  // namespace mesh
