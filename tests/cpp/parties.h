#pragma once

// Endpoints that one thread polls in turn.

#include "ranks.h"

namespace mesh::test {

inline Endpoint::Options options_for(uint64_t id, const Key& key) {
  return {.name = "test",
          .id = id,
          .key = key,
          .local_ring_bytes = kPage,
          .remote_ring_bytes = kPage,
          .one_connection_per_peer = true};
}

// An endpoint that listens, and all that it has reported.
struct Party {
  explicit Party(uint64_t id, const std::function<void(Endpoint::Options&)>& adjust = {})
      : id(id),
        endpoint(
            [&] {
              Endpoint::Options options = options_for(id, listeners.address().key);
              if (adjust) adjust(options);
              return options;
            }(),
            shared_heap()) {
    for (Descriptor& listener : listeners.take()) endpoint.listen(std::move(listener));
  }

  std::shared_ptr<Connection> dial(const Party& other, bool local) {
    return endpoint.connect(other.listeners.address(local), other.id);
  }
  void poll() {
    const Endpoint::Events events = endpoint.poll(0s);
    ended.insert(ended.end(), events.ended.begin(), events.ended.end());
    notices.insert(notices.end(), events.notices.begin(), events.notices.end());
    controls.insert(controls.end(), events.controls.begin(), events.controls.end());
  }

  const uint64_t id;
  Listeners listeners;
  Endpoint endpoint;
  std::vector<std::shared_ptr<Connection>> ended;
  std::vector<Notice> notices;
  std::vector<ControlMessage> controls;
};

inline void poll_until(const std::vector<Party*>& parties, const std::function<bool()>& condition) {
  eventually([&] {
    for (Party* party : parties) party->poll();
    return condition();
  });
}

inline void post(Connection& connection, uint64_t number) {
  connection.post({.kind = FrameKind::data, .count = number});
}

// Returns the number in the next frame that the first party's poller finds.
inline uint64_t take(const std::vector<Party*>& parties) {
  std::optional<uint64_t> number;
  poll_until(parties, [&] {
    parties[0]->endpoint.poller().visit([&](Connection& connection) {
      if (number) return;
      number = connection.in.front().header.count;
      connection.in.pop(connection.in.front());
      connection.announce_room();
    });
    return number.has_value();
  });
  return *number;
}

}  // namespace mesh::test
