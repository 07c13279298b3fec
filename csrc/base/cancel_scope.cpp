#include "base/cancel_scope.h"

#include <pthread.h>

#include <mutex>
#include <optional>

namespace mesh {

std::atomic<bool> detail::scopes_in_use{false};

namespace {

struct DefaultScope {
  std::mutex mutex;
  ScopePtr scope;
};

// It is never destroyed, because threads may outlive static destructors. A forked child gets a new
// one, because another thread may have held the mutex.
DefaultScope* default_scope = new DefaultScope;
[[maybe_unused]] const int renews_default_scope =
    pthread_atfork(nullptr, nullptr, [] { default_scope = new DefaultScope; });

thread_local std::optional<ScopePtr> scope_of_thread;

}  // namespace

void set_scope_of_thread(ScopePtr scope) {
  if (scope) detail::scopes_in_use.store(true, std::memory_order_relaxed);
  scope_of_thread = std::move(scope);
}

void set_default_scope(ScopePtr scope) {
  if (scope) detail::scopes_in_use.store(true, std::memory_order_relaxed);
  const std::lock_guard lock(default_scope->mutex);
  default_scope->scope = std::move(scope);
}

ScopePtr detail::find_current_scope() {
  if (scope_of_thread) return *scope_of_thread;
  const std::lock_guard lock(default_scope->mutex);
  return default_scope->scope;
}

}  // namespace mesh
