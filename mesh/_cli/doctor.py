"""`mesh doctor`: what is installed, which route each transfer takes, and whether it works."""

from __future__ import annotations

import importlib
import platform
import re
from collections.abc import Callable
from typing import Any

import torch

import mesh
from mesh import _gpu, _portable
from mesh._bench.report import format_size
from mesh._bootstrap import network, secret
from mesh._bootstrap.cores import usable_cores
from mesh._bootstrap.interfaces import list_interfaces
from mesh._bootstrap.placement import master_host
from mesh._build import ensure_built
from mesh._runtime.world import current_session
from mesh._settings import read_settings


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="show the build and the routes, and test two ranks")
    parser.set_defaults(execute=lambda arguments: _execute())


def _execute() -> int:
    _show("mesh", mesh.__version__)
    _show("torch", torch.__version__)
    _show("Python", platform.python_version())
    _show("system", platform.platform())
    if not _portable.is_linux():
        raise _portable.refusal("everything else")
    try:
        settings = read_settings()
    except ValueError as error:
        raise mesh.MeshError(str(error)) from None
    native = importlib.import_module("mesh._native").C
    _show("extension", ensure_built())
    _show("usable cores", usable_cores())
    _show("vector instructions", native.simd())
    between_hosts = _describe_ucx(native) if settings.transport == "ucx" else "TCP"
    _show("address for other hosts", _describe_address(settings.address))
    no_secret = "not set: whoever reaches a job on several hosts can join it"
    _show("MESH_SECRET", "set" if secret.is_set() else no_secret)

    _show(
        "GPUs",
        f"{_gpu.count()} (torch is built for CUDA {torch.version.cuda})"
        if torch.version.cuda
        else "none: this torch has no CUDA",
    )
    (direct, correct, on_gpu), (_, also_correct, _) = mesh.spawn(_self_test, nprocs=2)
    for name, value in on_gpu.items():
        _show(name, value)
    why_not = "the system forbids them" if settings.direct_copy else "MESH_DIRECT_COPY=0"
    _show("process_vm_readv, _writev", "in use" if direct else f"not in use: {why_not}")
    bounced = format_size(settings.tuning.ring_bytes // 2)  # As in csrc/transport/bounce_buffers.h.
    staged = "staged in shared memory"
    print("\nroutes")
    _show(f"messages up to {bounced}", f"{staged}, while there is room")
    larger = "one direct copy" if direct else "a shared-memory ring, pipelined (slower)"
    if direct and importlib.import_module("mesh._native").C.is_amd():
        larger = "a shared-memory ring; one direct copy for isend, or from huge pages"
    _show("larger messages", larger)
    _show("reductions", staged)
    _show(
        "other collectives",
        f"{staged}; large blocks of a pair or a scatter go as messages do" if direct else staged,
    )
    _show("tensors from mesh.empty", "read and reduced in place")
    _show("between hosts", between_hosts)
    _show("weights and RDMABuffer", f"shared memory on this host, and {between_hosts} to others")
    if _gpu.count():
        stored = "CUDA IPC" if settings.cuda_ipc else "host memory (MESH_CUDA_IPC=0)"
        _show("GPU weights", f"{stored} on this host, and host memory between hosts")
        local = (
            "CUDA IPC (NCCL without peer access)" if settings.cuda_ipc else "NCCL (MESH_CUDA_IPC=0)"
        )
        _show("GPU messages", f"{local} on this host, and NCCL between hosts")
        _show("GPU collectives", "NCCL; CUDA IPC where ranks share a GPU")
    passed = correct and also_correct
    print(f"\ntwo-rank self-test: {'passed' if passed else 'FAILED: see above'}")
    return 0 if passed else 1


def _describe_ucx(native: Any) -> str:
    version = ".".join(map(str, native.ucx_version()))
    devices = re.findall(r"^#\s+resource .* (\S+/\S+)$", native.describe_ucx(), re.MULTILINE)
    return f"UCX {version}, over {', '.join(devices)}"


def _describe_address(mesh_address: str) -> str:
    try:
        if choice := network.configured_address(mesh_address):
            network.listen(choice).close()
    except mesh.MeshError as error:
        return f"NONE: {error}"
    if choice := choice or network.address_towards([master_host()]):
        interface = network.interface_of(choice.address)
        return f"{choice.address}{f' on {interface}' if interface else ''}, from {choice.reason}"
    known = ", ".join(f"{i.addresses[0]} on {i.name}" for i in list_interfaces())
    return f"that of the route to MASTER_ADDR, or to the other hosts; this host has {known}"


def _self_test(rank: int) -> tuple[bool, bool, dict[str, str]]:
    """Whether copies are direct, whether every route gave the right data, and the GPU's report."""
    mesh.init(timeout=120)
    session = current_session("doctor")
    correct = _exchange(rank, torch.empty) & _exchange(rank, mesh.empty)
    report: dict[str, str] = {} if correct else {"CPU tensors": "WRONG DATA ARRIVED"}
    if _gpu.count():
        device = mesh.get_device()
        if device.type == "cuda":
            report["first GPU"] = torch.cuda.get_device_name(device)
        try:
            version = importlib.import_module("mesh._native").C.nccl_version()
            report["NCCL"] = f"{version // 10000}.{version // 100 % 100}.{version % 100}"
        except mesh.MeshError as error:
            report["NCCL"] = str(error)
        try:
            if not _exchange(rank, lambda count: torch.empty(count, device=device)):
                raise mesh.MeshError("wrong data arrived")
            fused = session.engine.has_fused_kernel
            report["GPU reductions"] = (
                "the fused kernel"
                if fused
                else "torch's operations (slower): no nvcc built the kernel"
            )
            report["GPU self-test"] = (
                f"passed, with collectives over {session.world.gpu_route} "
                f"and messages over {session.engine.gpu_message_route(1 - rank)}"
            )
        except mesh.MeshError as error:
            correct, report["GPU self-test"] = False, f"FAILED: {error}"
    return session.engine.copies_directly(1 - rank), correct, report


def _exchange(rank: int, empty: Callable[[int], torch.Tensor]) -> bool:
    correct = True
    for count in (1, 1 << 20):
        own, received = empty(count).fill_(rank + 1), empty(count)
        mesh.sendrecv(own, 1 - rank, received, 1 - rank)
        mesh.all_reduce(own)
        correct &= bool(received.eq(2 - rank).all() and own.eq(3).all())
    return correct


def _show(name: str, value: object) -> None:
    print(f"{name:<28}{value}", flush=True)
