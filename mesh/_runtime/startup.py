"""The steps from a placement to a session."""

from __future__ import annotations

import errno
import multiprocessing
import os
import time
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from mesh._bootstrap.deadline import StartupDeadline, ended_early, name_ranks
from mesh._bootstrap.offer import Offer
from mesh._bootstrap.placement import Placement, launched_process_key, master_address
from mesh._bootstrap.rendezvous import rendezvous
from mesh._bootstrap.store import NoStore, open_store
from mesh._errors import MeshError, MeshTimeoutError
from mesh._runtime.state import process
from mesh._settings import read_settings

if TYPE_CHECKING:
    from mesh._runtime.session import Session


def start_session(
    placement: Placement, store: dist.Store | None, timeout: float, startup: float | None
) -> Session:
    """`timeout` bounds the session's waits, and `startup` this call's."""
    settings = read_settings()
    refuse_while_importing_script(placement)
    process.await_wind_down()
    if startup is None:
        startup = min(timeout, settings.startup_timeout)
    rank = placement.rank
    try:
        # These load the extension, and may first compile it.
        from mesh._bootstrap.engine import create_engine, join_ring
        from mesh._native import C
        from mesh._runtime.session import Session

        if settings.transport == "ucx":
            C.ucx_version()  # This raises if UCX is missing, before any rank is waited for.
        deadline = StartupDeadline(startup, placement, process.check_cancelled)
        store = store or _find_store(placement, deadline)
        size, key = placement.world_size, own_process_key()
        with rendezvous(store, rank, size, key, settings, deadline) as (generation, bootstrap):
            engine = create_engine(bootstrap, rank, settings)
        try:
            join_ring(engine, generation, rank, size, deadline)
            return Session(engine, bootstrap, generation.store, placement, settings, timeout)
        except BaseException:
            engine.shutdown(0, True)
            raise
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise MeshError(
            f"rank {rank} has run out of file descriptors during start-up. Raise the limit on open "
            "files (ulimit -n)"
        ) from error


def start_session_from(
    offer: Offer, descriptions: list[Any], local_rank: int | None, timeout: float, startup: float
) -> Session:
    """Needs no store, since each process has the descriptions of all their offers, by rank."""
    from mesh._bootstrap.engine import create_engine
    from mesh._runtime.session import Session

    rank, bootstrap = offer.rank_in(descriptions), offer.bootstrap(descriptions)
    assert rank is not None
    placement = Placement(rank, len(descriptions), local_rank)
    engine = create_engine(bootstrap, rank, offer.settings)
    try:
        deadline = time.monotonic() + startup
        while missing := engine.await_neighbours(0.02):
            if gone := engine.gone():
                raise ended_early(gone)
            if time.monotonic() >= deadline:
                raise MeshTimeoutError(
                    f"rank {rank} gave up the new world after {startup:g} s: "
                    f"{name_ranks(missing)} never came"
                )
        return Session(engine, bootstrap, NoStore(), placement, offer.settings, timeout)
    except BaseException:
        engine.shutdown(0, True)
        raise


def own_process_key() -> int | None:
    # An endpoint may have changed the variables from which the key is otherwise made.
    return process.scopes.process_key if process.scopes else launched_process_key()


def refuse_while_importing_script(placement: Placement) -> None:
    is_importing_script = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_importing_script and placement.world_size > 1 and placement.local_job is not None:
        # It has its parent's variables, and would wait for peers that have long since started.
        raise MeshError(
            f"a child of rank {placement.rank} called init() while multiprocessing ran the script "
            "again to start it. Put the script's work under `if __name__ == '__main__':`"
        )


def _find_store(placement: Placement, deadline: StartupDeadline) -> dist.Store:
    if placement.world_size == 1:
        return dist.HashStore()
    # A forked child must neither use its parent's stores nor close them.
    where = placement.local_job or master_address()
    key = (os.getpid(), where, placement.rank, placement.world_size)
    # After a cancelled call, some actors of a mesh may have a store that the others never got, and
    # a restarted rank 0 has a new one. On several hosts the store lives in rank 0's process.
    may_differ = process.scopes is not None and bool(placement.local_job or placement.rank)
    if key not in process.stores or may_differ:
        process.stores[key] = open_store(placement, deadline)
    return process.stores[key]
