// Feeds a messenger whatever a peer could send, between calls of its own. `make fuzz` runs this.
//
// Rank 1 is a link, which gets raw bytes. Rank 2 is on this host: it writes frames and tickets, and
// allows direct copies. The sanitizers catch any access outside a call's buffer.

#include <fuzzer/FuzzedDataProvider.h>
#include <sys/socket.h>

#include <deque>

#include "runtime/messenger.h"
#include "transport/tcp/tcp_connection.h"

namespace {

using namespace mesh;

constexpr size_t kCapacity = 4096;

struct RingMemory {
  Ring ring{};
  std::byte data[kCapacity + kCapacity / 2];
};

class Neighbour final : public Peer, public DirectAccess {
 public:
  Neighbour() : sender(inbound.get(), kCapacity), taker(outbound.get(), kCapacity) {
    in = RingReader(inbound.get(), kCapacity);
    out = RingWriter(outbound.get(), kCapacity);
    bounce_buffers = BounceBuffers(out, in);
    direct = this;
  }

  void wake() override {}
  PeerState state() override { return state; }
  void hang_up(PeerState) override {}
  Location locate(Block) const override { return {}; }
  bool reaches(const Location&) const override { return true; }
  int read(const Location& from, size_t, Block to) override {
    std::ranges::fill(clip(to, 0, kCapacity), std::byte{1});
    return from.address % 5 == 4 ? EFAULT : 0;
  }
  int write(const Location& to, size_t, Block from) override {
    return std::ranges::count(from, std::byte{7}) != 0 || to.address % 5 == 4 ? EFAULT : 0;
  }

  const std::unique_ptr<RingMemory> inbound = std::make_unique<RingMemory>();
  const std::unique_ptr<RingMemory> outbound = std::make_unique<RingMemory>();
  RingWriter sender;
  RingReader taker;
  PeerState state = PeerState::alive;
};

class NoGpu final : public GpuAccess {
  std::unique_ptr<GpuBuffer> allocate(size_t) override { std::abort(); }
  std::unique_ptr<GpuDownload> make_download() override { std::abort(); }
  std::unique_ptr<GpuPipe> make_pipe(int, Outbox&) override { std::abort(); }
};

// Mostly small, so that ids, sizes and tags often fit.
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
    std::memcpy(&*payload.end() - sizeof word, &word, sizeof word);
  }
  return payload;
}

FrameHeader draw_header(FuzzedDataProvider& input) {
  const auto kind = static_cast<FrameKind>(input.ConsumeIntegral<uint8_t>() % 18);
  const DType dtype =
      input.ConsumeBool() ? DType::uint8 : static_cast<DType>(input.ConsumeIntegral<uint8_t>());
  return {kind, dtype, 0, static_cast<int32_t>(draw(input)), draw(input) & 1, draw(input)};
}

}  // namespace

extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32";
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  int ends[2];
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends);
  const Descriptor wire(ends[1]);
  const auto doorbell = std::make_shared<Doorbell>();
  const auto link = std::make_shared<TcpConnection>(Descriptor(ends[0]), kCapacity, doorbell);
  const auto neighbour = std::make_shared<Neighbour>();
  const auto status = std::make_unique<RankStatus>();
  const Settings settings{{kCapacity, 64, 32, 128, 512, 192, 1024, 128, 1024, 256, 64, 64, 64},
                          600,
                          60s,
                          true,
                          true,
                          true,
                          true};
  const auto group = std::make_shared<const Group>(Group{0, {0, 1, 2}, 0});
  std::deque<std::vector<std::byte>> buffers;
  std::vector<std::shared_ptr<Request>> requests;
  const auto messenger = std::make_shared<Messenger>(0, Peers{nullptr, link, neighbour}, doorbell,
                                                     std::map<int, RankStatus*>{{0, status.get()}},
                                                     settings, std::make_shared<NoGpu>());

  while (input.remaining_bytes() != 0) {
    try {
      Caller caller(0ns), patient;
      switch (const int step = input.ConsumeIntegralInRange(0, 8)) {
        case 0:
        case 1: {
          const auto direction = step == 0 ? Request::Direction::send : Request::Direction::receive;
          const int peer = input.ConsumeIntegralInRange(step == 0 ? 0 : kAnySource, 2);
          const DType dtype = input.ConsumeBool() ? DType::uint8 : DType::object;
          requests.push_back(std::make_shared<Request>(direction, *group, peer, draw(input) & 1,
                                                       dtype,
                                                       buffers.emplace_back(draw(input) % 1025)));
          messenger->start(patient, requests.back(), group);
          break;
        }
        case 2: {
          const FrameHeader header = draw_header(input);
          const auto payload = draw_payload(input);
          if (neighbour->sender.has_room(1, payload.size()))
            neighbour->sender.push(header, payload.data(), payload.size());
          break;
        }
        case 3: {
          const FrameHeader header = draw_header(input);
          const auto payload = draw_payload(input);
          const uint64_t bytes =
              input.ConsumeIntegral<uint8_t>() < 250 ? payload.size() : draw(input);
          send(wire.get(), &header, sizeof header, MSG_NOSIGNAL);
          send(wire.get(), &bytes, sizeof bytes, MSG_NOSIGNAL);
          send(wire.get(), payload.data(), payload.size(), MSG_NOSIGNAL);
          break;
        }
        case 4: {
          const auto bytes = input.ConsumeBytes<uint8_t>(draw(input) % 100);
          send(wire.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
          break;
        }
        case 5: {
          Ticket& ticket = (input.ConsumeBool() ? neighbour->inbound : neighbour->outbound)
                               ->ring.tickets[draw(input) % 4];
          ticket.state = static_cast<Ticket::State>(draw(input));
          ticket.claimed = draw(input);
          ticket.pushed = draw(input);
          break;
        }
        case 6:
          while (neighbour->taker.has_frame()) neighbour->taker.pop(neighbour->taker.front());
          break;
        case 7: {
          Caller brief(70us);  // Long enough to take offers in.
          messenger->wait(brief, [] { return false; }, [] {}, [] { return Awaiting{}; });
          break;
        }
        default:
          neighbour->inbound->ring.slots[draw(input) % 4].bytes =
              static_cast<uint32_t>(draw(input));
      }
      link->pump();
      messenger->poll(caller);
    } catch (const Error&) {
      // An absurd size is refused for lack of memory.
    }
  }
  neighbour->state = PeerState::died;  // Or a copy that it has claimed would be waited for.
  try {
    messenger->close(PeerState::shut_down);
  } catch (const Error&) {
  }
  return 0;
}
