#pragma once

#include <array>
#include <mutex>

#include "base/doorbell.h"
#include "transport/connection.h"

namespace mesh {

// How peers tell a process that they have written to it. It lies in shared memory.
struct Signals {
  static constexpr uint32_t kBuckets = 64;

  // Call after writing to `ring` and after a full fence, which pairs with that in Poller::evict.
  void notify(const Ring& ring, uint32_t bucket) {
    if (!ring.is_polled.load(std::memory_order_relaxed)) {
      news.fetch_or(uint64_t{1} << bucket % kBuckets);
      std::atomic_thread_fence(std::memory_order_seq_cst);
    }
    doorbell.ring_after_fence();
  }

  Doorbell doorbell;
  // This is odd while the owner sleeps on its sockets, where the doorbell cannot wake it.
  alignas(kCacheLine) std::atomic<uint32_t> socket_sleeps;
  // A bit says that one of that bucket's connections may have a frame.
  std::atomic<uint64_t> news;
};

// Finds the connections that have frames, at a cost that does not grow with the idle ones.
//
// The few that were used last are polled, so that their writers touch nothing but the ring. The
// writer of any other also sets a bit in Signals::news.
//
// One thread at a time, the reader, may call visit() and remove().
class Poller {
 public:
  static constexpr size_t kMostPolled = 8;

  explicit Poller(std::shared_ptr<Signals> signals) : signals_(std::move(signals)) {}

  const std::shared_ptr<Signals>& signals() const { return signals_; }

  // These two are for any thread. A connection gets its bucket before the handshake, which tells
  // it to the peer, and is added once it is established.
  void assign_bucket(Connection& connection);
  void add(std::shared_ptr<Connection> connection);
  void remove(Connection& connection);

  // Any thread may ask this, as long as removed connections are kept alive meanwhile.
  bool may_have_frames() const {
    for (const auto& entry : polled_) {
      const Connection* connection = entry.load(std::memory_order_acquire);
      if (!connection) break;
      if (connection->in.has_frame()) return true;
    }
    return signals_->news.load(std::memory_order_relaxed) != 0;
  }

  // Calls `read` with each connection that has a frame. It need not take the frames, and it must
  // not call remove().
  template <class Read>
  void visit(Read read) {
    if (signals_->news.load(std::memory_order_relaxed) != 0) [[unlikely]]
      take_news();
    for (size_t i = 0; i < polled_count_; ++i) {
      Connection& connection = *polled_[i].load(std::memory_order_relaxed);
      if (connection.in.has_frame()) last_used_[i] = ++uses_, read(connection);
    }
    // Their bits are still set, so no frame is forgotten if `read` throws or leaves some.
    for (; !overflow_.empty(); overflow_.pop_back()) read(*overflow_.back());
  }

  // Before sleeping on the endpoint's descriptor, set this and then look for frames once more.
  void set_sleeping_on_sockets(bool sleeping);

 private:
  void take_news();
  void start_polling(Connection& connection);
  void evict(Connection& connection);
  void flag(const Connection& connection);

  const std::shared_ptr<Signals> signals_;
  std::array<std::atomic<Connection*>, kMostPolled> polled_{};  // Null from polled_count_ on.
  std::array<uint64_t, kMostPolled> last_used_{};
  size_t polled_count_ = 0;
  uint64_t uses_ = 0;
  std::vector<Connection*> overflow_;  // These have frames, and so have all the polled ones.

  std::mutex mutex_;
  std::array<std::vector<std::shared_ptr<Connection>>, Signals::kBuckets> buckets_;
  uint32_t next_bucket_ = 0;
};

}  // namespace mesh
