#pragma once

#include <cstdio>
#include <optional>
#include <string>

#include "base/cancel_scope.h"
#include "base/clock.h"

namespace mesh {

// The thread inside a mesh call, with all that can end the call early from outside: a timeout, an
// interrupt, and its cancel scope. Python's subclass deals with the GIL and with signals.
class Caller {
 public:
  explicit Caller(Duration timeout = kForever) : Caller(timeout, current_scope()) {}
  Caller(Duration timeout, ScopePtr scope) : timeout_(timeout), scope_(std::move(scope)) {}
  Caller(const Caller&) = delete;
  virtual ~Caller() = default;

  // The call is about to wait or copy for more than a few microseconds.
  virtual void release() {}
  // Called every tick of a wait. Throws to end the call.
  virtual void check_interrupt() {}
  // The file and line of the user's call, if known.
  virtual std::string place() { return {}; }
  virtual void warn(const std::string& text) { std::fprintf(stderr, "mesh: %s\n", text.c_str()); }
  // mesh's own threads share their cores with the user's computation, so they do not spin.
  virtual bool in_background() const { return false; }

  void before_copy(size_t bytes) {
    if (bytes > (64 << 10)) release();
  }

  const ScopePtr& scope() const { return scope_; }
  uint64_t scope_id() const { return scope_ ? scope_->id : 0; }
  Duration timeout() const { return timeout_; }
  bool has_timeout() const { return timeout_ != kForever; }

  // Throws if interrupted, and returns true past the deadline. The time runs from the first
  // question, so that a call which never waits never reads the clock.
  bool expired(Instant now) {
    if (next_tick_ == Instant{}) {
      deadline_ = deadline_after(timeout_, now);
      next_tick_ = now + kTick;
    }
    if (now >= next_tick_) {
      next_tick_ = now + kTick;
      check_interrupt();
    }
    return now >= deadline_;
  }

  // How long the thread may sleep before it asks expired() again.
  Duration nap(Instant now) const { return std::min(next_tick_, deadline_) - now; }

  bool yields = false;
  bool uses_network = false;  // It waits for another host, so it polls the sockets all the time.
  bool polls = false;         // It waits for a GPU, which rings no doorbell.
  // The next wait needs only a message from this rank of another host. That wait resets it.
  std::optional<int> only_source;

 private:
  Duration timeout_;
  ScopePtr scope_;
  Instant deadline_ = kNever;
  Instant next_tick_{};
};

// While this lives, the caller's waits depend on network threads, which need the cores.
class YieldingScope {
 public:
  explicit YieldingScope(Caller& caller) : caller_(caller) { caller.yields = true; }
  ~YieldingScope() { caller_.yields = false; }

 private:
  Caller& caller_;
};

// A timeout of its own, with the GIL and signals of `waiting`. Without that, it is a thread of
// mesh's.
class RelayCaller final : public Caller {
 public:
  RelayCaller(Duration timeout, Caller* waiting)
      : RelayCaller(timeout, waiting, waiting ? waiting->scope() : nullptr) {}
  RelayCaller(Duration timeout, Caller* waiting, ScopePtr scope)
      : Caller(timeout, std::move(scope)), waiting_(waiting) {}
  void release() override {
    if (waiting_) waiting_->release();
  }
  void check_interrupt() override {
    if (waiting_) waiting_->check_interrupt();
  }
  std::string place() override { return waiting_ ? waiting_->place() : ""; }
  void warn(const std::string& text) override {
    waiting_ ? waiting_->warn(text) : Caller::warn(text);
  }
  bool in_background() const override { return !waiting_ || waiting_->in_background(); }

 private:
  Caller* waiting_;
};

}  // namespace mesh
