#pragma once

#include "transport/connection.h"

namespace mesh {

// One end of a connection for one-sided access. The lock of its RdmaService guards it.
class RdmaSession {
 public:
  // After this much, other sessions and other threads get the lock.
  static constexpr size_t kTurnBytes = 1 << 20;

  explicit RdmaSession(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)) {}
  virtual ~RdmaSession() = default;

  // Returns whether anything has moved. Throws a ProtocolError if the peer makes no sense.
  virtual bool advance() = 0;
  // Whether advance() may have work even if no frame comes.
  virtual bool is_busy() const = 0;
  // Nothing touches the connection after this.
  virtual void end(PeerState /*state*/) {}

  Connection& connection() const { return *connection_; }

 protected:
  std::shared_ptr<Connection> connection_;
};

}  // namespace mesh
