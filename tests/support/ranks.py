"""Real rank processes for tests. They fork, quickly, from a server that has torch loaded."""

import faulthandler
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import cloudpickle
import torch

import mesh as mon
from mesh._launch.environment import JobEnvironment
from support import gpu
from support.system import eventually

_CONTEXT = multiprocessing.get_context("forkserver")


def start_server():
    _CONTEXT.set_forkserver_preload(["support.preload"])
    # The server ignores our sys.path, and says nothing if a preload fails.
    path = os.pathsep.join(str(Path(file).parents[1]) for file in (__file__, mon.__file__))
    with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()


# Thresholds so small that tensors of a few hundred elements reach every algorithm.
TINY = {
    "MESH_TUNING": "ring_bytes=4K,eager_bytes=512,frame_bytes=128,chunk_bytes=448,stage_bytes=512,"
    "slice_bytes=192,direct_bytes=1K,shared_bytes=128,network_bytes=1K,bucket_bytes=256,"
    "gpu_piece_bytes=448,gpu_stage_bytes=1K,gpu_bucket_bytes=256,piggyback_bytes=448,"
    "network_piece_bytes=256"
}
NO_DIRECT_COPY = {"MESH_DIRECT_COPY": "0"}


class RankFailed(AssertionError):
    pass


def _serve(connection, env, with_gpu):
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)  # As a user's DataLoader would find it.
    torch.set_num_threads(1)
    if with_gpu:
        gpu.install()
    torch.manual_seed(int(env["RANK"]))
    faulthandler.register(signal.SIGUSR1)
    warnings.simplefilter("ignore", FutureWarning)
    while True:
        try:
            function, args = cloudpickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            reply = (True, function(int(env["RANK"]), *args))
        except BaseException:
            reply = (False, traceback.format_exc())
        sys.stdout.flush()
        connection.send_bytes(cloudpickle.dumps(reply))


class Ranks:
    """Live ranks that run functions `f(rank, *args)`. `hosts` gives each a pretended host.

    `gpus` names one of the routes of support.gpu.
    """

    def __init__(self, size, env=None, hosts=None, init=True, gpus=None):
        self.size = size
        each = None
        if gpus:
            common, each, hosts = gpu.variables(gpus, size)
            env = common | (env or {})
        self.environment = JobEnvironment(size, env)
        self._connections, self._processes = [], []
        for rank in range(size):
            variables = self.environment.of_rank(rank) | (each[rank] if each else {})
            if hosts:
                variables["MESH_HOST_ID"] = str(hosts[rank])
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, variables, bool(gpus)))
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)
        if init:
            try:
                self.run(lambda rank: mon.init(device="auto" if gpus else None))
            except BaseException:
                self.close()
                raise

    def start(self, function, *args, on=None):
        message = cloudpickle.dumps((function, args))
        for rank in self._chosen(on):
            self._connections[rank].send_bytes(message)

    def is_busy(self, rank, seconds):
        return not self._connections[rank].poll(seconds)

    def results(self, on=None, timeout=45):
        """Fails as soon as any rank does, since the others may be waiting for it."""
        waiting = {self._connections[rank]: rank for rank in self._chosen(on)}
        results = {}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), timeout)
            if not ready:
                for rank in waiting.values():
                    self.signal(rank, signal.SIGUSR1)
                raise RankFailed(f"ranks {sorted(waiting.values())} hang")
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    succeeded, results[rank] = cloudpickle.loads(connection.recv_bytes())
                except EOFError:
                    raise RankFailed(f"rank {rank} ended") from None
                if not succeeded:
                    raise RankFailed(f"on rank {rank}:\n{results[rank]}")
        return [results[rank] for rank in self._chosen(on)]

    def run(self, function, *args, on=None):
        self.start(function, *args, on=on)
        return self.results(on)

    def pid(self, rank):
        return self._processes[rank].pid

    def signal(self, rank, number):
        os.kill(self.pid(rank), number)

    def stop(self, rank):
        """Returns once all the rank's threads have stopped."""
        self.signal(rank, signal.SIGSTOP)
        tasks = Path(f"/proc/{self.pid(rank)}/task")
        eventually(lambda: all(") T " in stat.read_text() for stat in tasks.glob("*/stat")))

    def kill(self, rank):
        self._processes[rank].kill()
        self._processes[rank].join()

    def close(self):
        for rank, connection in enumerate(self._connections):
            self.kill(rank)
            connection.close()
        self.environment.close()

    def _chosen(self, on):
        return range(self.size) if on is None else on


class Pool:
    """Worlds that stay alive between the examples of a property."""

    def __init__(self):
        self._worlds = {}

    def run(self, size, env, hosts, function, *args):
        """In place of the hosts, a route gives the ranks GPUs."""
        key = (size, str(env), str(hosts))
        where = {"gpus" if isinstance(hosts, str) else "hosts": hosts}
        world = self._worlds.pop(key, None) or Ranks(size, env, **where)
        try:
            results = world.run(function, *args)
        except BaseException:
            world.close()
            raise
        self._worlds[key] = world
        return results

    def close(self):
        for world in self._worlds.values():
            world.close()
