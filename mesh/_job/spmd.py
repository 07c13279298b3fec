"""Runs programs that were written for torchrun in the processes of a mesh."""

from __future__ import annotations

import os
import runpy
import sys

from mesh._bootstrap.placement import JOB_VARIABLE
from mesh._launch.environment import reserve_port
from mesh.actor import Actor, ActorMesh, ProcMesh, current_rank, endpoint
from mesh.actor._state import state


class SPMDActor(Actor):
    """Gives each process torchrun's variables for the mesh, or the slice, that it is spawned on.

    The last dimension counts the ranks of a host.
    """

    def __init__(self) -> None:
        point = current_rank()
        self.rank, self.world_size = point.rank, point.size()
        self.local_world_size = self.nproc_per_node = [1, *point.sizes.values()][-1]
        self.group_rank, self.local_rank = divmod(self.rank, self.local_world_size)
        self.group_world_size = self.world_size // self.local_world_size

    @endpoint
    def get_host_port(self, use_ipaddr: object = None) -> tuple[str, int]:
        """An address at which the other hosts reach this one, and a port that is free there."""
        self._reservation = reserve_port()
        gateway = state.gateways.get(state.host)
        return gateway.ip if gateway else "127.0.0.1", self._reservation.getsockname()[1]

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        """Sets torchrun's variables in this actor's process."""
        variables = {
            "MASTER_ADDR": master_addr,
            "MASTER_PORT": master_port,
            "RANK": self.rank,
            "ROLE_RANK": self.rank,
            "WORLD_SIZE": self.world_size,
            "ROLE_WORLD_SIZE": self.world_size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "GROUP_RANK": self.group_rank,
            "GROUP_WORLD_SIZE": self.group_world_size,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})
        # These ranks need not be those of the launcher, so mesh must meet at that address too.
        os.environ.pop(JOB_VARIABLE, None)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: list[str]) -> bool:
        """Runs `[script, *arguments]` or `["-m", module, *arguments]` as the main program."""
        if isinstance(script_args, str):
            raise TypeError(f"'script_args' must be a list, such as [{script_args!r}]")
        is_module = script_args[:1] == ["-m"]
        if len(script_args) <= is_module:
            raise ValueError("'script_args' must name a script, or a module after -m")
        self.setup_env(master_addr, master_port)
        sys.argv = list(script_args[is_module:])
        try:
            if is_module:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as end:
            if end.code not in (None, 0):
                raise RuntimeError(f"{sys.argv[0]} exited with {end.code!r}") from end
        return True


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: object = None,
) -> None:
    """Sets torchrun's variables in these processes, which a slice then has as its own world."""
    actors = _spawn(proc_mesh, master_addr, master_port)
    if master_addr is None:
        master_addr, master_port = actors.slice(**_first(proc_mesh)).get_host_port.call_one().get()
    actors.setup_env.call(master_addr, master_port).get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: object = None,
) -> None:
    """As setup_torch_elastic_env(), for a coroutine."""
    actors = _spawn(proc_mesh, master_addr, master_port)
    if master_addr is None:
        master_addr, master_port = await actors.slice(**_first(proc_mesh)).get_host_port.call_one()
    await actors.setup_env.call(master_addr, master_port)


def _spawn(procs: ProcMesh, master_addr: str | None, master_port: int | None) -> ActorMesh:
    if (master_addr is None) != (master_port is None):
        raise ValueError("give both 'master_addr' and 'master_port', or neither")
    return procs.spawn("spmd", SPMDActor)


def _first(procs: ProcMesh) -> dict[str, int]:
    return dict.fromkeys(procs.sizes, 0)
