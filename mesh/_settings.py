"""Every setting, read from the environment by init(). docs/settings.md has the table."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import re
from dataclasses import dataclass
from datetime import timedelta

KIB = 1 << 10
MIB = 1 << 20

Timeout = float | timedelta | None


@dataclass(frozen=True)
class Tuning:
    """Sizes that choose a route or an algorithm. MESH_TUNING changes them, for tests."""

    ring_bytes: int = 512 * KIB  # The payload area of the ring between two ranks.
    eager_bytes: int = 32 * KIB  # Up to here, a message is copied into the ring at once.
    frame_bytes: int = 16 * KIB  # The pieces in which a message passes through a ring.
    chunk_bytes: int = 1 * MIB  # The pieces of a direct copy.
    stage_bytes: int = 256 * KIB  # Each of a rank's two stage buffers in a group.
    slice_bytes: int = 16 * KIB  # Above this much reading per rank, ranks split a reduction.
    direct_bytes: int = 48 * KIB  # From here on, more and more collectives copy directly.
    shared_bytes: int = 8 * KIB  # From here, collectives use mon.empty buffers in place.
    network_bytes: int = 4 * MIB  # Between hosts, gradient buckets and a leader's buffers.
    bucket_bytes: int = 128 * KIB  # On one host, smaller gradients are packed together.
    gpu_piece_bytes: int = 16 * MIB  # The pieces of a GPU message. The pool starts with four.
    gpu_stage_bytes: int = 32 * MIB  # Each of a rank's two stage buffers on a shared GPU.
    gpu_bucket_bytes: int = 16 * MIB  # On a GPU, smaller gradients are packed together.
    piggyback_bytes: int = 256 * KIB  # Between hosts, the most data that rides with the signatures.
    network_piece_bytes: int = 512 * KIB  # The pieces of a large collective between hosts.


@dataclass(frozen=True)
class Settings:
    buffer_limit: int
    linger: float
    startup_timeout: float
    warn_after: float
    direct_copy: bool
    agree_between_hosts: bool
    cuda_ipc: bool
    overlap: bool | None  # None leaves it to mesh.
    host_id: str
    address: str
    transport: str
    tuning: Tuning


def read_settings() -> Settings:
    return Settings(
        buffer_limit=parse_size(_text("MESH_BUFFER_LIMIT", "256M"), "MESH_BUFFER_LIMIT"),
        linger=_seconds("MESH_LINGER", 30),
        startup_timeout=_seconds("MESH_STARTUP_TIMEOUT", 300),
        warn_after=_seconds("MESH_WARN_AFTER", 60),
        direct_copy=_switch("MESH_DIRECT_COPY"),
        agree_between_hosts=_switch("MESH_AGREE"),
        cuda_ipc=_switch("MESH_CUDA_IPC"),
        address=_text("MESH_ADDRESS", ""),
        transport=_choice("MESH_TRANSPORT", "tcp", "ucx"),
        overlap=_switch("MESH_OVERLAP") if _text("MESH_OVERLAP", "auto") != "auto" else None,
        host_id=_text("MESH_HOST_ID", ""),
        tuning=_tuning(_text("MESH_TUNING", "")),
    )


def wants_drop_in() -> bool:
    """Unlike the other settings, this one is read when mesh is imported."""
    return _switch("MESH_DROP_IN", "0")


def to_seconds(timeout: Timeout, otherwise: float = math.inf) -> float:
    if timeout is None:
        return otherwise
    if isinstance(timeout, bool) or not isinstance(timeout, (numbers.Real, timedelta)):
        raise TypeError(f"'timeout' must be seconds or a timedelta, not {type(timeout).__name__}")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    if not seconds >= 0:
        raise ValueError(f"'timeout' must be zero or more, not {timeout!r}")
    return seconds


def parse_size(text: str, name: str) -> int:
    match = re.fullmatch(r"(\d{1,15})\s*(?:([KMG])i?)?B?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{name} must be a number of bytes, such as 4096, 64K or 1G, not {text!r}")
    return min(int(match[1]) << 10 * " KMG".index((match[2] or " ").upper()), 1 << 62)


def _text(name: str, default: str) -> str:
    return os.environ.get(name, "").strip() or default


def _seconds(name: str, default: float) -> float:
    text = _text(name, str(default))
    try:
        return to_seconds(float(text))
    except ValueError:
        raise ValueError(f"{name} must be a number of seconds, not {text!r}") from None


def _switch(name: str, default: str = "1") -> bool:
    text = _text(name, default)
    if text not in ("0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {text!r}")
    return text == "1"


def _choice(name: str, *choices: str) -> str:
    """The first choice is the default."""
    text = _text(name, choices[0])
    if text not in choices:
        raise ValueError(f"{name} must be {' or '.join(choices)}, not {text!r}")
    return text


def _tuning(text: str) -> Tuning:
    known = [field.name for field in dataclasses.fields(Tuning)]
    sizes = {}
    for entry in filter(None, text.split(",")):
        name, _, size = entry.strip().partition("=")
        if name not in known:
            raise ValueError(f"MESH_TUNING has {name!r}, which is none of {', '.join(known)}")
        # In whole cache lines, so that no piece cuts an element in two.
        sizes[name] = max(64, parse_size(size, f"{name} in MESH_TUNING") // 64 * 64)
    return Tuning(**sizes)
