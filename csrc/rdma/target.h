#pragma once

#include <optional>
#include <vector>

#include "base/error.h"
#include "rdma/protocol.h"
#include "rdma/session.h"
#include "rdma/window.h"

namespace mesh {

// Serves the transfers of one origin, one after the other.
//
// Only this side touches a window's memory, and it looks the window up anew for each frame. So a
// window can be withdrawn at any moment, whatever the origin does.
class TargetSession final : public RdmaSession {
 public:
  // `on_drop` is told of each window that an origin has dropped.
  TargetSession(std::shared_ptr<Connection> connection, Windows& windows,
                std::function<void(uint64_t)> on_drop)
      : RdmaSession(std::move(connection)), windows_(windows), on_drop_(std::move(on_drop)) {}

  bool advance() override;
  bool is_busy() const override { return current_.has_value(); }

 private:
  struct Current {
    uint64_t id;
    RdmaRequest request;
    bool has_input = false;
    std::optional<Error> error{};
    uint64_t written = 0;  // Of a put.
    std::string input{}, answer{};
    std::vector<ByteRange> unsent{};  // The ranges of a get, with the next one last.
    uint64_t unsent_bytes = 0;
  };

  template <class Step>
  void attempt(Step step);
  Window& window() const;
  void receive(const Frame& frame);
  void check_put();
  void put(const Frame& frame);
  void execute();
  void list_ranges();
  void copy_by_ipc();
  size_t send_output();
  size_t send_ranges(const FrameHeader& header);
  void consume(size_t bytes);
  bool send_outcome();

  Windows& windows_;
  const std::function<void(uint64_t)> on_drop_;
  std::optional<Current> current_;
  std::shared_ptr<void> context_;
};

}  // namespace mesh
