"""A job whose hosts are nodes of a Ray cluster. Ray places and watches one task on each."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from mesh._bootstrap import network, secret
from mesh._errors import MeshError
from mesh._job.base import Job
from mesh._job.launcher import Command, host_command
from mesh.actor._state import state

_POLL_SECONDS = 0.1
_PASSED_ON = ("MESH_", "UCX_", "NCCL_", "GLOO_")
_OF_THIS_HOST = ("MESH_ADDRESS", "MESH_HOST_ID", "MESH_JOB_ID")


class RayJob(Job):
    """Reserves its hosts with a placement group, on the cluster that ray.init() has joined."""

    def __init__(
        self,
        meshes: Mapping[str, int],
        cpus_per_host: float = 1,
        gpus_per_host: float = 0,
        resources: Mapping[str, float] | None = None,
    ) -> None:
        """Each host is a node of its own, on which this much is reserved."""
        super().__init__(meshes)
        amounts = {"CPU": cpus_per_host, "GPU": gpus_per_host, **(resources or {})}
        self._bundle = {name: amount for name, amount in amounts.items() if amount}

    def _make_launcher(self) -> _RayLauncher:
        try:
            ray = importlib.import_module("ray")
        except ImportError as error:
            raise MeshError("RayJob needs Ray: pip install 'mesh-comm[ray]'") from error
        if not ray.is_initialized():
            raise MeshError("RayJob needs a cluster: call ray.init() before state()")
        return _RayLauncher(ray, self._count, self._bundle)


class _RayLauncher:
    def __init__(self, ray: Any, count: int, bundle: dict[str, float]) -> None:
        self._ray = ray
        self._count = count
        self._bundle = bundle
        choice = network.configured_address(state.settings.address)
        self._address: str = choice.address if choice else ray.util.get_node_ip_address()
        self._group: Any = None
        self._tasks: list[Any] = []

    def listen_at(self) -> str:
        return self._address

    def start(self, port: int, key: str) -> None:
        ray, others = self._ray, dict(self._bundle)
        needs = {"num_cpus": others.pop("CPU", 0), "num_gpus": others.pop("GPU", 0)}
        env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_PASSED_ON) and name not in _OF_THIS_HOST
        }
        env[secret.VARIABLE] = key
        self._group = ray.util.placement_group([self._bundle] * self._count, "STRICT_SPREAD")
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        task = ray.remote(max_retries=0, resources=others, **needs)(_run_host)
        self._tasks = [
            task.options(scheduling_strategy=strategy(self._group, number)).remote(
                network.without_scope(self._address), port, number, env
            )
            for number in range(self._count)
        ]

    def check(self) -> str | None:
        ray = self._ray
        for ended in ray.wait(self._tasks, timeout=0)[0]:
            try:
                ray.get(ended)
            except ray.exceptions.RayError as error:
                raise MeshError(
                    f"Ray could not run host {self._tasks.index(ended)}: {error}"
                ) from None
        table = ray.util.placement_group_table(self._group)
        if table["state"] == "CREATED":
            return None
        nodes = sum(node["Alive"] for node in ray.nodes())
        why = table.get("stats", {}).get("scheduling_state", table["state"]).lower()
        return (
            f"Ray to find {self._count} nodes with {self._bundle} free on each; the cluster has "
            f"{nodes} node(s), and the placement group's state is {why}"
        )

    def close(self) -> None:
        if self._group is not None and self._ray.is_initialized():
            with suppress(Exception):  # Ray also frees the group when the script ends.
                self._ray.util.remove_placement_group(self._group)


def _run_host(address: str, port: int, number: int, env: dict[str, str]) -> None:
    """This is the task. Its child ends with it."""
    command = host_command(address, port, number)
    with closing(Command(f"the program of host {number}", command, os.environ | env)) as host:
        while (status := host.poll()) is None:
            time.sleep(_POLL_SECONDS)
        if status != 0:
            host.require_running()
