#include "collective/gpu/route.h"

#include <utility>

namespace mesh {

void LaunchInfo::merge(const LaunchInfo& other) {
  turn = std::max(turn, other.turn);
  first_arrival = std::min(first_arrival, other.first_arrival);
  last_arrival = std::max(last_arrival, other.last_arrival);
  all_propose &= other.all_propose;
  all_in_one_buffer &= other.all_in_one_buffer;
  any_captures |= other.any_captures;
  all_capture &= other.all_capture;
}

GpuCall::GpuCall(GroupControl& control, Caller& caller, std::span<const Collective> calls)
    : group(control.group()),
      control(control),
      caller(caller),
      calls(calls),
      signature(signature_of_batch(calls)),
      stream(calls.front().stream) {
  own.all_in_one_buffer = std::ranges::all_of(calls, &Collective::in_one_buffer);
}

void GpuCall::together(FunctionRef<void> step) {
  std::array<char, 400> reason{};
  try {
    step();
  } catch (const Error& error) {
    if (error.failure == Failure::peer_died) throw;
    std::string_view(error.what()).copy(reason.data(), reason.size() - 1);
  }
  auto reasons = share(reason);
  for (int member = 0; member < group.size(); ++member) {
    if (reasons[member].front() == 0) continue;
    reasons[member].back() = 0;
    refuse(concat(describe(signature, group), " cannot start. On rank ", group.ranks[member], ": ",
                  reasons[member].data()));
  }
}

void GpuCall::refuse(const std::string& reason) const {
  Error error(Failure::other, reason);
  error.unanimous = true;
  throw error;
}

}  // namespace mesh
