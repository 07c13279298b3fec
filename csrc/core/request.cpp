#include "core/request.h"

#include "core/messenger.h"

namespace mesh {

// Closing a messenger ends all its requests, so one that has lost its messenger is done.

void Request::wait(Caller& caller) {
  if (const auto owner = done() ? nullptr : messenger.lock()) {
    owner->require_own_process();
    if (!owner->wait(caller, [&] { return done(); }, [] {})) throw timeout_error(caller.timeout());
  }
  settle(&caller);
  rethrow();
}

bool Request::poll(Caller& caller) {
  if (const auto owner = done() ? nullptr : messenger.lock()) owner->poll(caller);
  return done();
}

void Request::cancel(std::exception_ptr reason) {
  if (const auto owner = messenger.lock()) owner->cancel(*this, std::move(reason));
}

std::string Request::describe() const {
  return concat(is_send() ? "send(" : "recv(", mesh::describe(dtype, count()),
                is_send() ? ", dst=" : ", src=", peer == kAnySource ? "any" : std::to_string(peer),
                ", tag=", tag, ")");
}

Error Request::timeout_error(Duration waited) const {
  const std::string awaited = peer == kAnySource ? "any rank" : concat("rank ", peer);
  return Error(
      Failure::timeout,
      concat("rank ", group->ranks[group->me], " timed out after ", to_seconds(waited), " s in ",
             describe(), ", waiting for ", awaited, is_send() ? " to receive" : " to send",
             ". Check that it makes the matching call, with the same group and tag, or "
             "raise the timeout"),
      peer);
}

}  // namespace mesh
