#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>

namespace mesh {

// The kind of an error, which decides its class in Python. Only people read an error's text.
enum class Failure : uint8_t {
  other,
  mismatch,
  peer_died,
  timeout,
  deadlock,
  cancelled,  // Another rank, or this one, has cancelled the operation's scope.
  bad_type,
  bad_value,
};

class Error : public std::runtime_error {
 public:
  Error(Failure failure, const std::string& message, int rank = -1)
      : std::runtime_error(message), failure(failure), rank(rank) {}

  // Returns the same error with a longer text.
  Error followed_by(const std::string& text) const;

  Failure failure;
  int rank;  // The global rank at fault, or -1.
  // All members of a collective throw this at the same point, so their group stays in step.
  bool unanimous = failure == Failure::mismatch;
  bool may_be_a_death = false;      // NCCL can notice a death before mesh does.
  bool voids_results = false;       // Results that are already on the GPU are not valid.
  bool peer_left_in_order = false;  // For peer_died: that rank has shut down, and did not fail.
};

// Refers to a value that can be printed. With it, the hundreds of error texts share one compiled
// copy of the stream code.
struct TextPart {
  TextPart(const char* text)
      : value(text), print([](std::ostream& out, const void* erased) {
          out << static_cast<const char*>(erased);
        }) {}
  template <class T>
  TextPart(const T& part)
      : value(&part), print([](std::ostream& out, const void* erased) {
          out << *static_cast<const T*>(erased);
        }) {}

  const void* value;
  void (*print)(std::ostream&, const void*);
};

std::string concat_parts(std::initializer_list<TextPart> parts);

template <class... Parts>
std::string concat(const Parts&... parts) {
  return concat_parts({TextPart(parts)...});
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
