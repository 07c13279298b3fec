"""Hands a rank's listeners and peers over to the engine, which makes all connections."""

from __future__ import annotations

from mesh import _gpu
from mesh._bootstrap.deadline import StartupDeadline, ended_early
from mesh._bootstrap.rendezvous import Bootstrap
from mesh._bootstrap.store_exchange import Generation, await_ready, first_failure, post_ready
from mesh._errors import PeerDiedError
from mesh._native import C
from mesh._settings import Settings


def create_engine(bootstrap: Bootstrap, rank: int, settings: Settings) -> C.Engine:
    peers = [
        C.PeerInfo(host, peer.process, peer.socket_name, ip, port, peer.key)
        for peer, host, (ip, port) in zip(
            bootstrap.peers, bootstrap.hosts, bootstrap.tcp_addresses, strict=True
        )
    ]
    gpu_kernel = str(_gpu.kernel_override or _gpu.kernel_file() or "")
    return C.Engine(
        bootstrap.peers[0].generation,
        rank,
        peers,
        [listener.detach() for listener in bootstrap.listeners],
        gpu_kernel,
        settings,
        bootstrap.cores_per_rank < 1,
    )


def join_ring(
    engine: C.Engine, generation: Generation, rank: int, size: int, deadline: StartupDeadline
) -> None:
    """Waits for the two neighbours, from whom this rank would hear of any other rank's death.

    Rank 0 also waits for everybody else, because it may host the store that they still read. A
    rank reports only once it is in the ring. So if one fails, a rank that has not reported ends
    next to rank 0's part of the ring, and rank 0 hears of that.
    """
    try:
        while missing := engine.await_neighbours(deadline.nap()):
            deadline.check(missing)
        if rank == 0:
            await_ready(generation, size, engine.gone, deadline)
        else:
            post_ready(generation, rank)
    except PeerDiedError as error:
        # The rank that is gone may only have given up, because of the one that users need to know.
        if (first := first_failure(generation, error.rank)) not in (error.rank, rank):
            raise ended_early([first]) from None
        raise
