"""What ranks cost in memory, and while they wait.

Run with: mesh run -n 8 benchmarks/footprint.py [bytes] [idle seconds]
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import torch

import mesh as mon

BYTES = int(sys.argv[1]) if len(sys.argv) > 1 else 16 << 20
IDLE_SECONDS = float(sys.argv[2]) if len(sys.argv) > 2 else 0


def shared_bytes():
    """This rank's share of the pages of mesh's segments. The shares add up to the host's total."""
    mappings = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r"memfd:mesh.*?^Pss:\s*(\d+)", mappings, re.S | re.M))) << 10


def status_bytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def reduced(value, op):
    mon.all_reduce(value := np.array(value), op)
    return value.item()


os.environ["MESH_DIRECT_COPY"] = "0"  # So that everything is staged.
rank, size = mon.get_rank(), mon.get_world_size()
data, received = torch.ones(BYTES // 4), torch.zeros(BYTES // 4)
private_before = status_bytes("RssAnon")
mon.init()

mon.all_reduce(data)
mon.all_to_all_single(received, data)
mon.all_gather_into_tensor(received, data[: len(data) // size])
for step in range(1, size):
    mon.sendrecv(data, (rank + step) % size, received, (rank - step) % size)
mon.barrier()
report = {
    "shared": reduced(shared_bytes(), "sum") / size,
    "private": reduced(status_bytes("RssAnon") - private_before, "max"),
}
assert received.min() == received.max() == size

if IDLE_SECONDS:
    start = time.process_time()
    if rank == 0:
        time.sleep(IDLE_SECONDS)
    mon.barrier()
    report["idle"] = reduced((time.process_time() - start) / IDLE_SECONDS, "max")

if rank == 0:
    print(json.dumps(report))
mon.barrier()
