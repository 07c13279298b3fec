#pragma once

#include "transport/connection.h"
#include "transport/epoll.h"
#include "transport/handshake.h"

namespace mesh {

// A few bytes for the diagnostics of a process on another host.
struct ControlMessage {
  static constexpr size_t kMostBytes = 4096;

  uint64_t peer;
  std::string bytes;
};

// What peers send to the endpoint itself, which reads it even while its process computes.
struct OutOfBand {
  std::vector<Notice> notices;
  std::vector<ControlMessage> controls;
};

// A connection as its Endpoint drives it.
//
// It has one socket, unless two processes of one host dialled each other at the same moment. Each
// then writes on its own and reads on the other's, so that neither has to take back a ring that it
// has sent. Between hosts only one call is kept, because TCP acknowledges for free only when the
// replies travel on the same socket.
class SocketConnection : public Connection {
 public:
  // Sends this side's hello. Throws if this process lacks the means.
  virtual void greet(Hello hello) = 0;
  // Says that nobody is there to send a hello to.
  virtual void abandon_greeting() = 0;
  // Returns false while the system refuses the hello for a passing reason. Then call again soon.
  virtual bool retry_greeting() { return true; }
  // Takes the peer's hello. Throws if this process lacks the means.
  virtual void establish(IncomingHello& incoming) = 0;
  // Does what can be done on the sockets. Unless `until_empty`, it may take a short read to mean
  // that nothing else has come, which saves a system call.
  virtual void on_sockets_ready(OutOfBand& received, bool until_empty) = 0;
  // Returns false if the notice has to wait for a pulse.
  virtual bool send_notice(Notice notice) = 0;
  // Is called about once a second for as long as it returns true.
  virtual bool on_pulse() = 0;

  int write_socket() const { return first_socket_.get(); }
  int read_socket() const { return second_socket_ ? second_socket_.get() : first_socket_.get(); }

 protected:
  friend class Endpoint;

  explicit SocketConnection(Descriptor socket) : first_socket_(std::move(socket)) {}

  // Has the endpoint call on_sockets_ready() again.
  void raise_event() const {
    if (const auto epoll = epoll_.lock()) epoll->raise(read_socket());
  }

  Descriptor first_socket_;  // There is none if nobody listened.
  Descriptor second_socket_;
  std::string forward_to_;
  std::weak_ptr<Epoll> epoll_;
  bool is_end_reported_ = false;
};

}  // namespace mesh
