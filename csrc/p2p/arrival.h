#pragma once

#include <tuple>

#include "p2p/rendezvous.h"
#include "p2p/request.h"

namespace mesh {

class Connection;
struct Peer;

// An incoming message that could not be handed to a receive in one step, and where its bytes go.
struct Arrival : std::enable_shared_from_this<Arrival> {
  enum class Stage : uint8_t {
    announced,  // Its bytes are still with the sender.
    moving,
    complete,
    dropped,
  };
  // The context, tag, generation, source and order of arrival.
  using Key = std::tuple<uint64_t, int32_t, uint16_t, int, uint64_t>;

  Arrival(int source, Peer* peer, const FrameHeader& header, uint64_t scope, uint64_t order)
      : source(source), peer(peer), header(header), scope(scope), order(order) {}

  Arrival(const Arrival&) = delete;
  ~Arrival() { stop_placing(); }

  bool is_direct() const { return rendezvous.is_direct(); }
  Key key() const { return {header.context, header.tag, header.generation, source, order}; }
  // The sender's record of a direct copy.
  CopyState& copy_state() const;
  // Whether the sender has taken it back, even if that frame has not been read yet.
  bool is_withdrawn() const;

  // Lets the connection write the streamed bytes straight into `target`, if it can.
  void start_placing();
  // This must come before `target` is changed, freed or given back to the user.
  void stop_placing();

  // All of these throw if memory runs out, and then lose nothing.

  // Sends the remaining bytes to this receive's buffer, or to where they can wait for it.
  void aim_at(const Request& request);
  // Moves what has come so far to memory of mesh's own, where the rest will follow.
  void buffer(GpuAccess& gpu);
  // Prepares to take in a message that no receive has asked for.
  void buffer_announced(GpuAccess& gpu);
  // Copies a complete message to its receive, if it waited on the other side of the GPU's bus.
  void copy_across(const Request& request, GpuAccess& gpu);

  const int source;
  Peer* const peer;  // This is null for a message to oneself.
  const FrameHeader header;
  const uint64_t scope;
  uint64_t order;
  const size_t bytes = header.count * size_of(header.dtype);
  ReadyToSend rendezvous{kEagerId, ReadyToSend::kStreamed, 0, {}};
  Stage stage = Stage::moving;
  Request* receive = nullptr;
  Bytes storage;
  Block target;         // This is `storage`, or the receive's buffer.
  size_t received = 0;  // These are bytes, from the front.
  size_t charged = 0;   // This is what it counts against the buffer limit.
  bool taken_in = false;
  std::exception_ptr loss;  // This says why it was dropped, if not for its sender's end.

  // These are for a direct copy.
  GatherList senders_buffers;
  uint64_t chunks_pulled = 0;
  bool all_claimed = false;
  int copy_error = 0;

  bool on_gpu = false;         // Whether `target` is, and so the payload takes the pipe.
  GpuStream stream = nullptr;  // This orders the writes to it.
  std::unique_ptr<GpuBuffer> gpu_storage;  // This takes the place of `storage`.

 private:
  void map_source() const;
  void choose_pipe();
  void buffer_on_gpu(GpuAccess& gpu);

  std::shared_ptr<Connection> placing_;  // This writes into `target`.
};

using ArrivalPtr = std::shared_ptr<Arrival>;

}  // namespace mesh
