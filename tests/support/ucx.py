"""The real UCX library, on its TCP transport."""

import ctypes.util
import os

import pytest

UCX = {"MESH_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}

needs_ucx = pytest.mark.skipif(
    ctypes.util.find_library("ucp") is None, reason="UCX is missing: apt install libucx-dev"
)

# `make test-ucx` runs the other tests between hosts too.
only_over_tcp = pytest.mark.skipif(
    os.environ.get("MESH_TRANSPORT") == "ucx", reason="UCX has sockets and buffers of its own"
)
