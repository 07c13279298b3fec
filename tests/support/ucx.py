"""The real UCX library, on its TCP transport."""

import ctypes.util

import pytest

UCX = {"MESH_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}

needs_ucx = pytest.mark.skipif(
    ctypes.util.find_library("ucp") is None, reason="UCX is missing: apt install libucx-dev"
)
