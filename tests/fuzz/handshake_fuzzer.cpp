// Feeds an endpoint whatever a TCP peer could send, at each stage of the handshake. `make fuzz`
// runs this.
//
// The input chooses whether the endpoint dials or listens, and whether its peer knows the key. A
// peer without the key must never get a connection, and nothing may be left open afterwards.

#include <fuzzer/FuzzedDataProvider.h>
#include <sys/socket.h>

#include "../cpp/parties.h"

using namespace mesh;
using namespace mesh::test;

namespace {

void converse(FuzzedDataProvider& input) {
  const bool endpoint_dials = input.ConsumeBool(), knows_key = input.ConsumeBool();
  Party tested(1);
  Listeners listeners;
  const auto listening = listeners.take();
  const Address address = (endpoint_dials ? listeners : tested.listeners).address(false);
  if (endpoint_dials) tested.endpoint.connect(address, 2);
  const Descriptor socket =
      endpoint_dials ? Descriptor(accept(listening[1].get(), nullptr, nullptr)) : dial(address);
  const linger reset{1, 0};  // Otherwise closed sockets would soon use up the ports.
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  const auto write = [&](const void* data, size_t bytes) {
    ::send(socket.get(), data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
  };

  using Role = Authentication::Role;
  Authentication own(endpoint_dials ? Role::listener : Role::caller,
                     knows_key ? address.key : Key{});
  while (input.remaining_bytes() != 0) {
    switch (input.ConsumeIntegralInRange(0, 4)) {
      case 0: own.advance(socket.get()); break;
      case 1: {
        const auto bytes = input.ConsumeBytes<uint8_t>(input.ConsumeIntegralInRange(0, 100));
        write(bytes.data(), bytes.size());
        break;
      }
      case 2: {
        const Hello hello{.sender = input.ConsumeIntegral<uint8_t>(),
                          .refusal = PeerState(input.ConsumeIntegral<uint8_t>() / 16)};
        write(&hello, sizeof hello);
        break;
      }
      case 3: shutdown(socket.get(), SHUT_WR); break;
      default: tested.endpoint.end_unless_established({2, PeerState::died});
    }
    tested.poll();
    for (const auto& connection : tested.endpoint.connections())
      CHECK(knows_key || !connection->is_established());
    CHECK(knows_key || (tested.notices.empty() && tested.controls.empty()));
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  // The first endpoint opens descriptors that the process keeps.
  static const size_t descriptors = [] {
    Party(0).poll();
    return count_open_descriptors();
  }();
  FuzzedDataProvider input(data, size);
  converse(input);
  CHECK(count_open_descriptors() == descriptors);
  return 0;
}
