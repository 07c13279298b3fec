#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/clock.h"

namespace mesh {

// A piece of work that one or more processes do together, and that any of them can cancel.
//
// Each operation belongs to the scope that its thread is in when it starts. This type only names a
// scope: runtime/cancellation.h knows which ones are cancelled, and what follows from that.
struct CancelScope {
  // It is the same in all the processes. Zero is for work of one process, which is never cancelled.
  uint64_t id;
  std::vector<uint64_t> processes;  // Sorted keys, as in PeerInfo::process.
  Instant opened;

  bool includes(uint64_t process) const { return std::ranges::binary_search(processes, process); }
};

using ScopePtr = std::shared_ptr<const CancelScope>;

// Puts the calling thread in a scope or, with null, in none.
void set_scope_of_thread(ScopePtr scope);
// Sets the scope of the threads that never chose one, such as autograd's.
void set_default_scope(ScopePtr scope);

namespace detail {
extern std::atomic<bool> scopes_in_use;
ScopePtr find_current_scope();
}  // namespace detail

// A process that never opens a scope pays one load for this.
inline ScopePtr current_scope() {
  return detail::scopes_in_use.load(std::memory_order_relaxed) ? detail::find_current_scope()
                                                               : nullptr;
}

}  // namespace mesh
