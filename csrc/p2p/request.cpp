#include "p2p/request.h"

namespace mesh {

// Shutting down ends all requests, so one that has lost its driver is done.

void Request::wait(Caller& caller) try {
  if (const auto owner = done() ? nullptr : driver.lock()) owner->wait(caller, *this);
  settle(&caller);
  rethrow();
} catch (const Error& error) {
  if (const auto owner = driver.lock()) owner->note_reported(*this, &error);
  throw;
}

bool Request::poll(Caller& caller) {
  if (const auto owner = done() ? nullptr : driver.lock()) owner->poll(caller);
  return done();
}

void Request::cancel(std::exception_ptr reason) {
  const auto owner = driver.lock();
  if (!owner) return;
  owner->cancel(*this, std::move(reason));
  owner->note_reported(*this, nullptr);
}

std::string Request::describe() const {
  return concat(is_send() ? "send(" : "recv(", mesh::describe(dtype, count()),
                is_send() ? ", dst=" : ", src=", peer == kAnySource ? "any" : std::to_string(peer),
                ", tag=", tag, ")");
}

}  // namespace mesh
