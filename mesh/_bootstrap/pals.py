"""Reads the file in which Cray's PALS describes a job. Its variables do not give the job's size."""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass

# Versions 1 to 5 all begin with the version and the file's size, and then give the entry size,
# offset and count of four tables: communication profiles, commands, ranks and nodes.
_HEADER = struct.Struct("@iN" + "NNi" * 4)
_NODE = struct.Struct("@i64s")  # A node has an id and a host name.
_RANK = struct.Struct("@iii")  # A rank has a local rank, a command and a node.


@dataclass(frozen=True)
class Application:
    world_size: int
    hosts: int
    first_host: str  # Rank 0 runs here.


def read_application() -> Application | None:
    """Returns None if there is no such file, as in a container, or if its format is unknown."""
    try:
        with open(os.environ.get("PALS_APINFO", ""), "rb") as file:
            version, _, *tables = _HEADER.unpack(file.read(_HEADER.size))
            _, ranks_at, ranks, node_bytes, nodes_at, nodes = tables[6:]
            if not (1 <= version <= 5 and 0 < nodes <= ranks):
                return None
            file.seek(ranks_at)
            node = _RANK.unpack(file.read(_RANK.size))[2]
            file.seek(nodes_at + node * node_bytes)
            name = _NODE.unpack(file.read(_NODE.size))[1]
            return Application(ranks, nodes, name.partition(b"\0")[0].decode())
    except (OSError, ValueError, struct.error):
        return None
