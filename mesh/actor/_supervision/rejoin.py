"""Takes a restarted process back into the world of its mesh.

A caller notices a restart by its new connection to the actor. It then asks every process about its
world and, if one is missing from it, puts a call ahead of its own, in which all form a new one. So
all ranks do that at the same place among their calls, whichever has heard of the death.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

import mesh
from mesh._errors import MeshError, MismatchError
from mesh._runtime import world
from mesh._runtime.state import process
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.messages import RUN, make_envelope
from mesh.actor._rpc.requests import run_in_all
from mesh.actor._rpc.sending import Receivers
from mesh.actor._shape import Shape
from mesh.actor._state import state

if TYPE_CHECKING:
    from mesh.actor._rpc.instance import Instance

_NAME = "rejoining the world"


class _View(NamedTuple):
    """What one process says of its world."""

    incarnation: str
    is_of_mesh: bool  # It has no world, or one with just the mesh's ranks.
    is_missing: bool
    generation: int | None
    timeout: float | None  # This is None unless the process is in a world, or has lost one.


def list_connections(addresses: Sequence[Address]) -> dict[Address, int]:
    return {address: client().rpc.identify_connection(address.route) for address in addresses}


def rejoin_if_restarted(shape: Shape, receivers: Receivers) -> None:
    calls, addresses = client(), receivers.addresses
    connections, mesh_id = list_connections(addresses), addresses[0].mesh
    has_failed = mesh_id in calls.rejoins and calls.rejoins[mesh_id].failures
    is_known = connections.items() <= calls.known_connections.items()
    if (is_known and not has_failed) or not all(connections.values()):
        return
    # A dying process closes its sockets one by one, so the first question may still go to it.
    for _ in range(2):
        views = run_in_all(addresses, _describe_world, len(addresses)).get()
        if None not in views:
            break
    else:
        return
    if all(view.is_of_mesh for view in views):
        calls.rejoins.pop(mesh_id, None)
        timeouts = [view.timeout for view in views if view.timeout is not None]
        if timeouts and any(view.is_missing for view in views):
            members = [view.incarnation for view in views]
            arguments = (_rejoin, members, {view.generation for view in views}, timeouts[0])
            call = calls.rejoins[mesh_id] = Call(_NAME, addresses)
            envelope = make_envelope(_NAME, shape, addresses, together=True)
            receivers.send(call, RUN, envelope, arguments, {})
    calls.known_connections.update(connections)


def _describe_world(called: int) -> _View:
    session, point, incarnation = process.session, state.point, str(client().token)
    is_whole = called == point.size()
    if session is None:
        is_missing = state.is_out_of_world and not process.has_joined
        return _View(incarnation, is_whole, is_missing, None, state.timeout_of_lost_world)
    place = (session.placement.rank, session.placement.world_size)
    # elastic() renumbers the ranks that are left.
    is_same_place = place == (point.rank, called) or not session.is_launched_world
    is_of_mesh = is_whole and is_same_place and session.adopted_group is None
    return _View(incarnation, is_of_mesh, False, session.engine.generation, session.timeout)


def _rejoin(
    instance: Instance, _: object, members: list[str], old: set[int | None], timeout: float
) -> None:
    """Several callers may ask for the same members, and the program may have been quicker."""
    if members == state.rejoined_members:
        return
    if process.session is None or process.session.engine.generation in old:
        device = process.device
        world.end_session(crashed=False)
        state.timeout_of_lost_world, state.is_out_of_world = timeout, True
        process.has_joined = False
        world.init(device=device, timeout=None if timeout == math.inf else timeout)
        state.timeout_of_lost_world = None
    try:
        # No program makes this very call, so a collective of a constructor cannot pass for it.
        mesh.all_reduce(torch.zeros(13, dtype=torch.int16), "bxor")
    except MismatchError as error:
        raise MeshError(
            "the constructor of a restarted actor has called a collective, which the other ranks "
            "do not repeat. Move it to an endpoint"
        ) from error
    state.rejoined_members = members
    world.keep_session()
