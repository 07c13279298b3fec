#pragma once

#include "p2p/gpu_messages.h"
#include "p2p/inbox.h"
#include "transport/poller.h"

namespace mesh {

// One rank's point-to-point messages, as a state machine. It reads the frames of the connections
// that have any, and passes each to the inbox or an outbox.
//
// It has no lock and no thread, and never waits. The engine calls it under its lock, and the unit
// tests step it over scripted connections.
class Protocol {
 public:
  // The layer above, which knows about groups and cancel scopes.
  class Listener {
   public:
    // Handles a frame of a kind that is not about messages. May throw ProtocolError.
    virtual void on_frame(int source, const Frame& frame) = 0;
    // The peer has sent nonsense. The listener is expected to call drop().
    virtual void on_garbled(int source) = 0;

   protected:
    ~Listener() = default;
  };

  Protocol(int rank, int world_size, Poller& poller, const Settings& settings, GpuAccess& gpu,
           Listener& listener);

  int rank() const { return rank_; }
  // Returns null for a rank that has not been used yet, and for this one.
  Peer* find(int rank) const { return by_rank_[rank].get(); }
  // Does nothing more than find() if the connection is known.
  Peer& add(Connection& connection);
  const std::vector<Peer*>& peers() const { return peers_; }

  void send(Request& request, Peer& peer) {
    request.side ? gpu_messages.send(request, peer) : peer.outbox.send(request);
  }
  // Returns false if the request is in a direct copy, which ends soon. Then call again.
  bool cancel(Request& request, std::exception_ptr reason);
  bool cancel(Request& request, const Error& reason) {
    return cancel(request, std::make_exception_ptr(reason));
  }
  // Returns all that are under way. Posted receives come first, so that cancelling in this order
  // passes no message on to a receive that is about to be cancelled.
  std::vector<Request*> requests() const;

  // Does a bounded amount of work, and returns whether anything moved. With `take_in`, that
  // includes buffering messages that nobody has asked for.
  bool advance(bool take_in);
  // Reads what one peer has sent, as far as it fits into its ring.
  bool drain(Peer& peer) { return read(peer, false); }
  bool drain_all();
  // Whether advance() has work even if no frame comes.
  bool busy() const { return !busy_outboxes_.empty() || inbox.busy(); }
  // Whether a peer may be waiting for a frame that has not been written yet.
  bool owes_frames() const;

  // Reads nothing more from a rank that is gone, and gives up its incomplete messages. Sends to it
  // must have been cancelled.
  void drop(int rank);

  Completions completions;
  Inbox inbox;
  GpuMessages gpu_messages;
  // By rank, the asynchronous sends that have failed without the user's knowledge.
  std::map<int, size_t> undelivered;

 private:
  void on_readable(Connection& connection, bool until_a_call_ends, bool& moved);
  bool read(Peer& peer, bool until_a_call_ends);
  void dispatch(Peer& peer, const Frame& frame);
  void stop_polling_dropped();
  bool advance_outboxes();

  const int rank_;
  Poller& poller_;
  Listener& listener_;
  std::vector<Outbox*> busy_outboxes_;
  const Outbox::Context context_;
  std::vector<std::unique_ptr<Peer>> by_rank_;
  std::vector<Peer*> peers_;
  std::vector<uint8_t> is_dropped_;
  std::vector<std::shared_ptr<Connection>> to_remove_, removed_;
};

}  // namespace mesh
