"""One world, with two doors: init() here, and torch's init_process_group("mesh")."""

from __future__ import annotations

import atexit
import errno
import multiprocessing
import operator
import os
import sys
import threading
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from mesh import _gpu, _portable
from mesh._bootstrap.deadline import StartupDeadline
from mesh._bootstrap.placement import Placement, own_job, read_placement
from mesh._bootstrap.store import open_store
from mesh._errors import MeshError
from mesh._runtime import c10d as _c10d
from mesh._runtime import recovery as _recovery
from mesh._settings import Timeout, read_settings, to_seconds

if TYPE_CHECKING:
    from mesh._runtime.session import Session

BACKEND = "mesh"

Device = torch.device | str | int | None

_lock = threading.RLock()
_session: Session | None = None
_device: torch.device | None = None
_alone_on_gloo = False  # Off Linux.
_own_gloo_world: dist.ProcessGroup | None = None
_early_answers: set[tuple[str, int]] = set()  # What the getters said while it could change.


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
    global _device, _alone_on_gloo, _own_gloo_world
    _recovery.await_clearance()
    with _lock:
        if _alone_on_gloo:
            return
        if _session is not None and _session.is_stale():
            shutdown()
        if _session is not None:
            _session.require_own_process()
            return
        seconds = to_seconds(timeout)
        if store is not None and not isinstance(store, dist.Store):
            raise TypeError(
                f"'store' must be a torch.distributed.Store, not {type(store).__name__}"
            )
        placement = _choose_placement(rank, world_size)
        chosen = None if device is None else resolve_device(device, placement.local_rank)
        if chosen is not None and _gpu.is_gpu(chosen):
            _gpu.module().set_device(chosen)
        if not _portable.is_linux():
            if placement.world_size > 1:
                raise _portable.refusal(f"a world of {placement.world_size} ranks")
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                _own_gloo_world = dist.group.WORLD
            _device, _alone_on_gloo = chosen, True
            return
        if store is None and dist.is_initialized():
            store = _c10d.default_store()
        session = _start(placement, store, seconds, None if timeout is None else seconds)
        _device = chosen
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
                timeout=_c10d.to_timedelta(seconds),
            )
        except BaseException:
            shutdown()
            raise
        session.excepthooks = (hook, sys.excepthook)


def shutdown() -> None:
    """Hand over what was sent, and leave the job. This is no barrier, and it also runs at exit."""
    end_session(crashed=False)


def end_session(crashed: bool) -> None:
    global _device, _alone_on_gloo
    with _lock:
        if _alone_on_gloo:
            _device, _alone_on_gloo = None, False
            if dist.is_initialized() and dist.group.WORLD is _own_gloo_world:
                dist.destroy_process_group()
        session = _session
        if session is None or not session.is_own_process():
            return
        try:
            _stop_engine(session, crashed)
        finally:
            session.destroy_torch_groups()


def is_initialized() -> bool:
    """Whether init(), or init_process_group("mesh"), has run and shutdown() has not."""
    return _session is not None or _alone_on_gloo


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    """This process's rank in the group, or -1 if it is no member. Works before init()."""
    return _answer("get_rank", _current_placement().rank) if group is None else dist.get_rank(group)


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    """The number of ranks in the group, or -1 for a non-member. Works before init()."""
    if group is None:
        return _answer("get_world_size", _current_placement().world_size)
    return dist.get_world_size(group)


def place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """The rank and the size, for callers that can cope with a later change."""
    if group is not None:
        return dist.get_rank(group), dist.get_world_size(group)
    placement = _current_placement()
    return placement.rank, placement.world_size


def _answer(getter: str, value: int) -> int:
    if _session is None or _session.placement.world_size == 1:
        _early_answers.add((getter, value))
    return value


def take_early_answers() -> list[tuple[str, int]]:
    answers = sorted(_early_answers)
    _early_answers.clear()
    return answers


def get_local_rank() -> int:
    """This process's rank among those of its host. Works before init()."""
    placement = _current_placement()
    return placement.rank if placement.local_rank is None else placement.local_rank


def get_device() -> torch.device:
    """The device given to init(), else this rank's GPU, else the CPU. Works before init()."""
    return _device or _default_device(get_local_rank())


def own_gpu(current: int | None = None) -> torch.device:
    """Where GPU tensors that come inside objects are put. The CPU, if there is no GPU."""
    if _session is not None and _session.engine.gpu is not None:
        return _gpu.device(_session.engine.gpu)
    default = _default_device(get_local_rank())
    current = _gpu.current() if current is None else current
    if not _gpu.is_gpu(default) or current is None:
        return default
    # The current device may be 0 only because nobody has set it.
    is_chosen = current != 0 or (_gpu.is_in_use(0) and not _gpu.is_in_use(default.index))
    return _gpu.device(current) if is_chosen else default


def active_session() -> Session | None:
    return _session


def resolve_device(device: torch.device | str | int, local_rank: int | None = None) -> torch.device:
    if isinstance(device, (list, tuple)):
        raise ValueError(
            f"'device' must be one device, not {device!r}: mesh runs one process per device. "
            "Start as many ranks with `mesh run -n N`, and pass device='auto' in each"
        )
    if local_rank is None:
        local_rank = get_local_rank()
    if device == "auto":
        return _device or _default_device(local_rank)
    try:
        chosen = _gpu.device(device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"'device' is no device: {error}") from None
    if not _gpu.is_gpu(chosen):
        return chosen
    if (chosen.index or 0) >= _gpu.count():
        raise ValueError(f"device={device!r}, but torch sees {_gpu.count()} GPU(s)")
    return _default_device(local_rank) if chosen.index is None else chosen


def current_session(call: str) -> Session:
    require_initialized(call)
    if _session is None:
        raise _portable.refusal(f"mesh.{call}")
    return _session


def require_initialized(call: str) -> None:
    if not is_initialized():
        raise MeshError(f"mesh is not initialised: call mesh.init() before {call}()")


def create_backend(options: Any, name: object) -> Any:
    """What torch calls for each process group whose backend is "mesh"."""
    with _lock:
        ranks = list(options.global_ranks_in_group)
        seconds = options.timeout.total_seconds()
        if not ranks and _session is not None and _session.is_stale():
            shutdown()
        if _session is None:
            if ranks and len(ranks) != dist.get_world_size():
                raise MeshError(
                    "a group with the backend 'mesh' needs mesh on all ranks: call mesh.init() on "
                    "each, after init_process_group"
                )
            rank = ranks[options.group_rank] if ranks else options.group_rank
            placement = Placement(rank, options.group_size, _launcher_local_rank(rank))
            started = _start(placement, options.store, seconds, None)
            started.adopted_group = dist.group.WORLD
        session = current_session("init_process_group")
        if ranks:
            return session.group_backend(ranks, name if isinstance(name, str) else None, seconds)
        return session.world_backend(lambda: _stop_engine(session, crashed=False))


def _start(
    placement: Placement, store: dist.Store | None, timeout: float, startup: float | None
) -> Session:
    global _session
    settings = read_settings()
    is_importing_script = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_importing_script and placement.world_size > 1 and placement.local_job is not None:
        # It has its parent's variables, and would wait for peers that have long since started.
        raise MeshError(
            f"a child of rank {placement.rank} called init() while multiprocessing ran the script "
            "again to start it. Put the script's work under `if __name__ == '__main__':`"
        )
    _recovery.await_clearance()
    from mesh._runtime.session import Session  # This loads the extension, and may first compile it.

    if startup is None:
        startup = min(timeout, settings.startup_timeout)
    deadline = StartupDeadline(startup, placement)
    try:
        _session = Session(
            placement, store or open_store(placement, deadline), settings, timeout, deadline
        )
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise MeshError(
            f"rank {placement.rank} has run out of file descriptors; start-up needs about four for "
            "each rank of its host. Raise the limit on open files (ulimit -n)"
        ) from error
    _recovery.on_start(_session)
    # Registered last, so that it runs before the exit handlers of torch.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    return _session


def _stop_engine(session: Session, crashed: bool) -> None:
    global _session, _device
    with _lock:
        if session is not _session or not session.is_own_process():
            return
        _session = _device = None
        dropped = session.stop(crashed)
    if not crashed:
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


def _choose_placement(rank: int | None, world_size: int | None) -> Placement:
    rank, world_size = (None if n is None else operator.index(n) for n in (rank, world_size))
    if dist.is_initialized():
        for name, given, actual in (
            ("rank", rank, dist.get_rank()),
            ("world_size", world_size, dist.get_world_size()),
        ):
            if given not in (None, actual):
                raise ValueError(
                    f"{name}={given} contradicts torch.distributed, which has {actual}"
                )
        return _current_placement()
    try:
        found = read_placement()
    except ValueError:
        if rank is None or world_size is None:
            raise
        found = Placement()
    if rank is None and world_size not in (None, found.world_size, 1):
        raise ValueError(f"world_size={world_size} needs 'rank' too, since no launcher has set it")
    if world_size is None:
        world_size = found.world_size
    if rank is None:
        rank = found.rank if world_size == found.world_size else 0
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} is out of range for world_size={world_size}")
    if (rank, world_size) == (found.rank, found.world_size):
        return found
    same_job = world_size == found.world_size
    return Placement(rank, world_size, None, (found.local_job or own_job()) if same_job else None)


def _current_placement() -> Placement:
    if _session is not None:
        return _session.placement
    if dist.is_initialized():
        return Placement(
            dist.get_rank(), dist.get_world_size(), _launcher_local_rank(dist.get_rank())
        )
    return read_placement()


def _launcher_local_rank(rank: int) -> int | None:
    try:
        found = read_placement()
    except ValueError:
        return None
    return found.local_rank if found.rank == rank and found.world_size > 1 else None


def _default_device(local_rank: int) -> torch.device:
    gpus = _gpu.count()
    return _gpu.device(local_rank % gpus) if gpus else torch.device("cpu")


def _reset_lock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_in_child)
