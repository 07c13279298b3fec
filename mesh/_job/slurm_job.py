"""A job whose hosts are the nodes of a SLURM allocation.

The batch job only holds the nodes, and the script starts mesh's program on them with srun. So the
secret is in nothing that SLURM stores, and the nodes' errors need no shared file system.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mesh._bootstrap import network, secret, sockets
from mesh._errors import MeshError, MeshTimeoutError
from mesh._job.base import Job
from mesh._job.launcher import Command, host_command
from mesh._launch.process import close_private, keep_from_forks
from mesh.actor._state import state

_STEP = "mesh-hosts"
# This is the batch script. It gives the nodes back if the script's whole host has gone.
_HOLD = (
    'while sleep 120; do steps=$(squeue -h -s -j "$SLURM_JOB_ID" -o %j) || continue; '
    f'case "$steps" in *{_STEP}*) ;; *) exit ;; esac; done'
)
# This submits the job, and cancels it when its input closes, as it does when the script dies.
_SUBMIT = """
trap '' HUP INT TERM PIPE
answer=$(sbatch --parsable "$@") || exit
id=$(echo "$answer" | tail -n 1)
echo "${id%%;*}"
read -r nothing
exec scancel "${id%%;*}"
"""
_LONGEST_POLL_SECONDS = 5.0
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "SUSPENDED")


class SlurmJob(Job):
    """Submits a job with sbatch. Inside an allocation, it uses that allocation's nodes instead."""

    def __init__(
        self,
        meshes: Mapping[str, int],
        python_exe: str | None = None,
        slurm_args: Sequence[str] = (),
        monarch_port: int = 0,
        job_name: str = "mesh",
        ntasks_per_node: int = 1,
        time_limit: str | None = None,
        partition: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        exclusive: bool = True,
        gpus_per_node: int | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
    ) -> None:
        """Each of `slurm_args` is split into words like a line of #SBATCH. No shell sees it."""
        super().__init__(meshes)
        if isinstance(slurm_args, str):
            raise TypeError(f"'slurm_args' must be a list, such as [{slurm_args!r}]")
        self._python = python_exe
        self._gateway_port = monarch_port
        self._start_timeout = job_start_timeout
        self._log_dir = None if log_dir is None else os.path.abspath(log_dir)
        if self._log_dir and "\\" in self._log_dir:
            raise ValueError(f"SLURM cannot write to a path with a backslash: {self._log_dir!r}")
        log = (
            os.path.join(self._log_dir.replace("%", "%%"), "slurm-%j.out")
            if self._log_dir
            else None
        )
        options = {
            "job-name": job_name,
            "nodes": self._count,
            "ntasks-per-node": ntasks_per_node,
            "time": time_limit,
            "partition": partition,
            "output": log or os.devnull,
            "gpus-per-node": gpus_per_node,
            "cpus-per-task": cpus_per_task,
            "mem": mem,
            "account": account,
            "qos": qos,
        }
        self._options = [
            *(f"--{name}={value}" for name, value in options.items() if value is not None),
            *["--exclusive"] * exclusive,
            "--no-kill",  # A lost node takes only its own processes along.
            "--no-requeue",
            *(word for line in slurm_args for word in shlex.split(line)),
        ]

    def _make_launcher(self) -> _SlurmLauncher:
        if self._log_dir is not None:
            os.makedirs(self._log_dir, exist_ok=True)
        return _SlurmLauncher(self._count, self._options, self._python, self._start_timeout)


class _SlurmLauncher:
    def __init__(
        self, count: int, options: list[str], python: str | None, timeout: float | None
    ) -> None:
        self._count = count
        self._options = options
        self._python = python
        self._timeout = timeout
        self._env = {name: value for name, value in os.environ.items() if name != secret.VARIABLE}
        # That is the script's own address, and would be wrong on every node.
        self._env.pop("MESH_ADDRESS", None)
        self._choice = network.configured_address(state.settings.address)
        self._id = self._env.get("SLURM_JOB_ID", "")
        self._submitter: tuple[subprocess.Popen[str], int] | None = None
        self._srun: Command | None = None
        self._reason = "sbatch to answer"
        self._began = self._next_poll = time.monotonic()

    def listen_at(self) -> str:
        return ""

    def start(self, port: int, key: str) -> None:
        self._port, self._key = port, key
        if self._id:
            nodes = int(self._env.get("SLURM_JOB_NUM_NODES", self._count))
            if nodes < self._count:
                raise MeshError(
                    f"the job needs {self._count} hosts, but this allocation has {nodes}. Unset "
                    "SLURM_JOB_ID to submit another"
                )
            return self._run_step()
        theirs, ours = os.pipe()
        try:
            submitter = subprocess.Popen(
                ["sh", "-c", _SUBMIT, "sh", *self._options, f"--wrap={_HOLD}"],
                env=self._env,
                stdin=theirs,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        self._submitter = (submitter, keep_from_forks(ours))

    def check(self) -> str | None:
        if self._srun is None and (self._id or self._read_id()):
            self._poll_queue()
        if self._srun is not None:
            self._srun.require_running()
            # srun leaves the other nodes running if one fails, since a job outlives a lost host.
            if "srun: error:" in (output := self._srun.output):
                raise MeshError(f"srun could not start mesh on every node:\n{output}")
            return None
        if self._timeout is not None and time.monotonic() > self._began + self._timeout:
            raise MeshTimeoutError(
                f"gave up after {self._timeout:g} s of waiting for {self._reason}"
            )
        return self._reason

    def close(self) -> None:
        if self._srun is not None:
            self._srun.close(patience=2)
        if self._submitter is not None:
            submitter, pipe = self._submitter
            close_private(pipe)
            with suppress(subprocess.TimeoutExpired):  # It goes on trying by itself.
                submitter.communicate(timeout=10)

    def _read_id(self) -> bool:
        assert self._submitter is not None
        submitter = self._submitter[0]
        assert submitter.stdout is not None and submitter.stderr is not None
        if not sockets.wait_readable(submitter.stdout.fileno(), 0):
            return False
        self._id = submitter.stdout.readline().strip()
        if not self._id:
            raise MeshError(f"SLURM has refused the job:\n{submitter.stderr.read().strip()}")
        return True

    def _poll_queue(self) -> None:
        if (now := time.monotonic()) < self._next_poll:
            return
        self._next_poll = now + min(_LONGEST_POLL_SECONDS, (now - self._began) / 10)
        command = ["squeue", "--noheader", "--states=all", f"--jobs={self._id}", "--format=%T %r"]
        answer = subprocess.run(command, env=self._env, capture_output=True, text=True)
        status, _, why = answer.stdout.strip().partition(" ")
        if status == "RUNNING":
            self._run_step()
        elif status in _WAITING:
            self._reason = f"SLURM's job {self._id}, which is {status.lower()}"
            self._reason += "" if why == "None" else f": {why}"
        elif status or "Invalid job id" in answer.stderr:
            raise MeshError(f"SLURM's job {self._id} ended before it had started: {status} {why}")
        else:
            self._reason = f"squeue to answer: {answer.stderr.strip()}"

    def _run_step(self) -> None:
        address = network.without_scope(self._choice.address) if self._choice else None
        command = [
            "srun",
            f"--jobid={self._id}",
            f"--job-name={_STEP}",
            f"--nodes={self._count}",
            f"--ntasks={self._count}",
            "--ntasks-per-node=1",
            *("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--input=none"),
            *host_command(
                address or "$SLURM_LAUNCH_NODE_IPADDR", self._port, "$SLURM_PROCID", self._python
            ),
        ]
        self._srun = Command("srun", command, self._env | {secret.VARIABLE: self._key})
