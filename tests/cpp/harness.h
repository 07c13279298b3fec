#pragma once

// Each test runs in a process of its own, with a time limit. `core_tests NAME...` runs the tests
// whose name or file starts with one of the names. With `--seconds=N` the limit changes, and with
// `--first-failure` the run stops early.

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/settings.h"
#include "transport/frame.h"

namespace mesh::test {

bool add_test(const char* file, const char* name, void (*body)());
int run_tests(std::span<char*> arguments);
// The engine makes some tables at start-up, and on purpose leaks them for new ones at each fork.
// LeakSanitizer ignores what is allocated while this is off.
void track_leaks(bool on);
[[noreturn]] void fail_check(const char* condition, const char* file, int line);

#define TEST(name)                                                                   \
  static void name();                                                                \
  [[maybe_unused]] static const bool added_##name = add_test(__FILE__, #name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : fail_check(#__VA_ARGS__, __FILE__, __LINE__))

// While this lives, a failed check also prints the text, which says where a loop had got to.
class Trace {
 public:
  explicit Trace(std::string text);
  Trace(const Trace&) = delete;
  ~Trace();
};

// These sizes are so small that a few kilobytes reach every algorithm.
Settings tiny_settings(bool direct_copy = true);

// Ends the test, and says so, where process_vm_readv does not exist, as under qemu.
void skip_without_direct_copies();

// Forks a process that runs `body`. It ends with its parent at the latest.
pid_t start_process(const std::function<void()>& body);
// Waits for the process, and returns whether it exited with 0.
bool succeeded(pid_t child);
void in_threads(int count, const std::function<void(int)>& body);

// Polls until the condition holds. Only the test's time limit ends the wait otherwise.
void eventually(const std::function<bool()>& condition);

// Orders the steps of several processes without using the engine. Make it before the fork.
class Counter {
 public:
  Counter();
  Counter(const Counter&) = delete;
  ~Counter();

  void add(int amount = 1) const { *count_ += amount; }
  int value() const { return *count_; }
  void await(int count = 1) const;
  // This is a barrier for `count` processes.
  void meet(int count) const { add(), await(count); }

 private:
  std::atomic<int>* count_;
};

size_t count_open_descriptors();

// Returns `count` consecutive numbers.
std::vector<int32_t> numbers(size_t count, int first);

template <class T>
Block contents_of(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

std::optional<Error> error_of(const std::function<void()>& call);
bool throws(Failure failure, const std::function<void()>& call);
// The same, for an error that must also name this rank.
bool throws(Failure failure, int rank, const std::function<void()>& call);

}  // namespace mesh::test
