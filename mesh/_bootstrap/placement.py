"""This process's place in its job, as its launcher's variables tell it."""

from __future__ import annotations

import hashlib
import os
import re
import signal
import socket
import struct
import sys
import zlib
from dataclasses import dataclass

from mesh._bootstrap.pals import read_application
from mesh._bootstrap.procfs import read_process, was_started_with

JOB_VARIABLE = "MESH_JOB_ID"  # Set by mesh's own launcher.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # The batch script and salloc's shell, which are not ranks.


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = 0
    # Where all ranks are on this host: a name that they share with no other job.
    local_job: str | None = None


def read_placement() -> Placement:
    if _is_set("RANK") and _is_set("WORLD_SIZE"):
        return _from_torchrun()
    placement = _from_open_mpi() or _from_pals() or _from_mpich() or _from_slurm()
    if placement is not None:
        # Job scripts often export one of torchrun's variables by hand.
        for name, actual in (("RANK", placement.rank), ("WORLD_SIZE", placement.world_size)):
            if _number(name) not in (None, actual):
                raise ValueError(
                    f"{name}={_text(name)} contradicts the launcher, which says {actual}"
                )
        return placement
    if _is_set("WORLD_SIZE") and _is_set("LOCAL_RANK") and _is_set("NODE_RANK"):
        return _from_lightning()
    for present, missing, harmless in (("RANK", "WORLD_SIZE", 0), ("WORLD_SIZE", "RANK", 1)):
        if _number(present) not in (None, harmless):
            raise ValueError(f"{present} is set but {missing} is not; set both, or use `mesh run`")
    return Placement()


def master_host() -> str:
    """This is empty if neither MASTER_ADDR nor the launcher names rank 0's host."""
    return _text("MASTER_ADDR") or _first_host_and_job()[0]


def master_address() -> tuple[str, int]:
    """Where the ranks of several hosts meet."""
    host, port = master_host(), _number("MASTER_PORT")
    if port is None and (job := _first_host_and_job()[1]):
        port = 20000 + zlib.crc32(job.encode()) % 10000
    if not host:
        raise ValueError(
            "MASTER_ADDR is not set: set it, on every rank, to the host name of rank 0"
        )
    if port is None:
        raise ValueError("MASTER_PORT is not set: set it, on every rank, to a free port of rank 0")
    if not 0 < port < 65536:
        raise ValueError(f"MASTER_PORT={port} is no port: it must be between 1 and 65535")
    return host, port


def end_marker(job: str, rank: int | None = None) -> str:
    """The socket that mesh's launcher opens when this rank, or by default any rank, has ended."""
    name = f"mesh-ended-{hashlib.sha256(job.encode()).hexdigest()[:32]}"
    return name if rank is None else f"{name}-{rank}"


def process_key(job: str, rank: int) -> int:
    """A 64-bit name for the process that the launcher of this job started as this rank."""
    return int.from_bytes(hashlib.sha256(f"{job}/{rank}".encode()).digest()[:8], "little")


def launched_process_key() -> int | None:
    """This process's key, if mesh's launcher started it. init() may give it another rank."""
    job, rank = own_job(), _text("RANK")
    return process_key(job, int(rank)) if job is not None and rank.isdecimal() else None


def own_job() -> str | None:
    # The port tells this job from one that a rank of it started by other means.
    return f"{_text(JOB_VARIABLE)}:{_text('MASTER_PORT')}" if _is_set(JOB_VARIABLE) else None


def slurm_step() -> str:
    """A name for the job, if this process is a task of srun and has no other launcher."""
    is_task = _is_set("SLURM_PROCID") and not _is_set("TORCHELASTIC_RUN_ID")
    return _slurm_job() if is_task and _is_set(_first_set("SLURM_STEP_ID", "SLURM_STEPID")) else ""


def own_local_job() -> str | None:
    """As own_job(), but only if the job has no other hosts."""
    return own_job() if _text("GROUP_WORLD_SIZE") in ("", "1") else None


def job_with_end_markers(placement: Placement) -> str | None:
    """The job of mesh's launcher, if its end markers are about the ranks of this world."""
    if placement.local_job is not None:
        return own_job() if placement.local_job == own_job() else None
    launched = (_text("RANK"), _text("WORLD_SIZE"))
    is_same_world = launched == (str(placement.rank), str(placement.world_size))
    return own_job() if is_same_world and own_local_job() is None else None


def _from_torchrun() -> Placement:
    rank, size = _rank_and_size("RANK", "WORLD_SIZE")
    return Placement(
        rank, size, _local_rank("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"), own_local_job()
    )


def _from_lightning() -> Placement:
    local_rank, size = _rank_and_size("LOCAL_RANK", "WORLD_SIZE")
    if _number("NODE_RANK") != 0:
        raise ValueError(
            "NODE_RANK is set but RANK is not; start several hosts with torchrun or srun"
        )
    return Placement(local_rank, size, local_rank)


def _from_open_mpi() -> Placement | None:
    prefix = "OMPI_COMM_WORLD_"
    if not _is_set(prefix + "RANK"):
        return None
    rank, size = _rank_and_size(prefix + "RANK", prefix + "SIZE")
    local_rank = _local_rank(prefix + "LOCAL_RANK", prefix + "LOCAL_SIZE", prefix + "SIZE")
    one_host = _is_one_host(prefix + "LOCAL_SIZE", size)
    return Placement(rank, size, local_rank, (_open_mpi_job() or _parent()) if one_host else None)


def _from_pals() -> Placement | None:
    if not _under_pals():
        return None
    application = read_application()
    rank = _number("PALS_RANKID") or 0
    size_name = _first_set("PMI_SIZE", "WORLD_SIZE")
    if application and rank < application.world_size:
        size, one_host = application.world_size, application.hosts == 1
    elif _is_set(size_name):
        size = _rank_and_size("PALS_RANKID", size_name)[1]
        one_host = _is_one_host(_first_set("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"), size)
    else:
        raise ValueError(
            "PALS_RANKID is set, but the file in PALS_APINFO does not give the number of ranks; "
            "set WORLD_SIZE"
        )
    local_rank = _number(_first_set("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"))
    return Placement(rank, size, local_rank, (_pals_job() or _parent()) if one_host else None)


def _from_mpich() -> Placement | None:
    if not _under_mpich():
        return None
    rank, size = _rank_and_size("PMI_RANK", "PMI_SIZE")
    local_rank = _local_rank("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_SIZE")
    return Placement(
        rank, size, local_rank, _hydra_job() if _is_one_host("MPI_LOCALNRANKS", size) else None
    )


def _from_slurm() -> Placement | None:
    if not _in_slurm_step():
        return None
    size_name = _first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    rank, size = _rank_and_size("SLURM_PROCID", size_name)
    hosts = _number(_first_set("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"))
    one_host = hosts == 1 or (hosts is None and not _is_set("MASTER_ADDR"))
    local_rank = _local_rank("SLURM_LOCALID", size_name, size_name)
    return Placement(rank, size, local_rank, (_slurm_job() or _parent()) if one_host else None)


def _under_pals() -> bool:
    # srun can set the variables of PALS and of PMI too, but says more in its own.
    return _is_set("PALS_RANKID") and not _in_slurm_step()


def _under_mpich() -> bool:
    return _is_set("PMI_RANK") and (_is_set("MPI_LOCALNRANKS") or not _in_slurm_step())


def _in_slurm_step() -> bool:
    if not _is_set("SLURM_PROCID") or _in_interactive_shell():
        return False
    step = _number(_first_set("SLURM_STEP_ID", "SLURM_STEPID"), smallest=-10)
    return _number("SLURM_PROCID") != 0 if step is None else 0 <= step < _SLURM_SPECIAL_STEPS


def _in_interactive_shell() -> bool:
    """Whether this process was started by hand, from the shell of `srun --pty`.

    The steps that such a shell starts inherit SLURM_PTY_PORT, so that variable cannot tell. But
    only the shell's own step gives a task a terminal, and only its first task.
    """
    if not _is_set("SLURM_PTY_PORT") or _number("SLURM_PROCID") != 0:
        return False
    if _number(_first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")) in (None, 1):
        return True
    pid = _number("SLURM_TASK_PID")
    if pid and was_started_with(pid, "SLURM_TASK_PID", str(pid)) and (task := read_process(pid)):
        # A shell with job control ignores SIGTTOU. The tasks of `srun --pty python train.py` do
        # not, and are ranks.
        return task.has_terminal and (task.ignores(signal.SIGTTOU) or hasattr(sys, "ps1"))
    # A container hides the task, but passes its terminal on.
    own = read_process(os.getpid())
    return os.isatty(0) or (own is not None and own.has_terminal)


def _is_one_host(local_size_name: str, size: int) -> bool:
    local_size = _number(local_size_name)
    return local_size == size or (local_size is None and not _is_set("MASTER_ADDR"))


def _first_host_and_job() -> tuple[str, str]:
    """Rank 0's host and a name for the job, each empty if the launcher does not give it."""
    allocation = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if _under_pals():
        application = read_application()
        return application.first_host if application else "", _pals_job()
    if _is_set("OMPI_COMM_WORLD_RANK") or _under_mpich():
        # mpirun starts its daemons on the other hosts with srun. Their ranks inherit the variables
        # of that step, and those of the first host do not, so only the allocation is common to all.
        return _first_slurm_host(*allocation), _open_mpi_job() or _slurm_allocation()
    return _first_slurm_host("SLURM_STEP_NODELIST", *allocation), _slurm_job() or _open_mpi_job()


def _slurm_allocation() -> str:
    job = _text(_first_set("SLURM_JOB_ID", "SLURM_JOBID"))
    return job and f"slurm:{job}"


def _slurm_job() -> str:
    job = _slurm_allocation()
    return job and f"{job}.{_text(_first_set('SLURM_STEP_ID', 'SLURM_STEPID'))}"


def _pals_job() -> str:
    return _text("PALS_APID") and f"pals:{_text('PALS_APID')}"


def _open_mpi_job() -> str:
    return _text(_first_set("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"))


def _hydra_job() -> str:
    """MPICH names no job, but each rank has a socket to the one process that started them all."""
    try:
        with socket.fromfd(_number("PMI_FD") or -1, socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
            credentials = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return f"pid:{struct.unpack('3i', credentials)[0]}"
    except OSError:
        return _parent()


def _parent() -> str:
    return f"pid:{os.getppid()}"


def _first_slurm_host(*variables: str) -> str:
    """The first of a list such as "gpu[03-05,09],cpu1"."""
    hosts = _text(_first_set(*variables))
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(rank_name), _number(size_name, smallest=1)
    if rank is None or size is None:
        raise ValueError(f"{rank_name} is set but {size_name} is not")
    if rank >= size:
        raise ValueError(f"{rank_name}={rank} contradicts {size_name}={size}: ranks count from 0")
    return rank, size


def _local_rank(name: str, local_size_name: str, size_name: str) -> int | None:
    if (_number(local_size_name) or 0) > (_number(size_name) or 0):
        raise ValueError(
            f"{local_size_name}={_text(local_size_name)} contradicts {size_name}={_text(size_name)}"
        )
    return (
        _rank_and_size(name, _first_set(local_size_name, size_name))[0] if _is_set(name) else None
    )


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_set(name: str) -> bool:
    return bool(_text(name))


def _first_set(*names: str) -> str:
    return next(filter(_is_set, names), names[-1])


def _number(name: str, smallest: int = 0) -> int | None:
    text = _text(name)
    if not text:
        return None
    if not re.fullmatch(r"[-+]?[0-9]+", text) or int(text) < smallest:
        raise ValueError(f"{name} must be a whole number of at least {smallest}, not {text!r}")
    return int(text)
