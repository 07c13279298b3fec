#pragma once

// A direct copy pins each page of the peer's buffer, which with 4 KiB pages takes as long as the
// copy itself. So a buffer that is used again and again is moved to huge pages, much as an
// MPI library keeps the registration of such a buffer. Its address and its contents stay the same.

#include "base/bytes.h"
#include "base/caller.h"

namespace mesh {

// Up to here, two copies through shared memory beat any direct copy.
inline constexpr size_t kLeastForHugePages = (128 << 10) + 1;

// Counts a transfer between ranks of one host. This may take a quarter of a second, or a few
// milliseconds for a call that is asynchronous or has a timeout. Each move first reads the
// process's list of mappings, which adds a millisecond or two for every thousand of them.
void note_transfer(Caller& caller, Block buffer, bool blocks = true);

// Whether a direct copy from this buffer is likely to beat two copies through shared memory, given
// that both ranks have a core for it.
bool suits_direct_copy(Block buffer);

}  // namespace mesh
