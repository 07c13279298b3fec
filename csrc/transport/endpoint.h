#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "memory/arena.h"
#include "transport/network/authentication.h"
#include "transport/poller.h"
#include "transport/socket_connection.h"

namespace mesh {

class UcxWorker;

// One party's listeners and connections: a rank's, an actor's, or those of a process's actor calls.
//
// It dials, accepts, shakes hands and notices the end of a peer, for shared memory and TCP alike.
// It has no thread: its owner calls poll(), or sleeps on fd() first. All methods are for any
// thread, except where they say otherwise.
class Endpoint {
 public:
  struct Options {
    std::string name;         // Of its shared memory, as /proc shows it.
    uint64_t id;              // What peers see as Connection::peer_id().
    uint64_t generation = 0;  // A peer with another one is not answered.
    Key key{};
    size_t local_ring_bytes;  // Both are powers of two.
    size_t remote_ring_bytes;
    bool bounce_buffers = false;
    bool direct_copy = false;
    // Whether a peer's id stands for one connection, whichever side dialled.
    bool one_connection_per_peer = false;
    bool forwards = false;  // Callers are passed on, and get no connection here. See Gateway.
    // How long a peer that does not answer stays `alive`, so that a notice can say how it ended.
    Duration patience = 0s;
    // How long handshakes wait for this process to free some descriptors, before they fail.
    Duration shortage_limit = 0s;
    // With this, frames to other hosts go over UCX. Then await() is the only way to sleep.
    std::shared_ptr<UcxWorker> ucx{};
  };

  // Besides the notices that peers have sent, there is one for each that had to be refused.
  struct Events : OutOfBand {
    // Each connection is listed once, when its state is no longer `alive`.
    std::vector<std::shared_ptr<Connection>> ended;
    bool has_served = false;    // Whether any socket was ready.
    bool has_accepted = false;  // Whether a peer has connected.
    // Whether poll() has work ahead that a thread which is already in await() would miss.
    bool has_unannounced_work = false;
  };

  // Local peers can map `heap`. Throws if this process has no descriptors left.
  Endpoint(Options options, std::shared_ptr<Arena> heap);
  Endpoint(const Endpoint&) = delete;
  ~Endpoint();

  // Takes a listening socket: a Unix one of the type SOCK_SEQPACKET, or a TCP one.
  void listen(Descriptor listener);
  // Never waits. If nobody listens, the connection ends as `vanished`, with no patience at once.
  // Throws if this process has no descriptors left.
  std::shared_ptr<Connection> connect(const Address& address, uint64_t peer = 0);
  // Forgets a connection, whose peer sees its end once the last reference is dropped. Only the
  // poller's reader may call this.
  void disconnect(Connection& connection);

  // Waits for at most `longest`, or until a signal comes, and serves the sockets that are ready.
  // New connections show up in the poller.
  Events poll(Duration longest);
  // Stands for poll(0s) in a loop that waits for one peer of another host. Most calls read only
  // that peer's socket, which saves the detour through epoll, about a tenth of a small message's
  // time.
  Events poll_for(uint64_t peer);
  bool uses_ucx() const { return options_.ucx != nullptr; }
  // This is readable when poll() has something to do, apart from its timers.
  int fd() const { return epoll_->fd(); }
  // Sleeps until poll() has something to do, or `other` is readable. Returns whether it is.
  bool await(int other);
  // Whether a hello waits for one of those timers.
  bool is_greeting() const { return is_greeting_.load(std::memory_order_relaxed); }

  // These are only for an endpoint with one connection per peer.
  std::shared_ptr<Connection> find(uint64_t peer) const;
  std::vector<std::shared_ptr<Connection>> connections() const;
  // Acts on a notice. Returns false, and does nothing, if that peer has an established connection,
  // which will report its own end after its last frame. Otherwise the peer is refused from now on.
  bool end_unless_established(Notice notice);
  void send_notice(Connection& connection, Notice notice);

  // Accepts the peers that have dialled so far, and no later ones.
  void stop_listening();

  Poller& poller() { return poller_; }
  // Local peers can map this too. Its first page has the signals.
  const std::shared_ptr<Arena>& arena() const { return arena_; }
  bool inherited() const { return arena_->inherited(); }

 private:
  using ConnectionPtr = std::shared_ptr<SocketConnection>;

  struct Listener {
    Descriptor socket;
    bool is_local;
  };
  struct Watched {
    bool has_shown_key() const { return !authentication || authentication->has_begun(); }

    bool is_local;
    ConnectionPtr connection{};  // An accepted socket has none until its hello has come.
    Descriptor accepted{};
    std::optional<Authentication> authentication{};  // On TCP, this comes before the hello.
    std::optional<IncomingHello> incoming = IncomingHello{};
    Instant since = Clock::now();
    bool holds_spare_descriptor = false;  // This caller was accepted only to be refused.
    bool is_deferred = false;  // This caller's hello has come, and waits for our own call's answer.
  };

  ConnectionPtr make_connection(Descriptor socket, bool is_local);
  Hello own_hello() const;
  Watched& watch(int socket, Watched watched);
  void unwatch(int socket);
  bool waits_for_descriptors();
  void retry_handshakes();
  void accept_all();
  void accept_from(const Listener& listener);
  bool admit(Descriptor accepted, bool is_local, bool holds_spare_descriptor);
  void drop_strangers(Instant now);
  bool refuse_next(const Listener& listener);
  void send_refusal(int socket, PeerState why) const;
  void greet(const ConnectionPtr& connection);
  void retry_greetings(Instant now);
  void read_pending_hellos();
  void serve(int socket, bool until_empty = true);
  void serve_ucx();
  HandshakeStatus shake_hands(int socket, Watched& watched);
  bool is_valid(const Hello& hello) const;
  bool own_call_prevails(uint64_t peer) const;
  void serve_deferred_callers();
  void on_call(Watched& watched, bool has_hello);
  void forward(int socket, const Hello& hello);
  void adopt_forwarded(IncomingHello incoming);
  void on_answer(Watched& watched, HandshakeStatus status);
  void establish(const ConnectionPtr& connection, IncomingHello& incoming);
  void report_if_ended(const ConnectionPtr& connection);
  Instant next_timer() const;
  int milliseconds_to_sleep(Duration longest) const;
  void run_timers(Instant now);
  void start_pulse();

  const Options options_;
  const std::shared_ptr<Arena> heap_;
  const std::shared_ptr<Arena> arena_;
  Poller poller_;
  const std::shared_ptr<Epoll> epoll_ = std::make_shared<Epoll>();

  mutable std::mutex mutex_;
  std::map<int, Listener> listeners_;
  std::unordered_map<int, Watched> sockets_;
  std::vector<int> callers_;  // The accepted sockets whose hello is still to come.
  std::unordered_map<uint64_t, ConnectionPtr> by_peer_;
  std::deque<std::pair<Instant, ConnectionPtr>> unanswered_;  // With the end of our patience.
  std::vector<std::pair<Instant, ConnectionPtr>> ungreeted_;  // The same, for our own hello.
  std::unordered_map<uint64_t, PeerState> turned_away_;       // These are refused, for that reason.
  std::atomic<bool> is_greeting_{false};
  Instant short_since_ = kNever;  // Since then, handshakes have been waiting for descriptors.
  Instant next_pulse_ = kNever;
  Instant last_poll_{};  // This is kept only while there are timers, as with any remote peer.
  Events events_;
};

}  // namespace mesh
