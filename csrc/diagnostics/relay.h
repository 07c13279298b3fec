#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "diagnostics/encoding.h"

namespace mesh {

// The ranks that a message passes, from its sender to its receiver. No two in a row share a host.
using Route = std::vector<int>;

// Carries messages of any length along a route, in pieces that fit into control messages.
//
// The sender chooses the route, so the ranks between keep no state. A message is lost if one of
// them is gone, and late if one is stopped.
class Relay {
 public:
  using SendControl = std::function<void(int rank, std::string bytes)>;
  // The route leads back to the sender. The handler may throw ProtocolError, which drops the
  // message.
  using Handler = std::function<void(const Route& back, Decoder& message)>;

  Relay(int rank, int world_size, SendControl send_control, Handler handler);

  // This is for any thread, and never waits.
  void send(const Route& route, std::string_view message);
  // Takes a control message. The handler runs for one message at a time.
  void receive(int from, std::string_view bytes);
  // The handler is not called once this has returned.
  void close();

 private:
  struct Incomplete {
    uint32_t number;
    std::string bytes;
  };

  const int rank_, world_size_;
  const SendControl send_control_;

  std::mutex send_mutex_;  // It keeps the pieces of two messages apart.
  uint32_t next_number_ = 0;

  std::mutex receive_mutex_;
  Handler handler_;
  std::map<Route, Incomplete> incomplete_;
};

}  // namespace mesh
