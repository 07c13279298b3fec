#include "python/rpc_server.h"

#include <poll.h>

namespace mesh {

RpcServer::RpcServer(Descriptor listener) : RpcEndpoint(0), listener_(listener.get()) {
  endpoint_.listen(std::move(listener));
}

void RpcServer::on_events(Endpoint::Events& events) {
  for (const Notice& notice : events.notices) has_refused_ |= notice.state == PeerState::refused;
  for (const auto& transport : events.ended) {
    has_refused_ |= transport->state() == PeerState::refused && !transport->is_established();
    ended_.push_back(transport);
  }
}

void RpcServer::serve_sockets() {
  require_own_process();
  Endpoint::Events events = endpoint_.poll(0s);
  on_events(events);
  // Without descriptors the endpoint may fail even to refuse a caller. It tries again later.
  pollfd listener{listener_, POLLIN, 0};
  has_unaccepted_caller_ = ::poll(&listener, 1, 0) > 0;
}

void RpcServer::poll() {
  serve_sockets();
  std::erase_if(ended_, [&](const auto& transport) {
    if (transport->is_established() && transport->in.has_frame()) return false;
    endpoint_.disconnect(*transport);
    std::erase(queue_, transport.get());
    clients_.erase(transport.get());
    return true;
  });
  flush();
}

void RpcServer::set_sleeping(bool sleeping) {
  require_own_process();
  endpoint_.poller().set_sleeping_on_sockets(sleeping);
  // Room that was made just before would not wake us.
  if (sleeping) flush();
}

void RpcServer::spin(double seconds) {
  require_own_process();
  spin_for_frames(Clock::now() + from_seconds(seconds), true);
}

bool RpcServer::spin_for_rest(double seconds) {
  return std::exchange(is_half_way_, false) &&
         spin_for_frames(Clock::now() + from_seconds(seconds), false);
}

void RpcServer::find_calls() {
  endpoint_.poller().visit([&](Connection& transport) { enqueue(transport); });
  // A client can die between writing a frame and announcing it.
  for (const auto& transport : ended_) {
    if (transport->is_established() && transport->in.has_frame()) enqueue(*transport);
  }
}

void RpcServer::enqueue(Connection& transport) {
  Client& client = clients_[&transport];
  if (!client.connection) {
    client.connection = std::make_shared<RpcConnection>(transport.shared_from_this());
    if (client.connection->front().role == RpcMessage::Role::opening) pop(*client.connection);
  }
  if (!std::exchange(client.is_queued, true)) queue_.push_back(&transport);
}

bool RpcServer::may_take(RpcConnection& connection, bool only_constructor) {
  // This caller has been told that its calls have failed.
  while (connection.has_message() && connection.transport().state() == PeerState::refused) {
    // Other callers would otherwise wait for ever for the constructor that is dropped here.
    has_refused_ |= connection.front().role == RpcMessage::Role::constructor;
    pop(connection);
  }
  if (!connection.has_message()) return is_half_way_ |= connection.is_reading_attachment(), false;
  if (only_constructor) return connection.front().role == RpcMessage::Role::constructor;
  Connection& transport = connection.transport();
  if (transport.has_backlog()) transport.flush();
  return !connection.has_backlog() || !connection.is_alive();
}

pybind11::object RpcServer::peek(bool only_constructor) {
  require_own_process();
  for (bool has_searched = false; !queue_.empty() || !has_searched;) {
    if (queue_.empty()) {
      find_calls();
      has_searched = true;
      continue;
    }
    Client& client = clients_.at(queue_.front());
    if (const RpcConnectionPtr connection = client.connection;
        may_take(*connection, only_constructor)) {
      const RpcMessage call = connection->front();
      return pybind11::make_tuple(connection, connection->transport().peer_id(), call.number,
                                  call.kind, call.form, pybind11::bytes(call.envelope),
                                  pybind11::bytes(call.body));
    }
    client.is_queued = false;
    queue_.pop_front();
  }
  return pybind11::none();
}

void RpcServer::take(RpcConnection& connection) {
  require_own_process();
  if (queue_.empty() || queue_.front() != &connection.transport())
    fail(Failure::bad_value, "only the call that peek() has returned can be taken");
  const bool is_last = connection.front().role == RpcMessage::Role::constructor;
  pop(connection);
  if (is_last) connection.last_number = UINT64_MAX;
  clients_.at(queue_.front()).is_queued = false;
  queue_.pop_front();
}

bool RpcServer::reply(const RpcConnectionPtr& connection, uint64_t number, uint8_t kind,
                      uint8_t form, std::string_view body, const RpcBuffers& buffers) {
  require_own_process();
  if (connection->is_alive())
    post(connection, {.kind = kind, .form = form, .number = number, .body = body}, buffers);
  flush();
  return needs_polling();
}

bool RpcServer::has_delivered() const {
  return is_flushed() &&
         std::ranges::all_of(clients_, [](const auto& entry) { return entry.first->is_flushed(); });
}

bool RpcServer::may_bring(uint64_t token, uint64_t number) {
  serve_sockets();
  find_calls();
  return std::ranges::any_of(clients_, [&](const auto& entry) {
    RpcConnection& connection = *entry.second.connection;
    return connection.transport().peer_id() == token && connection.last_number < number &&
           (connection.is_alive() || connection.has_message());
  });
}

}  // namespace mesh
