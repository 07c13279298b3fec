"""Actors: one script drives a mesh of processes. See docs/actors.md."""

from mesh._errors import ActorError
from mesh.actor._channel import Channel, PortReceiver
from mesh.actor._context import (
    Context,
    context,
    current_actor_name,
    get_or_spawn_controller,
    this_proc,
)
from mesh.actor._definition import Actor, concurrent_endpoint, current_rank, current_size, endpoint
from mesh.actor._diagnostics import long_waits as _long_waits
from mesh.actor._future import CancelledError, Future
from mesh.actor._hosts import HostMesh, proc_mesh, this_host
from mesh.actor._procs import ProcMesh
from mesh.actor._results import Accumulator, send
from mesh.actor._rpc import client as _client
from mesh.actor._rpc.handle import ActorMesh, Endpoint
from mesh.actor._rpc.ports import Port
from mesh.actor._shape import Point, ValueMesh
from mesh.actor._supervision.failures import MeshFailure

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "CancelledError",
    "Channel",
    "Context",
    "Endpoint",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "ValueMesh",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "endpoint",
    "get_or_spawn_controller",
    "proc_mesh",
    "send",
    "this_host",
    "this_proc",
]

_client.Client.standard_ticks.append(_long_waits.look_into_long_waits)
