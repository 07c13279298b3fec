#pragma once

#include <functional>
#include <vector>

#include "collective/communicator.h"

namespace mesh::test {

bool add_test(const char* name, void (*body)());
[[noreturn]] void fail_check(const char* condition, const char* file, int line);

#define TEST(name)                                                         \
  static void name();                                                      \
  [[maybe_unused]] static const bool added_##name = add_test(#name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : fail_check(#__VA_ARGS__, __FILE__, __LINE__))

// Sizes so small that a few kilobytes reach every algorithm.
Settings tiny_settings(bool direct_copy = true);

// Runs `body` in one forked process per entry of `hosts`. Ranks of different hosts get TCP links.
void run_ranks(const std::vector<int>& hosts, const Settings& settings,
               const std::function<void(Communicator&)>& body);

template <class T>
Block contents_of(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

template <class Call>
bool throws(Failure failure, Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.failure == failure;
  }
  return false;
}

}  // namespace mesh::test
