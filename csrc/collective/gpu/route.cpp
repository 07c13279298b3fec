#include "collective/gpu/route.h"

#include <utility>

namespace mesh {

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
    Error error(Failure::other, concat(describe(call.signature, group), " cannot start. On rank ",
                                       group.ranks[member], ": ", reasons[member].data()));
    error.unanimous = true;
    throw error;
  }
}

void GpuCall::poll_until(FunctionRef<bool> ready) {
  if (ready()) return;
  struct Polling {
    Caller& caller;
    ~Polling() { caller.polls = false; }
  } const polling{caller};
  caller.polls = true;
  caller.release();
  control.wait(caller, call.signature, ready, [&] {
    // Whoever has failed. As long as nobody has, this is no wait for a rank.
    std::vector<int> absent = group.ranks;
    std::erase_if(absent, [&](int rank) { return !control.has_died(rank); });
    return absent;
  });
}

}  // namespace mesh
