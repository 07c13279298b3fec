#pragma once

// A large message that is copied once, from the sender's buffer straight into the receiver's.
//
// The receiver copies chunks from the front and, if asked to help, the sender from the back. They
// share a CopyState, where one compare-and-swap decides between delivery and withdrawal.

#include "base/settings.h"
#include "p2p/arrival.h"

namespace mesh {

class ShmConnection;

enum class Pull {
  moved,
  waiting,  // The sender is still writing a chunk, or its death is about to be reported.
  complete,
  withdrawn,
  failed,  // Arrival::copy_error has the errno.
};

// Copies the receiver's next chunk.
Pull pull_chunk(Arrival& arrival, const Tuning& tuning);

// Copies the sender's next chunk, and counts it in `pushed`. Returns nothing if no chunk is left,
// and else 0 or an errno.
std::optional<int> push_chunk(ShmConnection& connection, CopyState& state, const Request& send,
                              const Location& target, uint64_t& pushed, const Tuning& tuning);

Error direct_copy_error(int peer, int code);

}  // namespace mesh
