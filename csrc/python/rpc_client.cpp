#include "python/rpc_client.h"

#include "torch/python_caller.h"
#include "transport/shm/shm_connection.h"

namespace mesh {
namespace {

// Calls that no thread has looked at for this long are left to the background thread. It is also
// the longest that a stream of replies may keep the sockets from being served.
constexpr Duration kUnattended = 5ms;

const char* name_end(const RpcConnection* connection) {
  const PeerState state = connection ? connection->transport().state() : PeerState::unreachable;
  return state == PeerState::refused       ? "refused"
         : state == PeerState::unreachable ? "unreachable"
                                           : "died";
}

bool ask(pybind11::handle predicate) { return pybind11::bool_(predicate()); }

}  // namespace

// Makes the calling thread the reader. Turns can nest, since a signal handler may call an actor.
class RpcClient::Turn {
 public:
  explicit Turn(RpcClient& client)
      : client_(client), outer_(std::exchange(client.reader_, std::this_thread::get_id())) {}
  Turn(const Turn&) = delete;
  ~Turn() {
    client_.reader_ = outer_;
    ++client_.turns_;
    client_.turn_ended_.ring();
  }

 private:
  RpcClient& client_;
  const std::thread::id outer_;
};

Address RpcClient::locate(const std::string& name) const {
  const size_t first = name.find(' '), last = name.rfind(' ');
  if (first == name.npos) return {.socket_name = name};
  return {.ip = name.substr(first + 1, last - first - 1),
          .port = static_cast<uint16_t>(std::stoi(name.substr(last))),
          .key = key,
          .forward_to = name.substr(0, first)};
}

RpcClient::ServerPtr RpcClient::connect(const std::string& name, bool for_constructor) {
  if (!lost_hosts_.empty() && lost_hosts_.contains(name.substr(name.find(' ') + 1)))
    return std::make_shared<Server>();
  const Instant now = Clock::now();
  if (const auto found = by_name_.find(name); found != by_name_.end() && !for_constructor) {
    Server& known = *found->second;
    // Nobody watches an idle connection, and its process may have been restarted meanwhile.
    const bool is_watched = !known.pending.empty() || now - known.last_used < kUnattended;
    if (known.connection->is_alive() && (is_watched || known.connection->has_peer())) {
      known.last_used = now;
      return found->second;
    }
    if (known.connection->is_remote()) missing_.insert(name);
    by_name_.erase(found);  // The reader will find that it has ended.
  }
  // An actor never dials its caller. With the highest id for it, frames need not await its answer.
  const auto transport = endpoint_.connect(locate(name), UINT64_MAX);
  const auto server = std::make_shared<Server>(Server{for_constructor ? "" : name,
                                                      std::make_shared<RpcConnection>(transport),
                                                      {},
                                                      now,
                                                      ++last_serial_});
  if (!server->connection->is_alive()) {
    endpoint_.disconnect(*transport);
    return server;
  }
  post(server->connection, {.role = RpcMessage::Role::opening, .number = last_number_});
  server->is_listed = has_dialled_ = true;
  by_transport_.emplace(transport.get(), server);
  if (!for_constructor) by_name_.emplace(name, server);
  return server;
}

bool RpcClient::send(pybind11::handle call, const std::vector<std::string>& names,
                     RpcMessage message, const RpcBuffers& buffers) {
  static const pybind11::handle number = PyUnicode_InternFromString("number");
  require_own_process();
  const bool is_constructor = message.role == RpcMessage::Role::constructor;
  std::vector<ServerPtr> servers;
  try {
    for (const auto& name : names) servers.push_back(connect(name, is_constructor));
  } catch (const Error&) {
    // These were never read from, so a thread that is not the reader may remove them.
    for (const ServerPtr& server : servers) {
      if (is_constructor) forget(*server);
    }
    throw;
  }
  // No Python runs in this loop. So either all ranks get a call or none, and all get the calls of
  // several threads in one order. Otherwise their collectives would pair up wrongly.
  message.number = ++last_number_;
  call.attr(number) = message.number;
  bool is_any_full = false;
  std::vector<size_t> lost;
  for (size_t index = 0; index < servers.size(); ++index) {
    Server& server = *servers[index];
    if (!server.is_listed) {
      lost.push_back(index);
      continue;
    }
    post(server.connection, message, buffers);
    server.pending.emplace(message.number,
                           Pending{pybind11::reinterpret_borrow<pybind11::object>(call), index});
    ++pending_count_;
    is_any_full |= is_over_limit(server);
  }
  call_sent_.ring();
  for (const size_t index : lost)
    handlers_.on_loss(call, index, message.number, name_end(servers[index]->connection.get()));
  if (!lost.empty()) handlers_.after_failures();
  return is_any_full;
}

bool RpcClient::is_over_limit(const Server& server) const {
  const RpcConnection& connection = *server.connection;
  // One large argument is always taken, whatever its size.
  return connection.has_backlog() ||
         (connection.unread_bytes() > buffer_limit && connection.unread_messages() > 1);
}

bool RpcClient::is_full(const std::string& name) {
  require_own_process();
  flush();
  const auto found = by_name_.find(name);
  return found != by_name_.end() && is_over_limit(*found->second);
}

int64_t RpcClient::count_pending(const std::string& name) {
  require_own_process();
  const ServerPtr server = connect(name, false);
  // Between hosts, dialling does not tell at once whether anybody listens.
  if (server->is_listed && server->connection->transport().is_established()) missing_.erase(name);
  return server->is_listed && !missing_.contains(name) ? std::ssize(server->pending) : -1;
}

uint64_t RpcClient::identify_connection(const std::string& name) {
  require_own_process();
  const ServerPtr server = connect(name, false);
  return server->is_listed ? server->serial : 0;
}

std::vector<std::string> RpcClient::list_undelivered() {
  std::vector<std::string> names;
  for (const auto& [name, server] : by_name_) {
    const RpcConnection& connection = *server->connection;
    if (connection.is_remote() && connection.is_alive() &&
        (connection.has_unsent() || !connection.transport().is_flushed()))
      names.push_back(name);
  }
  return names;
}

pybind11::list RpcClient::list_pending() const {
  // Making a tuple can start Python's collector, and so let other threads change the tables.
  std::vector<Pending> copies;
  for (const auto& [transport, server] : by_transport_) {
    for (const auto& [number, pending] : server->pending) copies.push_back(pending);
  }
  pybind11::list all;
  for (const auto& [call, index] : copies) all.append(pybind11::make_tuple(call, index));
  return all;
}

bool RpcClient::is_another_thread_reading() const {
  return reader_ != std::thread::id() && reader_ != std::this_thread::get_id();
}

bool RpcClient::spin(pybind11::handle ready, double seconds) {
  require_own_process();
  if (is_another_thread_reading()) return ask(ready);
  const Turn turn(*this);
  const Instant deadline = Clock::now() + from_seconds(seconds);
  for (bool may_go_on = true; may_go_on;) {
    may_go_on = seconds > 0 && !has_dialled_ && spin_for_frames(deadline, pending_count_ == 1);
    const Instant now = Clock::now();
    const bool has_spun = seconds > 0;
    if (has_dialled_ || now - last_served_ > kUnattended || (has_remote_peers_ && !has_spun))
      serve_sockets(0s);
    read_all();
    if (ask(ready)) return true;
    may_go_on &= now < deadline;
  }
  return false;
}

bool RpcClient::wait(pybind11::handle ready, double seconds) {
  require_own_process();
  const uint64_t turns = turns_;
  if (ask(ready)) return true;
  // Another thread may have handed out the awaited reply while ready() ran.
  if (turns_ != turns) return false;
  if (is_another_thread_reading()) {
    await_end_of_turn(from_seconds(seconds));
    return false;
  }
  const Turn turn(*this);
  Poller& poller = endpoint_.poller();
  poller.set_sleeping_on_sockets(true);
  const bool has_news = flush() || poller.may_have_frames() || !ended_.empty();
  serve_sockets(has_news ? 0s : from_seconds(seconds));
  poller.set_sleeping_on_sockets(false);
  read_all();
  return false;
}

void RpcClient::catch_up() {
  require_own_process();
  // The wait has a limit, because the reader's handlers may need a lock that our caller holds.
  if (is_another_thread_reading() && !is_reader_asleep_) await_end_of_turn(1s);
  if (is_another_thread_reading()) return;
  const Turn turn(*this);
  serve_sockets(0s);
  read_all();
}

void RpcClient::await_end_of_turn(Duration longest) {
  // The turn cannot end before this, since we hold the GIL.
  const uint32_t armed = turn_ended_.arm();
  PythonCaller caller;
  caller.release();
  turn_ended_.sleep(armed, longest);
}

void RpcClient::serve_sockets(Duration longest) {
  has_dialled_ = false;
  is_reader_asleep_ = longest > 0s;
  PythonCaller caller;
  if (is_reader_asleep_) caller.release();
  Endpoint::Events events = endpoint_.poll(longest);
  caller.resume();
  is_reader_asleep_ = false;
  last_served_ = Clock::now();
  on_events(events);
}

void RpcClient::on_events(Endpoint::Events& events) {
  for (auto& transport : events.ended) ended_.push_back(std::move(transport));
}

void RpcClient::read_all() {
  for (bool had_failures = false;;) {
    // The handlers may send, or read, so they do not run inside the poller.
    std::vector<ServerPtr> readable;
    endpoint_.poller().visit(
        [&](Connection& transport) { readable.push_back(by_transport_.at(&transport)); });
    for (const ServerPtr& server : readable) read(*server);
    while (!ended_.empty()) {
      const auto found = by_transport_.find(ended_.front().get());
      if (found == by_transport_.end()) {
        ended_.pop_front();
        continue;
      }
      const ServerPtr server = found->second;
      read(*server);  // What the actor finished sending still counts.
      if (server->connection->is_remote() && !server->name.empty()) missing_.insert(server->name);
      fail_pending(*server);
      forget(*server);
    }
    if (!std::exchange(has_failures_, false)) {
      flush();
      if (had_failures) handlers_.after_failures();
      return;
    }
    // The cause of a failure may be on a connection that we have passed, or be a death.
    had_failures = true;
    serve_sockets(0s);
  }
}

void RpcClient::read(Server& server) {
  static const pybind11::handle answer = PyUnicode_InternFromString("answer");
  RpcConnection& connection = *server.connection;
  while (server.is_listed && connection.has_message()) {
    const RpcMessage reply = connection.front();
    const auto found = server.pending.find(reply.number);
    if (found == server.pending.end()) {
      pop(connection);
      continue;
    }
    const auto [call, index] = found->second;
    const pybind11::bytes body(reply.body);
    if (reply.kind == 0 && reply.form == 0) {
      call.attr(answer)(index, body);
    } else if (handlers_
                   .on_reply(call, index, reply.number, server.connection, reply.kind, reply.form,
                             body)
                   .cast<bool>()) {
      has_failures_ = true;
    }
    // A nested turn may have taken the reply meanwhile.
    if (!server.pending.contains(reply.number)) continue;
    pop(connection);
    finish(server, reply.number);
    if (server.name.empty()) forget(server);
  }
}

void RpcClient::fail_pending(Server& server) {
  const char* const how = name_end(server.connection.get());
  while (!server.pending.empty()) {
    const auto [number, pending] = *server.pending.begin();
    has_failures_ = true;
    handlers_.on_loss(pending.call, pending.index, number, how);
    finish(server, number);
  }
}

// The caller must hold a reference to the call, so that no Python runs here.
void RpcClient::finish(Server& server, uint64_t number) {
  pending_count_ -= server.pending.erase(number);
}

void RpcClient::forget(Server& server) {
  if (!std::exchange(server.is_listed, false)) return;
  Connection& transport = server.connection->transport();
  endpoint_.disconnect(transport);
  if (const auto found = by_name_.find(server.name);
      found != by_name_.end() && found->second.get() == &server)
    by_name_.erase(found);
  by_transport_.erase(&transport);
}

void RpcClient::await_unattended_calls(bool at_once) {
  if (at_once && pending_count_ != 0) return;
  PythonCaller caller;
  caller.release();
  for (;;) {
    const uint64_t turns = turns_;
    const uint32_t armed = hurried_.arm();
    if (!is_hurried_) hurried_.sleep(armed, kUnattended);
    const bool is_wanted = is_hurried_.exchange(false) || turns_ == turns;
    if (is_wanted && pending_count_ != 0) return;
    // While calls come and go, this thread stays off the doorbell that each of them would ring.
    if (!is_wanted) continue;
    const uint32_t armed_for_call = call_sent_.arm();
    if (pending_count_ == 0) call_sent_.sleep(armed_for_call, kForever);
  }
}

void RpcClient::hurry() {
  is_hurried_ = true;
  hurried_.ring();
}

}  // namespace mesh
