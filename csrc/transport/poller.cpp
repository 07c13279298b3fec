#include "transport/poller.h"

#include <algorithm>
#include <bit>

namespace mesh {

void Poller::assign_bucket(Connection& connection) {
  const std::lock_guard lock(mutex_);
  connection.bucket_ = next_bucket_++ % Signals::kBuckets;
}

void Poller::add(std::shared_ptr<Connection> connection) {
  {
    const std::lock_guard lock(mutex_);
    buckets_[connection->bucket_].push_back(connection);
  }
  // The peer may have written before it knew where our signals are.
  flag(*connection);
  signals_->doorbell.ring();
}

void Poller::remove(Connection& connection) {
  std::erase(overflow_, &connection);
  for (size_t i = 0; i < polled_count_; ++i) {
    if (polled_[i].load(std::memory_order_relaxed) != &connection) continue;
    --polled_count_;
    last_used_[i] = last_used_[polled_count_];
    polled_[i].store(polled_[polled_count_].load(std::memory_order_relaxed));
    polled_[polled_count_].store(nullptr);
  }
  const std::lock_guard lock(mutex_);
  std::erase_if(buckets_[connection.bucket_],
                [&](const auto& other) { return other.get() == &connection; });
}

void Poller::take_news() {
  overflow_.clear();
  const std::lock_guard lock(mutex_);
  // A frame that this scan misses was written later, so its writer sets the bit again.
  for (uint64_t bits = signals_->news.exchange(0); bits != 0; bits &= bits - 1) {
    for (const auto& connection : buckets_[std::countr_zero(bits)]) {
      if (connection->in.has_frame()) start_polling(*connection);
    }
  }
  for (const Connection* connection : overflow_) flag(*connection);
}

void Poller::start_polling(Connection& connection) {
  size_t place = polled_count_;
  for (size_t i = 0; i < polled_count_; ++i) {
    const Connection* other = polled_[i].load(std::memory_order_relaxed);
    if (other == &connection) return;
    const bool is_older = place == kMostPolled || last_used_[i] < last_used_[place];
    if (polled_count_ == kMostPolled && is_older && !other->in.has_frame()) place = i;
  }
  if (place == kMostPolled) return overflow_.push_back(&connection);
  if (place == polled_count_) ++polled_count_;
  if (Connection* oldest = polled_[place].exchange(&connection)) evict(*oldest);
  last_used_[place] = ++uses_;
  connection.in.shared().is_polled.store(true, std::memory_order_relaxed);
}

void Poller::evict(Connection& connection) {
  connection.in.shared().is_polled.store(false, std::memory_order_relaxed);
  // Either the writer sees that store and sets the bit, or we see its frame here.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (connection.in.has_frame()) flag(connection);
}

void Poller::flag(const Connection& connection) {
  signals_->news.fetch_or(uint64_t{1} << connection.bucket_);
}

void Poller::set_sleeping_on_sockets(bool sleeping) {
  // Each sleep has a number of its own, so that a writer wakes it only once.
  const uint32_t count = signals_->socket_sleeps.load(std::memory_order_relaxed);
  signals_->socket_sleeps.store(((count | 1) + 1) + sleeping, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

}  // namespace mesh
