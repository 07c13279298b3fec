#pragma once

#include <sys/uio.h>

#include <span>

#include "base/descriptor.h"
#include "transport/peer_state.h"

namespace mesh {

// Carries bytes to a process of another host and back, in order, and never waits.
//
// When it moves fewer bytes than it was asked to, it has its connection served once it can go on.
class ByteStream {
 public:
  struct Transfer {
    size_t bytes = 0;
    PeerState end = PeerState::alive;  // Any other value says why this direction has ended.
  };

  virtual ~ByteStream() = default;

  // Is called once, after this side's hello and before any write. Returns false if nothing can be
  // written.
  virtual bool start() { return true; }
  // These may change `parts`, and leave the buffers free. With `more`, further bytes follow at
  // once.
  virtual Transfer write(std::span<iovec> parts, bool more) = 0;
  // Whether write_file() exists. It hands the file's pages to the network, with no copy.
  virtual bool writes_files() const { return false; }
  virtual Transfer write_file(FilePlace, size_t /*bytes*/) { return {}; }
  virtual Transfer read(std::span<iovec> parts) = 0;
  // Whether all that was written has reached the other host.
  virtual bool is_delivered() = 0;
  // What is written from now on has to arrive even if this process exits right afterwards.
  virtual void prepare_for_exit() {}
};

}  // namespace mesh
