#pragma once

// The first phase of every collective between hosts.
//
// Its messages go between the same leaders whatever the call is, so ranks that are in different
// collectives still meet. Each message has a summary of the calls that its sender has heard of.
// The data of a small call rides behind the summary, and such a call needs no second phase.

#include "collective/network/network.h"

namespace mesh {

// Says whether some members have made the same call. It is the head of each message.
struct alignas(16) Summary {
  void merge(const Summary& other);
  // Only a summary of all members can tell.
  bool all_agree() const {
    return !calls_differ && (signature.kind != Kind::all_to_all || signature.digest == 0);
  }

  // For all_to_all, this has the largest of the counts and the sum of the digests.
  Signature signature;
  uint64_t scope = 0;
  uint64_t payload_bytes = 0;  // So many follow.
  uint32_t calls_differ = false;
  uint32_t scopes_differ = false;
};

// One step of the first phase. The kinds are in the order in which they happen.
//
// The hosts are the corners of a hypercube. Where they are no power of two, the first few share
// a corner in pairs: the second of a pair folds its data into the first, and gets the result back.
struct Hop {
  enum Kind { to_leader, fold_in, exchange, fold_out, to_members };

  // Whether the way from the sender to this member goes through this hop.
  bool leads_to(const HostMap& hosts, int member) const;
  // Whether the sender has heard from all members.
  bool is_return() const { return kind > exchange; }

  Kind kind;
  int partner = -1;  // A host.
  int dimension = 0;
  bool sends = true, receives = true;
};

// What rides in the first phase. Only the payloads of equal calls are ever put together.
class Payload {
 public:
  // Writes what has to take this hop, and returns its size.
  virtual size_t pack(const Hop& hop, Block room) = 0;
  // The bytes stay where they are until deliver().
  virtual void unpack(const Hop& hop, Block bytes) = 0;
  // Writes this member's outputs, once all members are known to agree.
  virtual void deliver() = 0;

 protected:
  ~Payload() = default;
};

// These make and take one message. `payload` is null for a call that has none.
Block write_message(const Hop& hop, const Summary& summary, Payload* payload, Block room);
void read_message(const Hop& hop, Summary& summary, Payload* payload, Block room);

// A leader's hops between hosts.
class RecursiveDoubling {
 public:
  explicit RecursiveDoubling(Network& network);

  // Turns the summary of this host into that of all.
  void run(Summary& summary, Payload* payload);
  std::span<const Hop> hops() const { return hops_; }
  void free_buffers() { buffers_.free(); }

 private:
  void take_hops(Summary& summary, Payload* payload);

  const Network& network_;
  std::vector<Hop> hops_;
  Scratch buffers_;
  Transfers transfers_;
};

}  // namespace mesh
