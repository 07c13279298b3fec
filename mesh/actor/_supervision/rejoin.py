"""Takes a restarted process back into the world of its mesh.

A caller notices a restart by its new connection to the actor. It then asks every process about its
world and, if one is missing from it, puts a call ahead of its own, in which all form a new one. So
all ranks do that at the same place among their calls, whichever has heard of the death.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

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


def note_connections(addresses: Sequence[Address]) -> bool:
    """Returns whether any is new since the last time, although all the actors are alive."""
    calls = client()
    now = {address: calls.rpc.identify_connection(address.route) for address in addresses}
    is_new = not now.items() <= calls.known_connections.items()
    calls.known_connections.update(now)
    return is_new and all(now.values())


def rejoin_if_restarted(shape: Shape, receivers: Receivers) -> None:
    addresses = receivers.addresses
    if not note_connections(addresses):
        return
    known = client().known_connections
    try:
        worlds = run_in_all(addresses, _describe_world, len(addresses)).get()
    except BaseException:
        known.pop(addresses[0], None)
        raise
    if not all(worlds) or not any(is_missing for _, _, is_missing in worlds):
        return
    known.pop(addresses[0], None)  # The next call looks again, since this attempt may fail.
    if timeouts := [timeout for _, timeout, _ in worlds if timeout is not None]:
        old = {generation for generation, _, _ in worlds}
        envelope = make_envelope(_NAME, shape, addresses, together=True)
        receivers.send(Call(_NAME, addresses), RUN, envelope, (_rejoin, old, timeouts[0]), {})
    else:
        note_connections(addresses)


def _describe_world(called: int) -> tuple[int | None, float | None, bool] | None:
    """Returns the world's generation and timeout, and whether this process is missing from it.

    The result is None unless the call is on the whole mesh, and the world is that of the mesh.
    """
    session, point = process.session, state.point
    if called != point.size():
        return None
    if session is None:
        return None, state.timeout_of_lost_world, state.is_out_of_world and not process.has_joined
    place = (session.placement.rank, session.placement.world_size)
    if place != (point.rank, called) or session.adopted_group is not None:
        return None
    return session.engine.generation, session.timeout, False


def _rejoin(instance: Instance, _: object, old: set[int | None], timeout: float) -> None:
    if process.session is None or process.session.engine.generation in old:
        device = process.device
        world.end_session(crashed=False)
        state.timeout_of_lost_world, state.is_out_of_world = timeout, True
        process.has_joined = False
        world.init(device=device, timeout=None if timeout == float("inf") else timeout)
        state.timeout_of_lost_world = None
    try:
        # No program makes this very call, so a collective of a constructor cannot pass for it.
        mesh.all_reduce(torch.zeros(13, dtype=torch.int16), "bxor")
    except MismatchError as error:
        raise MeshError(
            "the constructor of a restarted actor has called a collective, which the other ranks "
            "do not repeat. Move it to an endpoint"
        ) from error
    world.keep_session()
