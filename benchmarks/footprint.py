"""What ranks cost while they wait, and in shared memory.

Run with: mesh run -n 8 benchmarks/footprint.py
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import mesh as mon

IDLE_SECONDS = 10


def shared_bytes():
    """The pages in use in all of mesh's segments on this host. Every rank has them all open."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            total += link.stat().st_blocks * 512 if "memfd:mesh" in os.readlink(link) else 0
    return total


os.environ["MESH_DIRECT_COPY"] = "0"  # So that everything is staged.
mon.init()
rank, size = mon.get_rank(), mon.get_world_size()

data = torch.ones(size << 22)
mon.all_reduce(data)
mon.all_to_all_single(torch.empty_like(data), data)
mon.all_gather_into_tensor(torch.empty_like(data), data[: 1 << 22])
for step in range(1, size):
    mon.sendrecv(data[: 1 << 22], (rank + step) % size, data[-1 << 22 :], (rank - step) % size)
assert data.eq(size).all()
mon.barrier()

start = time.process_time()
if rank == 0:
    time.sleep(IDLE_SECONDS)
mon.barrier()
share = np.array((time.process_time() - start) / IDLE_SECONDS)
mon.all_reduce(share, "max")

if rank == 0:
    print(f"- A rank that waits for {IDLE_SECONDS} s uses {share:.2%} of a core.")
    print(
        f"- With {size} ranks that all send to each other, each holds "
        f"{shared_bytes() / size / 2**20:.1f} MiB of shared memory."
    )
mon.barrier()
