#include "p2p/request.h"

#include "runtime/messenger.h"

namespace mesh {

// Closing a messenger ends all its requests, so one that has lost its messenger is done.

void Request::wait(Caller& caller) try {
  if (const auto owner = done() ? nullptr : messenger.lock()) {
    owner->require_own_process();
    Monitor::note_user_thread();
    if (!owner->wait(caller, *this)) throw owner->timeout_error(*this, caller.timeout());
  }
  settle(&caller);
  rethrow();
} catch (const Error& error) {
  if (const auto owner = messenger.lock(); owner && !owner->inherited()) {
    if (is_send() && done()) owner->note_reported(*this);
    if (peer != kAnySource) owner->pass_on(error);
  }
  throw;
}

bool Request::poll(Caller& caller) {
  if (const auto owner = done() ? nullptr : messenger.lock()) owner->poll(caller);
  return done();
}

void Request::cancel(std::exception_ptr reason) {
  const auto owner = messenger.lock();
  if (!owner) return;
  owner->cancel(*this, std::move(reason));
  if (is_send()) owner->note_reported(*this);
}

std::string Request::describe() const {
  return concat(is_send() ? "send(" : "recv(", mesh::describe(dtype, count()),
                is_send() ? ", dst=" : ", src=", peer == kAnySource ? "any" : std::to_string(peer),
                ", tag=", tag, ")");
}

}  // namespace mesh
