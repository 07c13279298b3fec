#pragma once

#include <set>
#include <thread>

#include "python/rpc_endpoint.h"

namespace mesh {

// A process's connections to actors, and its calls that have no reply yet.
//
// Any thread may send. One thread at a time, the reader, waits on the connections and hands out
// everybody's replies; other waiting threads sleep until its turn ends.
//
// A reply leaves its ring only after its handler has returned. So if a handler raises, as on
// Ctrl-C, it is called again for the same reply, and must allow that.
class RpcClient : RpcEndpoint {
 public:
  struct Handlers {
    // This takes (call, index, number, connection, kind, form, body) and returns whether the reply
    // is a failure. One whose kind and form are zero goes to call.answer(index, body) instead.
    pybind11::object on_reply;
    // This takes (call, index, number, how), for a call whose connection has ended. `how` is
    // "refused", "unreachable" or "died".
    pybind11::object on_loss;
    // This is called after failures, once all that had arrived with them has been handed out.
    pybind11::object after_failures;
  };

  // `token` tells actors which process calls.
  RpcClient(uint64_t token, Handlers handlers)
      : RpcEndpoint(token), handlers_(std::move(handlers)) {}

  // An actor goes by the name of its socket. If it is on another host, the name is followed by a
  // space, the address of that host's gateway, a space, and the gateway's port.

  // Sends a call to these actors, or throws and sends it to none. It sets `call.number`, never
  // waits, and returns whether one of the mailboxes is full now.
  bool send(pybind11::handle call, const std::vector<std::string>& names, RpcMessage message,
            const RpcBuffers& buffers);
  bool is_full(const std::string& name);
  // Returns how many calls that actor has not answered, or -1 if it is gone.
  int64_t count_pending(const std::string& name);
  // Dials if need be. Returns a number that changes with each new connection to that actor, or 0
  // if it is gone.
  uint64_t identify_connection(const std::string& name);
  // Makes later calls fail at once, where dialling would take seconds. The host is "address port".
  void set_host_lost(const std::string& host, bool is_lost) {
    is_lost ? void(lost_hosts_.insert(host)) : void(lost_hosts_.erase(host));
  }
  // Returns the actors of other hosts that would miss a call if this process exited now.
  std::vector<std::string> list_undelivered();
  // Returns (call, index) for each reply that is still to come.
  pybind11::list list_pending() const;

  // Reads replies until ready() or for this long, without sleeping. It does nothing while another
  // thread is the reader. Returns ready().
  bool spin(pybind11::handle ready, double seconds);
  // Returns true if ready(). Else it waits once, for news or for this long, and returns false.
  bool wait(pybind11::handle ready, double seconds);
  // Hands out all that has come, or lets the reader finish doing so.
  void catch_up();

  // For the background thread. Returns when calls are pending and no other thread reads, or
  // as soon as calls are pending if `at_once` is set or hurry() has been called.
  void await_unattended_calls(bool at_once);
  void hurry();

  // A mailbox is full when its unread buffers hold more bytes than this.
  size_t buffer_limit = SIZE_MAX;
  Key key{};  // This is that of the gateways.

 private:
  class Turn;

  struct Pending {
    pybind11::object call;
    size_t index;  // The actor's place among those that were called.
  };
  struct Server {
    std::string name;  // It is empty for a constructor's connection, which serves only one call.
    RpcConnectionPtr connection;
    std::map<uint64_t, Pending> pending{};  // The key is the call's number.
    Instant last_used{};
    uint64_t serial = 0;
    bool is_listed = false;  // It is false if nobody listened, and after forget().
  };
  using ServerPtr = std::shared_ptr<Server>;

  void on_events(Endpoint::Events& events) override;
  Address locate(const std::string& name) const;
  ServerPtr connect(const std::string& name, bool for_constructor);
  bool is_over_limit(const Server& server) const;
  bool is_another_thread_reading() const;
  void await_end_of_turn(Duration longest);
  void serve_sockets(Duration longest);
  void read_all();
  void read(Server& server);
  void fail_pending(Server& server);
  void finish(Server& server, uint64_t number);
  void forget(Server& server);

  const Handlers handlers_;
  std::unordered_map<std::string, ServerPtr> by_name_;
  std::unordered_map<Connection*, ServerPtr> by_transport_;
  std::deque<std::shared_ptr<Connection>> ended_;
  std::set<std::string> lost_hosts_;
  // These actors of other hosts have not answered since their connection ended.
  std::set<std::string> missing_;
  uint64_t last_number_ = 0, last_serial_ = 0;
  Instant last_served_{};
  bool has_dialled_ = false;  // Only serving the sockets makes a new connection readable.
  bool has_failures_ = false;

  std::thread::id reader_;
  bool is_reader_asleep_ = false;
  // Threads read these without the GIL.
  std::atomic<uint64_t> turns_{0};
  std::atomic<size_t> pending_count_{0};
  std::atomic<bool> is_hurried_{false};
  Doorbell turn_ended_, call_sent_, hurried_;
};

}  // namespace mesh
