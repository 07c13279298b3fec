#include "transport/shm/host.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

namespace mesh {
namespace {

struct Hello {
  pid_t pid;
  uint64_t state_offset;
  uint64_t ring_offset;  // The ring into which the addressee writes.
  uint64_t probe_address;
  uint64_t probe_value;
};

// The arena and the heap.
using Files = std::array<Descriptor, 2>;

struct SharedBuffer {
  template <class Message>
  explicit SharedBuffer(Message& message, bool with_files) : part{&message, sizeof message} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    if (with_files) header.msg_control = control, header.msg_controllen = sizeof control;
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))]{};
};

[[noreturn]] void fail_died(int rank) {
  throw Error(Failure::peer_died, concat("rank ", rank, " exited during start-up; see its output"),
              rank);
}

template <class Message>
void send_to(int rank, int socket, Message message, const int (*files)[2] = nullptr) {
  SharedBuffer parcel(message, files != nullptr);
  if (files) {
    cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof *files);
    std::memcpy(CMSG_DATA(rights), *files, sizeof *files);
  }
  // So few bytes always fit into the socket's buffer.
  if (sendmsg(socket, &parcel.header, MSG_NOSIGNAL) == sizeof message) return;
  if (errno == EPIPE || errno == ECONNRESET) fail_died(rank);
  fail_system(concat("pass shared memory to rank ", rank));
}

template <class Message>
Message receive_from(int rank, int socket, Caller& caller, Files* files = nullptr) {
  for (pollfd readable{socket, POLLIN, 0}; poll(&readable, 1, kTick / 1ms) <= 0;) {
    if (caller.expired(Clock::now())) {
      throw Error(Failure::timeout, concat("rank ", rank, " stopped answering during start-up"),
                  rank);
    }
  }
  Message message;
  SharedBuffer parcel(message, files != nullptr);
  if (recvmsg(socket, &parcel.header, MSG_CMSG_CLOEXEC) != sizeof message) fail_died(rank);
  if (files) {
    const cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
    int fds[2] = {-1, -1};
    if (rights)
      std::memcpy(fds, CMSG_DATA(rights), std::min(sizeof fds, rights->cmsg_len - CMSG_LEN(0)));
    *files = {Descriptor(fds[0]), Descriptor(fds[1])};
    if (fds[1] < 0) errno = EMFILE, fail_system(concat("receive shared memory from rank ", rank));
  }
  return message;
}

}  // namespace

// With many peers the rings shrink, so that together they stay within a budget.
size_t ring_capacity(const Tuning& tuning, size_t peers) {
  constexpr size_t kBudget = 8 << 20;
  constexpr size_t kSmallest = 64 << 10;
  const size_t share = std::max(kSmallest, kBudget / std::max<size_t>(peers, 1));
  return std::bit_floor(std::max(kPage, std::min<size_t>(tuning.ring_bytes, share)));
}

Host::Host(std::shared_ptr<Arena> heap, std::map<int, Descriptor> sockets, const Settings& settings,
           Caller& caller)
    : arena_(std::make_shared<Arena>(concat("mesh-rank-", getpid()).c_str())),
      state_(arena_->allocate(round_up(sizeof(RankState), kPage))) {
  caller.release();
  const size_t capacity = ring_capacity(settings.tuning, sockets.size());
  const size_t ring_bytes = round_up(
      sizeof(Ring) + capacity + BounceBuffers::kEach * BounceBuffers::bytes_for(capacity), kPage);
  // Never freed: a slow peer may still write it back after a failed start-up.
  static const uint64_t* const probe_word =
      new uint64_t(uint64_t{std::random_device()()} << 32 | std::random_device()());

  std::map<int, std::unique_ptr<Arena::Allocation>> rings;
  for (const auto& [peer, socket] : sockets) {
    rings[peer] = arena_->allocate(ring_bytes);
    const Hello hello{getpid(), state_->offset, rings[peer]->offset,
                      reinterpret_cast<uintptr_t>(probe_word), *probe_word};
    const int files[] = {arena_->segment().fd(), heap->segment().fd()};
    send_to(peer, socket.get(), hello, &files);
  }
  for (auto& [peer, socket] : sockets) {
    Files files;
    const auto hello = receive_from<Hello>(peer, socket.get(), caller, &files);
    std::byte* inbound = rings[peer]->block.data();
    auto local = std::make_shared<ShmConnection>(
        ShmConnection::Connection{std::move(socket), std::move(files[0]), std::move(files[1]),
                                  hello.pid, hello.state_offset},
        heap, state_, std::move(rings[peer]));
    local->out =
        RingWriter(local->arena().at(round_down(hello.ring_offset, kPage), ring_bytes), capacity);
    local->in = RingReader(inbound, capacity);
    local->bounce_buffers = BounceBuffers(local->out, local->in);
    local->copies_directly =
        settings.direct_copy && local->probe(hello.probe_address, hello.probe_value);
    send_to(peer, local->socket(), uint8_t{local->copies_directly});
    peers_[peer] = std::move(local);
  }
  for (const auto& [peer, local] : peers_) {
    local->copies_directly &= receive_from<uint8_t>(peer, local->socket(), caller) != 0;
  }
}

std::shared_ptr<Doorbell> Host::doorbell() const {
  return {state_, &reinterpret_cast<RankState*>(state_->block.data())->doorbell};
}

}  // namespace mesh
