#pragma once

#include "python/rpc_endpoint.h"

namespace mesh {

// The connections of one actor's callers. Only the actor's thread uses it, but see may_bring().
class RpcServer : RpcEndpoint {
 public:
  // Takes over the listening socket, also if it throws.
  explicit RpcServer(Descriptor listener);

  // This is readable when poll() has something to do.
  int fd() const { return endpoint_.fd(); }
  // Accepts callers, forgets those that have gone, and flushes the replies. It never waits.
  void poll();
  // Whether poll() has work ahead that fd() does not announce.
  bool needs_polling() const {
    return !is_flushed() || has_unaccepted_caller_ || endpoint_.is_greeting();
  }
  // Whether a lack of descriptors or memory, on either side, may have cost the constructor's call.
  bool has_refused() const { return has_refused_; }
  // While this is set, a call makes fd() readable. Set it, and then peek once more.
  void set_sleeping(bool sleeping);
  // Spins until a call may have come.
  void spin(double seconds);
  // The same, but only if peek() has found a call half-way. Returns whether more has come. A
  // receiver that sleeps instead is often woken on the sender's core, which halves their speed.
  bool spin_for_rest(double seconds);

  // Returns the next call as (connection, token, number, kind, form, envelope, body), or None.
  // Callers take turns, and one that does not read its replies
  // is passed over. The call stays in the mailbox, and its buffers valid, until take().
  pybind11::object peek(bool only_constructor);
  void take(RpcConnection& connection);
  // Returns needs_polling().
  bool reply(const RpcConnectionPtr& connection, uint64_t number, uint8_t kind, uint8_t form,
             std::string_view body, const RpcBuffers& buffers);
  // Whether every reply has reached its caller's host, so that closing cannot lose it.
  bool has_delivered() const;

  // Whether this call of that client is in the mailbox or can still arrive. A client dials all
  // ranks before it sends to any, so the answer is final once another rank has the call.
  //
  // Any thread may ask. It must then wake the actor's thread, since this can empty fd().
  bool may_bring(uint64_t token, uint64_t number);

 private:
  struct Client {
    RpcConnectionPtr connection;
    bool is_queued = false;
  };

  void on_events(Endpoint::Events& events) override;
  void serve_sockets();
  void find_calls();
  void enqueue(Connection& transport);
  bool may_take(RpcConnection& connection, bool only_constructor);

  const int listener_;
  bool has_unaccepted_caller_ = false;
  bool has_refused_ = false;
  bool is_half_way_ = false;
  std::unordered_map<Connection*, Client> clients_;
  std::deque<Connection*> queue_;  // Each of these had a call when it was added.
  // These are kept until their calls have been taken, since what was sent still counts.
  std::vector<std::shared_ptr<Connection>> ended_;
};

}  // namespace mesh
