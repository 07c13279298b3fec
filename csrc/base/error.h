#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>

namespace mesh {

// Each kind becomes one Python exception class.
enum class Failure : uint8_t { other, mismatch, peer_died, timeout, deadlock, bad_type, bad_value };

class Error : public std::runtime_error {
 public:
  Error(Failure failure, const std::string& message, int rank = -1)
      : std::runtime_error(message), failure(failure), rank(rank) {}

  Failure failure;
  int rank;  // The global rank at fault, or -1.
  // All members of a collective throw this at the same point, so their group stays in step.
  bool unanimous = failure == Failure::mismatch;
  bool may_be_a_death = false;  // NCCL can notice one before mesh does.
  bool is_setback = false;      // It follows from an actor call that failed on another rank.
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Failure failure, const Parts&... parts) {
  throw Error(failure, concat(parts...));
}

// What a peer sent makes no sense.
struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws for the current errno, naming the limit when one was hit.
[[noreturn]] void fail_system(const std::string& doing);

// "rank 3" or "ranks 0, 1, 2".
std::string name_ranks(std::span<const int> ranks);

}  // namespace mesh
