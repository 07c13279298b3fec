"""Starts and ends the one world, for init() and for torch's init_process_group("mesh")."""

from __future__ import annotations

import atexit
import sys
import threading
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from mesh import _gpu, _portable
from mesh._bootstrap.placement import Placement
from mesh._errors import MeshError
from mesh._runtime import c10d
from mesh._runtime.devices import Device, resolve_device
from mesh._runtime.ranks import choose_placement, launcher_local_rank
from mesh._runtime.startup import start_session
from mesh._runtime.state import process
from mesh._settings import Timeout, to_seconds

if TYPE_CHECKING:
    from mesh._runtime.session import Session

BACKEND = "mesh"


def init(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    store: dist.Store | None = None,
    device: Device = None,
    timeout: Timeout = None,
) -> None:
    """Join this process to its job. A second call changes nothing.

    What is not given comes from an initialised torch.distributed, or else from the launcher's
    variables. `timeout` bounds the start-up and every later wait.
    """
    process.await_wind_down()
    with process.lock:
        if process.is_alone_on_gloo:
            return
        _reveal_session()
        if process.session is not None and process.session.is_stale():
            shutdown()
        if process.session is not None:
            process.session.require_own_process()
            return
        seconds = to_seconds(timeout)
        if store is not None and not isinstance(store, dist.Store):
            raise TypeError(
                f"'store' must be a torch.distributed.Store, not {type(store).__name__}"
            )
        placement = choose_placement(rank, world_size)
        chosen = None if device is None else resolve_device(device, placement.local_rank)
        if chosen is not None and _gpu.is_gpu(chosen):
            _gpu.module().set_device(chosen)
        if not _portable.is_linux():
            if placement.world_size > 1:
                raise _portable.refusal(f"a world of {placement.world_size} ranks")
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                process.own_gloo_world = dist.group.WORLD
            process.device, process.is_alone_on_gloo = chosen, True
            return
        if store is None and dist.is_initialized():
            store = c10d.default_store()
        session = _start(placement, store, seconds, None if timeout is None else seconds)
        process.device = chosen
        session.adopted_group = dist.group.WORLD if dist.is_initialized() else None
        hook = sys.excepthook
        try:
            if chosen is not None and _gpu.is_gpu(chosen):
                session.engine.use_gpu(chosen.index)
            if dist.is_initialized():
                return
            dist.init_process_group(
                BACKEND,
                store=session.store,
                rank=placement.rank,
                world_size=placement.world_size,
                timeout=c10d.to_timedelta(seconds),
            )
        except BaseException:
            shutdown()
            raise
        session.excepthooks = (hook, sys.excepthook)


def shutdown() -> None:
    """Hand over what was sent, and leave the job. This is no barrier, and it also runs at exit."""
    with process.lock:
        if process.keeps_session:
            process.session, process.hidden_session = (
                None,
                process.session or process.hidden_session,
            )
        else:
            end_session(crashed=False)


def keep_session() -> None:
    """Makes shutdown() with a later init() change nothing, until release_session().

    mesh has just formed this world anew for a restarted actor. A program that does so itself may
    call them on only some of the ranks, which would then wait for the others.
    """
    process.keeps_session = True


def release_session() -> None:
    with process.lock:
        process.keeps_session = False
        if process.hidden_session is not None:
            end_session(crashed=False)


def _reveal_session() -> None:
    process.session, process.hidden_session = process.session or process.hidden_session, None


def end_session(crashed: bool) -> None:
    with process.lock:
        process.keeps_session = False
        _reveal_session()
        if process.is_alone_on_gloo:
            process.device, process.is_alone_on_gloo = None, False
            if dist.is_initialized() and dist.group.WORLD is process.own_gloo_world:
                dist.destroy_process_group()
        session = process.session
        if session is None or not session.is_own_process():
            return
        try:
            _stop_engine(session, crashed)
        finally:
            session.destroy_torch_groups()


def is_initialized() -> bool:
    """Whether init(), or init_process_group("mesh"), has run and shutdown() has not."""
    return process.session is not None or process.is_alone_on_gloo


def current_session(call: str) -> Session:
    require_initialized(call)
    if process.session is None:
        raise _portable.refusal(f"mesh.{call}")
    return process.session


def require_initialized(call: str) -> None:
    if not is_initialized():
        raise MeshError(f"mesh is not initialised: call mesh.init() before {call}()")


def create_backend(options: Any, name: object) -> Any:
    """What torch calls for each process group whose backend is "mesh"."""
    with process.lock:
        ranks = list(options.global_ranks_in_group)
        seconds = options.timeout.total_seconds()
        if not ranks and process.session is not None and process.session.is_stale():
            shutdown()
        if process.session is None:
            if ranks and len(ranks) != dist.get_world_size():
                raise MeshError(
                    "a group with the backend 'mesh' needs mesh on all ranks: call mesh.init() on "
                    "each, after init_process_group"
                )
            rank = ranks[options.group_rank] if ranks else options.group_rank
            placement = Placement(rank, options.group_size, launcher_local_rank(rank))
            started = _start(placement, options.store, seconds, None)
            started.adopted_group = dist.group.WORLD
        session = current_session("init_process_group")
        if ranks:
            return session.group_backend(ranks, name if isinstance(name, str) else None, seconds)
        return session.world_backend(lambda aborted: _stop_engine(session, False, aborted))


def _start(
    placement: Placement, store: dist.Store | None, timeout: float, startup: float | None
) -> Session:
    process.session = start_session(placement, store, timeout, startup)
    process.has_joined = True
    # This is registered last, so that it runs before the exit handlers of torch.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    return process.session


def _stop_engine(session: Session, crashed: bool, aborted: bool = False) -> None:
    with process.lock:
        _reveal_session()
        if session is not process.session or not session.is_own_process():
            return
        process.session = process.device = None
        dropped = session.stop(crashed, aborted)
    if not crashed and not aborted:
        for text in dropped:
            warnings.warn(f"mesh: {text}", RuntimeWarning, stacklevel=4)


def has_crashed() -> bool:
    interactive = hasattr(sys, "ps1") or "pytest" in sys.modules  # These set last_value and go on.
    return getattr(sys, "last_value", None) is not None and not interactive


def _at_exit() -> None:
    from mesh._native import C

    C.note_exit()
    end_session(has_crashed())


def _before_threads_are_joined() -> None:
    """Otherwise a thread that waits in mesh would keep a crashed rank, and so its job, alive."""
    if has_crashed():
        end_session(crashed=True)


# The standard library's concurrent.futures uses the same hook, for the same reason.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_before_threads_are_joined)  # type: ignore[attr-defined]
