#include "diagnostics/relay.h"

#include <algorithm>

namespace mesh {
namespace {

// Together these keep a control message under its limit of 4 KiB.
constexpr size_t kLongestRoute = 64;
constexpr size_t kPieceBytes = 3584;
constexpr size_t kLongestMessage = 64 << 20;

}  // namespace

Relay::Relay(int rank, int world_size, SendControl send_control, Handler handler)
    : rank_(rank),
      world_size_(world_size),
      send_control_(std::move(send_control)),
      handler_(std::move(handler)) {}

void Relay::send(const Route& route, std::string_view message) {
  const std::lock_guard lock(send_mutex_);
  const uint32_t number = next_number_++;
  for (size_t offset = 0; offset < message.size(); offset += kPieceBytes) {
    Encoder piece;
    piece.put_count(route.size());
    for (const int rank : route) piece.put(rank);
    piece.put(number).put_count(offset).put(offset + kPieceBytes >= message.size());
    piece.bytes.append(message.substr(offset, kPieceBytes));
    send_control_(route.at(1), std::move(piece.bytes));
  }
}

void Relay::receive(int from, std::string_view bytes) try {
  const std::lock_guard lock(receive_mutex_);
  if (!handler_) return;
  Decoder piece(bytes, world_size_);
  Route route(piece.get_count());
  Decoder::require(route.size() <= kLongestRoute);
  for (int& rank : route) rank = piece.get_rank();
  // A rank that is listed twice would pass the piece around for ever.
  const auto here = std::ranges::find(route, rank_);
  Decoder::require(std::ranges::count(route, rank_) == 1 && here != route.begin() &&
                   here[-1] == from);
  if (here + 1 != route.end()) return send_control_(here[1], std::string(bytes));

  const auto number = piece.get<uint32_t>();
  const size_t offset = piece.get<uint32_t>();
  const bool is_last = piece.get_flag();
  auto earlier = incomplete_.extract(route);
  Incomplete message =
      earlier && offset != 0 ? std::move(earlier.mapped()) : Incomplete{number, {}};
  Decoder::require(message.number == number && message.bytes.size() == offset &&
                   offset <= kLongestMessage);
  message.bytes.append(piece.rest());
  if (!is_last) {
    incomplete_.emplace(std::move(route), std::move(message));
    return;
  }
  std::ranges::reverse(route);
  Decoder decoder(message.bytes, world_size_);
  handler_(route, decoder);
} catch (const ProtocolError&) {
  // A diagnosis is not worth an error of its own.
}

void Relay::close() {
  const std::lock_guard lock(receive_mutex_);
  handler_ = nullptr;
}

}  // namespace mesh
