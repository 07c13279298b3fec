"""What one publisher has written for a version, key by key."""

from __future__ import annotations

import hashlib
import pickle
from typing import NamedTuple

import torch

from mesh._weights.layout import Spans


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]  # This is the whole tensor's.
    sharding: str  # All ranks must agree on this.
    spans: Spans | None  # This is None if the rank has stored nothing of the tensor.
    part: int  # This is 0 for the host's memory, and higher for a GPU's.
    offset: int  # It counts from the end of the manifest in the part 0.


def encode(entries: dict[str, Entry]) -> bytes:
    return pickle.dumps({key: tuple(entry) for key, entry in entries.items()})


def decode(pickled: bytes) -> dict[str, Entry]:
    return {key: Entry._make(fields) for key, fields in pickle.loads(pickled).items()}


def digest(pickled: bytes) -> bytes:
    return hashlib.sha256(pickled).digest()[:16]


def align(size: int, unit: int = 64) -> int:
    """Each tensor starts at a cache line."""
    return size + -size % unit


def start_of(entry: Entry, manifest_size: int) -> int:
    """The offset of the entry's tensor in its part."""
    return entry.offset + (align(manifest_size) if entry.part == 0 else 0)
