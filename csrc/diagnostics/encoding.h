#pragma once

// The encoding of what monitors tell each other. As with frames, both ends run the same build.

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/error.h"

namespace mesh {

class Encoder {
 public:
  template <class Plain>
    requires std::is_arithmetic_v<Plain> || std::is_enum_v<Plain>
  Encoder& put(Plain value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  Encoder& put_count(size_t count) { return put(static_cast<uint32_t>(count)); }
  Encoder& put_text(std::string_view text) {
    put_count(text.size()).bytes.append(text);
    return *this;
  }

  std::string bytes;
};

// Every method throws ProtocolError if the bytes make no sense.
class Decoder {
 public:
  Decoder(std::string_view bytes, int world_size) : rest_(bytes), world_size_(world_size) {}

  template <class Number>
    requires std::is_arithmetic_v<Number>
  Number get() {
    Number value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  template <class Enum>
  Enum get_up_to(Enum last) {
    const auto value = static_cast<Enum>(get<std::underlying_type_t<Enum>>());
    require(value <= last);
    return value;
  }
  bool get_flag() { return get<uint8_t>() != 0; }
  // Each of the counted items must take at least a byte.
  size_t get_count() {
    const size_t count = get<uint32_t>();
    require(count <= rest_.size());
    return count;
  }
  int get_rank() {
    const int rank = get<int>();
    require(rank >= 0 && rank < world_size_);
    return rank;
  }
  std::string get_text() { return std::string(take(get_count())); }
  std::string_view rest() const { return rest_; }

  static void require(bool condition) {
    if (!condition) throw ProtocolError("a monitor's message makes no sense");
  }

 private:
  std::string_view take(size_t bytes) {
    require(bytes <= rest_.size());
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
  const int world_size_;
};

}  // namespace mesh
