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
from mesh._bootstrap.offer import Offer
from mesh._bootstrap.placement import Placement
from mesh._errors import MeshError
from mesh._runtime import c10d, replacement
from mesh._runtime.devices import Device, resolve_device
from mesh._runtime.ranks import choose_placement, launcher_local_rank
from mesh._runtime.reconfigure import Reconfiguration
from mesh._runtime.replacement import Replacement
from mesh._runtime.startup import refuse_while_importing_script, start_session, start_session_from
from mesh._runtime.state import process
from mesh._settings import Timeout, to_seconds

if TYPE_CHECKING:
    import torch

    from mesh._native import C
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
        if process.is_alone_on_gloo or process.replacement is not None:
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
        is_launched = store is None and rank is None and world_size is None
        if is_launched and not dist.is_initialized() and not process.has_joined:
            refuse_while_importing_script(placement)
            if log := replacement.find_running_job(placement.rank):
                return _start_as_replacement(Replacement(placement, seconds, log), chosen)
        if store is None and dist.is_initialized():
            store = c10d.default_store()
        _start(start_session(placement, store, seconds, None if timeout is None else seconds))
        _introduce_to_torch(chosen)


def _introduce_to_torch(device: torch.device | None) -> None:
    """Makes the new session torch's default group, unless torch has one."""
    session = current_session("init")
    process.device = device
    session.adopted_group = dist.group.WORLD if dist.is_initialized() else None
    hook = sys.excepthook
    try:
        if device is not None and _gpu.is_gpu(device):
            session.engine.use_gpu(device.index)
        if dist.is_initialized():
            return
        _init_torch(session.store, session.placement, session.timeout)
    except BaseException:
        shutdown()
        raise
    session.excepthooks = (hook, sys.excepthook)


def _init_torch(store: dist.Store, placement: Placement, timeout: float) -> None:
    rank, size, duration = placement.rank, placement.world_size, c10d.to_timedelta(timeout)
    dist.init_process_group(BACKEND, store=store, rank=rank, world_size=size, timeout=duration)


def _start_as_replacement(waiting: Replacement, device: torch.device | None) -> None:
    from mesh._native import C

    process.replacement, process.device, hook = waiting, device, sys.excepthook
    C.set_world(None, replacement.answer_without_world)
    _init_torch(dist.HashStore(), waiting.placement, waiting.timeout)
    sys.excepthook = hook  # torch's would put the launcher's rank before each line for good.


def leave() -> None:
    """Ends this rank's part in the world at once, and keeps its device for form()."""
    with process.lock:
        device, waiting = process.device, process.replacement
        if process.session is not None:
            session = process.session
            try:
                _stop_engine(session, crashed=False, aborted=True)
            finally:
                session.destroy_torch_groups()
        elif waiting is not None and dist.is_initialized():
            dist.destroy_process_group()
        process.device = device


def form(offer: Offer, descriptions: list[Any], local_rank: int | None, timeout: float) -> None:
    """As init(), for processes that have each other's offers."""
    with process.lock:
        leave()
        device = process.device
        _start(start_session_from(offer, descriptions, local_rank, timeout, timeout))
        _introduce_to_torch(device)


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
        if process.replacement is not None:
            from mesh._native import C

            leave()
            C.set_world(None, None)
            process.replacement = process.device = None
        session = process.session
        if session is None or not session.is_own_process():
            return
        try:
            _stop_engine(session, crashed)
        finally:
            session.destroy_torch_groups()


def is_initialized() -> bool:
    """Whether init(), or init_process_group("mesh"), has run and shutdown() has not."""
    has_no_engine = process.is_alone_on_gloo or process.replacement is not None
    return process.session is not None or has_no_engine


def current_session(call: str) -> Session:
    require_initialized(call)
    if process.session is None and process.replacement is not None:
        replacement.refuse(call)
    if process.session is None:
        raise _portable.refusal(f"mesh.{call}")
    return process.session


def require_initialized(call: str) -> None:
    if not is_initialized():
        raise MeshError(f"mesh is not initialised: call mesh.init() before {call}()")


def register_backend() -> None:
    """From 2.14 on, torch finds this as an entry point, so a program need not import mesh."""
    dist.Backend.register_backend(
        BACKEND, create_backend, extended_api=True, devices=["cpu", "cuda"]
    )


def runs_on_mesh(group: dist.ProcessGroup) -> bool:
    return process.session is not None and process.session.is_backend(c10d.cpu_backend(group))


def start_beside(group: dist.ProcessGroup, store: dist.Store, timeout: float) -> None:
    """Starts a session for a default group that is being made on another backend."""
    with process.lock:
        shutdown()  # Any session is that of an earlier default group.
        placement = Placement(group.rank(), group.size(), launcher_local_rank(group.rank()))
        _start(start_session(placement, store, timeout, None)).adopted_group = group


def create_backend(options: Any, name: object) -> Any:
    """What torch calls for each process group whose backend is "mesh"."""
    with process.lock:
        ranks = list(options.global_ranks_in_group)
        seconds = options.timeout.total_seconds()
        if not ranks and process.session is not None and process.session.is_stale():
            shutdown()
        if process.session is None and process.replacement is not None:
            if ranks:
                replacement.refuse("new_group")
            return replacement.StandInGroup(options.group_rank, options.group_size)  # type: ignore[call-arg]
        if process.session is None and getattr(options, "enable_reconfigure", False):
            return _reconfigurable_backend(options.group_rank, options.group_size, seconds)
        if process.session is None:
            if ranks and len(ranks) != dist.get_world_size():
                raise MeshError(
                    "a group with the backend 'mesh' needs mesh on all ranks: call mesh.init() on "
                    "each, after init_process_group"
                )
            rank = ranks[options.group_rank] if ranks else options.group_rank
            placement = Placement(rank, options.group_size, launcher_local_rank(rank))
            started = _start(start_session(placement, options.store, seconds, None))
            started.adopted_group = dist.group.WORLD
        session = current_session("init_process_group")
        if ranks:
            return session.group_backend(ranks, name if isinstance(name, str) else None, seconds)
        return session.world_backend(lambda aborted: _stop_engine(session, False, aborted))


def _reconfigurable_backend(rank: int, size: int, timeout: float) -> C.Backend:
    """There is a session only from the first reconfiguration on."""
    from mesh._native import C

    local_rank = launcher_local_rank(rank)

    def stop(aborted: bool) -> None:
        if process.session is not None:
            _stop_engine(process.session, False, aborted)

    def replace(offer: Offer, descriptions: list[Any], startup: float) -> C.Communicator:
        with process.lock:
            stop(aborted=True)
            return _start(
                start_session_from(offer, descriptions, local_rank, timeout, startup)
            ).world

    def close(aborted: bool) -> None:
        changes.close()
        stop(aborted)

    changes = Reconfiguration(replace)
    return C.Backend(rank, size, timeout, changes.handle, changes.reconfigure, close)


def _start(session: Session) -> Session:
    process.session = session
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
