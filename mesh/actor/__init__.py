"""Actors: one script drives a mesh of processes. See docs/actors.md."""

from mesh._errors import ActorError
from mesh.actor._definition import Actor, concurrent_endpoint, current_rank, current_size, endpoint
from mesh.actor._diagnostics import long_waits as _long_waits
from mesh.actor._future import Future
from mesh.actor._procs import HostMesh, ProcMesh, proc_mesh, this_host
from mesh.actor._rpc import client as _client
from mesh.actor._rpc.handle import ActorMesh, Endpoint
from mesh.actor._shape import Point, ValueMesh

__all__ = [
    "Actor",
    "ActorError",
    "ActorMesh",
    "Endpoint",
    "Future",
    "HostMesh",
    "Point",
    "ProcMesh",
    "ValueMesh",
    "concurrent_endpoint",
    "current_rank",
    "current_size",
    "endpoint",
    "proc_mesh",
    "this_host",
]

_client.Client.standard_ticks.append(_long_waits.look_into_long_waits)
