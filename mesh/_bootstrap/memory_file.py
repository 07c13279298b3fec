"""Files that have no name, and live in memory."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create_memory_file(label: str) -> int:
    """As os.memfd_create, which the Pythons of conda lack: they are built for an older glibc."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
