#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "rdma/protocol.h"
#include "rdma/session.h"

namespace mesh {

// One access to a window. Its memory must stay valid until it is done.
struct RdmaTransfer {
  static std::shared_ptr<RdmaTransfer> get(uint64_t window, std::span<const ByteRange> ranges,
                                           std::vector<Block> to);
  static std::shared_ptr<RdmaTransfer> put(uint64_t window, Block from);
  static std::shared_ptr<RdmaTransfer> with_text(RdmaRequest request, std::string input);

  RdmaRequest request{};
  uint64_t token = 0;  // Unless it is 0, RdmaService::take_finished() lists it.

  // Once this is set, the transfer's memory is not touched again, and the next two stay as they
  // are.
  std::atomic<bool> is_done{false};
  std::optional<Error> error;
  std::string answer;  // Of a call.

 private:
  friend class OriginSession;

  std::string text_;
  Block unsent_;
  std::vector<Block> unfilled_;  // The next block is the last.
  uint64_t id_ = 0, output_bytes_ = 0, received_ = 0;
  bool is_announced_ = false, is_placing_ = false;
};

// Sends transfers to one target, without waiting for the outcomes of earlier ones.
class OriginSession final : public RdmaSession {
 public:
  OriginSession(std::shared_ptr<Connection> connection,
                std::function<void(const RdmaTransfer&)> on_done)
      : RdmaSession(std::move(connection)), on_done_(std::move(on_done)) {}

  void post(std::shared_ptr<RdmaTransfer> transfer);
  // Ends the transfer with this error, unless it is done. A put may have written a part.
  void cancel(RdmaTransfer& transfer, const Error& why) { finish(transfer, why); }

  bool advance() override;
  bool is_busy() const override { return !transfers_.empty(); }
  void end(PeerState state) override;
  bool has_ended() const { return failure_.has_value(); }

 private:
  size_t send();
  void receive(const Frame& frame);
  void fill(RdmaTransfer& transfer, const Frame& frame);
  void finish(RdmaTransfer& transfer, std::optional<Error> error);

  const std::function<void(const RdmaTransfer&)> on_done_;
  // A cancelled transfer that has been announced stays here until its outcome has come.
  std::deque<std::shared_ptr<RdmaTransfer>> transfers_;
  size_t sent_ = 0;  // This many of them have been sent whole.
  uint64_t last_id_ = 0;
  std::optional<Error> failure_;
};

}  // namespace mesh
