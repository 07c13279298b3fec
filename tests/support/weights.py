"""States whose values tell their version, and what a store costs."""

import os
import pickle
import socket
import struct
from contextlib import suppress
from pathlib import Path

import torch

import mesh as mon

MIB = 1 << 20


class kept:
    """A rank keeps its objects here between two functions. A class is pickled by its name."""


def make_state(value, count=1000, keys=3, device="cpu"):
    """No two elements are equal, within a version or between two."""
    base = torch.arange(count, dtype=torch.float64) / count
    return {f"w{key}": (base + keys * value + key).to(device) for key in range(keys)}


def value_of(state):
    """Fails unless the state is exactly one that make_state() gives."""
    value = int(state["w0"][0].item()) // len(state)
    expected = make_state(value, len(state["w0"]), len(state))
    assert all(torch.equal(state[key].cpu(), expected[key]) for key in state), "a torn version"
    return value


def pull_value(store, count=1000, device="cpu", **options):
    state = make_state(-1, count, device=device)
    return store.pull(state, **options), value_of(state)


def share_store(world, creator=0):
    """Gives each rank `kept.store`, without a word between the ranks."""

    def create(rank):
        kept.store = mon.WeightStore()
        return pickle.dumps(kept.store)

    def receive(rank, pickled):
        kept.store = pickle.loads(pickled)

    (pickled,) = world.run(create, on=[creator])
    world.run(receive, pickled, on=[rank for rank in range(world.size) if rank != creator])
    return pickled


def held_bytes(pid="self"):
    """The shared memory of all stores that the process has open."""
    sizes = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:mesh-weights" in os.readlink(link):
                status = link.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def received_bytes():
    """What this process's open TCP sockets have received, as the kernel has counted it."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(link.name))) as one:
                    info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += struct.unpack_from("Q", info, 128)[0]  # This is tcpi_bytes_received.
    return total
