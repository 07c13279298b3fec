"""The job's secret, from which all keys and signatures are derived. It never leaves the process."""

from __future__ import annotations

import hmac
import os

VARIABLE = "MESH_SECRET"


def derive(purpose: str, *parts: bytes, key: bytes | None = None) -> bytes:
    """HMAC-SHA-256, by default under MESH_SECRET. If that is empty, anybody can compute this."""
    # With the lengths, no two lists of parts make the same message.
    fields = (len(part).to_bytes(8, "big") + part for part in (purpose.encode(), *parts))
    return hmac.digest(read() if key is None else key, b"".join(fields), "sha256")


def describe_mismatch(own: str, other: str) -> str:
    """The text of the error for two parties, one of which is this process."""
    hint = "" if is_set() else f", which is not set for {own}"
    return f"{own} and {other} do not have the same {VARIABLE}{hint}"


def is_set() -> bool:
    return bool(read())


def read() -> bytes:
    return os.fsencode(os.environ.get(VARIABLE, "").strip())
