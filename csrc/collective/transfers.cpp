#include "collective/transfers.h"

#include <algorithm>

namespace mesh {
namespace {

bool has_succeeded(const Request& request) { return request.done() && !request.error(); }

}  // namespace

void Transfers::add(Request::Direction direction, int rank, Block data) {
  if (data.empty()) return;
  if (listed_ == requests_.size()) requests_.emplace_back();
  requests_[listed_++].emplace(direction, call_.control.group(), rank, tag_, DType::uint8, data);
}

void Transfers::receive_at_most(int rank, Block room) {
  receive(rank, room);
  requests_[listed_ - 1]->accepts_shorter = true;
}

void Transfers::start() {
  if (started_ == listed_) return;
  const Progress::Lock lock(call_.control.progress(), call_.caller);
  while (started_ < listed_)
    call_.control.messenger().post(lock, *call_.caller, *requests_[started_++]);
}

void Transfers::await(size_t index) {
  const Request& request = *requests_[index];
  call_.control.wait(
      *call_.caller, *call_.signature, [&] { return has_succeeded(request); },
      [&] { return awaited_ranks(); }, request.peer);
}

// A failed request stays awaited, so that the error speaks of the collective.
std::vector<int> Transfers::awaited_ranks() const {
  std::vector<int> ranks;
  for (size_t index = 0; index < started_; ++index) {
    const Request& request = *requests_[index];
    if (request.error() && !call_.control.explains_failure_of(request.peer)) request.rethrow();
    if (!has_succeeded(request)) ranks.push_back(request.peer);
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

void Transfers::finish() {
  start();
  size_t finished = 0;
  const auto ready = [&] {
    while (finished < listed_ && has_succeeded(*requests_[finished])) ++finished;
    return finished == listed_;
  };
  call_.control.wait(*call_.caller, *call_.signature, ready, [&] { return awaited_ranks(); });
  listed_ = started_ = 0;
}

void Transfers::cancel() {
  const auto is_done = [](const std::optional<Request>& request) { return request->done(); };
  if (!std::all_of(requests_.begin(), requests_.begin() + started_, is_done)) {
    // A later send that still left would be taken for a cancelled one, so all end in one go.
    const auto is_in_sequence = [&](const Request& request) {
      return request.group == &call_.control.group() && request.tag == tag_;
    };
    call_.control.messenger().cancel_all(is_in_sequence, Failure::other,
                                         "its collective has failed");
  }
  listed_ = started_ = 0;
}

}  // namespace mesh
