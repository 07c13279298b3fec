// Feeds a rank whatever a peer could send, between calls of its own. `make fuzz` runs this.
//
// Rank 0 is under test, and rank 2 follows the protocols. The input writes for rank 1: raw bytes on
// TCP, or frames and copy states in shared memory. The sanitizers catch any access outside a
// call's buffer.

#include <fuzzer/FuzzedDataProvider.h>

#include "../cpp/scripted.h"
#include "transport/network/network_connection.h"

namespace {

using namespace mesh;
using namespace mesh::test;

// The numbers are mostly small, so that ids, sizes and tags often fit.
uint64_t draw(FuzzedDataProvider& input) {
  const auto first = input.ConsumeIntegral<uint8_t>();
  return first < 240   ? first % 4 << first / 4 % 3 * 4
         : first < 248 ? ~uint64_t{0} - first % 4
                       : input.ConsumeIntegral<uint64_t>();
}

std::vector<uint8_t> draw_payload(FuzzedDataProvider& input) {
  if (input.ConsumeBool()) return std::vector<uint8_t>(draw(input) % 1025);
  std::vector<uint8_t> payload;
  const bool in_halves = input.ConsumeBool();
  for (int words = input.ConsumeIntegralInRange(0, 4); words > 0; --words) {
    const uint64_t word = draw(input) | (in_halves ? draw(input) << 32 : 0);
    payload.resize(payload.size() + sizeof word);
    std::memcpy(&payload[payload.size() - sizeof word], &word, sizeof word);
  }
  return payload;
}

FrameHeader draw_header(FuzzedDataProvider& input) {
  constexpr int kUnknownKind = static_cast<int>(FrameKind::goodbye) + 1;
  const auto kind = static_cast<FrameKind>(input.ConsumeIntegralInRange(0, kUnknownKind));
  const DType dtype =
      input.ConsumeBool() ? DType::int32 : static_cast<DType>(input.ConsumeIntegral<uint8_t>());
  return {kind, dtype, 0, static_cast<int32_t>(draw(input)), draw(input) & 1, draw(input)};
}

Envelope draw_envelope(FuzzedDataProvider& input) {
  const auto bits = input.ConsumeIntegral<uint8_t>();
  return {.tag = bits & 1 ? kWorkspaceTag : bits >> 1 & 1,
          .context = bits >> 2 & 1u,
          .scope = bits & 8 ? make_scope(1 + (bits >> 4 & 1), {0, 1, 2}) : nullptr,
          .dtype = bits & 32 ? DType::object : DType::int32,
          .has_timeout = (bits & 64) != 0};
}

void write_frame(FuzzedDataProvider& input, ScriptedWorld& world) {
  const FrameHeader header = draw_header(input);
  std::vector<uint8_t> payload = draw_payload(input);
  if (world.route == Route::tcp) {
    const bool is_honest = input.ConsumeIntegral<uint8_t>() < 250;
    const NetworkConnection::WireHeader framed{header, is_honest ? payload.size() : draw(input)};
    world.wire(1, 0).inject(&framed, sizeof framed);
    return world.wire(1, 0).inject(payload.data(), payload.size());
  }
  // Rank 1's memory is this process's, so rank 0 must not be asked to write to a real address.
  if (header.kind == FrameKind::help && payload.size() == sizeof(Location))
    std::memset(payload.data(), 0, sizeof(Location::address));
  world[1].connection(0).post(header, payload.data(), payload.size());
}

void write_garbage(FuzzedDataProvider& input, ScriptedWorld& world) {
  if (world.route == Route::tcp) {
    const auto bytes = input.ConsumeBytes<uint8_t>(draw(input) % 100);
    return world.wire(1, 0).inject(bytes.data(), bytes.size());
  }
  Connection& connection = world[1].connection(0);
  if (input.ConsumeBool()) {
    connection.out.shared().slots[draw(input) % 4].bytes = static_cast<uint32_t>(draw(input));
    return;
  }
  Ring& ring = input.ConsumeBool() ? connection.out.shared() : connection.in.shared();
  CopyState& state = ring.copies[draw(input) % 4];
  state.outcome = static_cast<CopyState::Outcome>(draw(input));
  state.claimed = draw(input);
  state.pushed = draw(input);
}

}  // namespace

extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32";
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  // With this, small offsets into the shared heap can be mapped.
  static const auto shared_page = shared_heap()->allocate(kPage);
  FuzzedDataProvider input(data, size);
  const auto route = static_cast<Route>(input.ConsumeIntegralInRange(0, 2));
  Settings settings = scripted_settings(route);
  settings.buffer_limit = 600;
  settings.tuning.eager_bytes = 64;
  ScriptedWorld world(3, route, settings);
  ScriptedRank& tested = world[0];
  world[1].is_paused = true;
  std::vector<Operation*> operations;

  while (input.remaining_bytes() != 0) {
    try {
      const int action = input.ConsumeIntegralInRange(0, 11);
      const Envelope envelope = action < 4 ? draw_envelope(input) : Envelope{};
      const size_t count = action < 4 ? draw(input) % 1025 : 0;
      // Cancelling waits for the chunks of a direct copy, which rank 1 may have claimed for good.
      const bool can_cancel = !tested.runtime.protocol.inbox.busy();
      switch (action) {
        case 0:
          operations.push_back(
              &tested.send(input.ConsumeIntegralInRange(0, 2), numbers(count, 0), envelope));
          break;
        case 1:
          operations.push_back(
              &tested.receive(input.ConsumeIntegralInRange(kAnySource, 2), count, envelope));
          break;
        case 2: world[2].send(0, numbers(count, 0), envelope); break;
        case 3: world[2].receive(0, count, envelope); break;
        case 4:
        case 5: write_frame(input, world); break;
        case 6: write_garbage(input, world); break;
        case 7:
          for (RingReader& ring = world[1].connection(0).in; ring.has_frame();)
            ring.pop(ring.front());
          break;
        case 8: tested.takes_in = !tested.takes_in; break;
        case 9:
          if (!operations.empty()) tested.time_out(*operations[draw(input) % operations.size()]);
          break;
        case 10:
          if (can_cancel) tested.cancel(make_scope(1 + input.ConsumeBool(), {0, 1, 2}));
          break;
        default:
          if (can_cancel) tested.control(1).leave(nullptr);
      }
      world.step();
    } catch (const Error&) {
      // An absurd size is refused for lack of memory.
    }
  }
  error_of([&] { world.end(1, PeerState::died); });
  return 0;
}
