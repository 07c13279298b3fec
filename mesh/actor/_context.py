"""What an actor can find out about itself, and the actors that a whole script shares."""

from __future__ import annotations

from typing import Any

from mesh._errors import MeshError
from mesh._runtime import pickling
from mesh._runtime.pickling import Portable
from mesh.actor._definition import Actor, current_rank
from mesh.actor._future import Future
from mesh.actor._procs import ProcMesh
from mesh.actor._rpc.handle import ActorMesh
from mesh.actor._rpc.instance import Instance, running_instance
from mesh.actor._rpc.requests import run_in_thread
from mesh.actor._shape import Point, Shape
from mesh.actor._state import state
from mesh.actor._supervision.own_process import own_process


class ActorInstance:
    """The running actor. Outside any, it stands for the script."""

    def __init__(self, instance: Instance | None) -> None:
        self._instance = instance
        address = instance.address if instance else own_process().agent._replace(name="client")
        self.name = address.name
        self.class_name = instance.class_name if instance else ""
        self.rank = instance.point if instance else state.point
        self.proc_id = f"{address.mesh[:8]}[{address.rank}]"
        self.actor_id = f"{self.proc_id}.{address.name}[{address.number}]"

    @property
    def proc(self) -> ProcMesh:
        return this_proc()

    def stop(self, reason: str | None = None) -> None:
        """Stops this actor on this rank, after the running call."""
        self._require_actor().stop_soon(reason or "it stopped itself", None)

    def abort(self, reason: str | None = None) -> None:
        """The same, as a failure that its owner is told of."""
        instance, why = self._require_actor(), f"it aborted: {reason or 'no reason was given'}"
        instance.stop_soon(why, MeshError(why))

    kill = abort

    def _require_actor(self) -> Instance:
        if self._instance is None:
            raise MeshError("only an actor can stop itself")
        return self._instance

    def __repr__(self) -> str:
        return self.actor_id


class Context:
    """The running actor, and its place in the call that it is serving."""

    def __init__(self) -> None:
        self.actor_instance = ActorInstance(running_instance.get())
        self.message_rank: Point = current_rank()


def context() -> Context:
    """The running actor, and its place in the running call."""
    return Context()


def current_actor_name() -> str:
    """The name by which errors and `mesh status` know the running actor."""
    return context().actor_instance.actor_id


def this_proc() -> ProcMesh:
    """This very process, as a mesh in which to spawn actors."""
    return ProcMesh(own_process(), Shape((), ()), [0])


def get_or_spawn_controller(
    name: str, cls: type[Actor], /, *args: Any, **kwargs: Any
) -> Future[ActorMesh]:
    """The one actor of this name that the script and all its actors share.

    The first call builds it, in the script's process. Later calls ignore their other arguments.
    """
    root = state.root or own_process().agent
    arguments = Portable.of(pickling.split((cls, args, kwargs), by_value=True))
    return run_in_thread(root, _get_or_spawn, name, arguments)


def _get_or_spawn(name: str, arguments: Portable) -> ActorMesh:
    with state.controllers_lock:
        if name not in state.controllers:
            cls, args, kwargs = arguments.load()
            state.controllers[name] = this_proc().spawn(name, cls, *args, **kwargs)
        return state.controllers[name]
