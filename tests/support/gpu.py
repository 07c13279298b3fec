"""The GPU of the tests: the real one under `make test-gpu`, and else the simulated one."""

import ctypes
import functools
import os
import sysconfig
import types

import pytest
import torch

import mesh as mon
from mesh import _build, _gpu

REAL = os.environ.get("MESH_TEST_GPU") == "real"
TYPE = "cuda" if REAL else "simgpu"
FOLDER = _build.cache_folder() / f"simulation-{torch.__version__}"
LIBRARIES = FOLDER / "tests" / "simulation"

# A CUDA build of torch has loaded the real NCCL, under the name that the simulated one would take.
available = pytest.mark.skipif(
    not REAL and torch.version.cuda is not None, reason="the simulation needs a CPU build of torch"
)
simulated_only = pytest.mark.skipif(REAL, reason="it needs the simulation's switches")
real_only = pytest.mark.skipif(not REAL, reason="it needs a real GPU: make test-gpu")


def build():
    if not REAL and torch.version.cuda is None:
        with _build._build_lock(FOLDER):
            _build.make(
                FOLDER,
                "simulation",
                MESH_SIMULATION="ON",
                MESH_TORCH_DIR=_build.torch_folder(),
                MESH_PYTHON_INCLUDE=sysconfig.get_path("include"),
            )


@functools.cache
def library(name):
    return ctypes.CDLL(str(LIBRARIES / name))


@functools.cache
def install():
    """Gives this process its GPU."""
    from mesh._native import C

    if REAL:
        return
    library("libcuda.so.1")
    if not os.environ.get("SIM_NO_NCCL"):
        library("libnccl.so.2")
    device = library("libtorch_device.so")
    device.sim_current_stream.restype = ctypes.c_void_p
    module = types.ModuleType(TYPE)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: len(os.environ.get("SIM_GPUS", "0").split(",")),
        current_device=device.sim_current_device,
        set_device=lambda place: device.sim_set_device(getattr(place, "index", place)),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    torch.utils.rename_privateuse1_backend(TYPE)
    torch._register_device_module(TYPE, module)
    torch.distributed.Backend.backend_capability["mesh"].append(TYPE)
    C.set_gpu_type(TYPE)
    _gpu.device_type = TYPE
    # The simulated driver runs the kernel's source, and only checks that the file exists.
    _gpu.kernel_override = os.environ.get("SIM_KERNEL", __file__) or None


def counter(name, of="libcuda.so.1"):
    return ctypes.c_long.in_dll(library(of), f"sim_{name}").value


def take_calls():
    """How often each function of CUDA and NCCL has been called since the last time."""
    take = library("libcuda.so.1").sim_take_calls
    take.restype = ctypes.c_char_p
    pairs = (entry.split("=") for entry in take().decode().split())
    return {name.removesuffix("_v2"): int(count) for name, count in pairs}


def capture(body):
    """Captures what `body` enqueues in a CUDA graph, and returns a function that replays it."""
    torch.accelerator.synchronize()
    if REAL:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            body()
        return graph.replay
    driver, device = library("libcuda.so.1"), library("libtorch_device.so")
    driver.sim_end_capture.restype = ctypes.c_void_p

    def here():
        return device.sim_current_device(), ctypes.c_void_p(device.sim_current_stream())

    with torch.Stream(_gpu.device(device.sim_current_device())):
        driver.sim_begin_capture(*here())
        try:
            body()
        finally:
            graph = ctypes.c_void_p(driver.sim_end_capture(here()[1]))
    return lambda: driver.sim_replay(*here(), graph)


def sleep(seconds):
    """Keeps the current stream busy."""
    if REAL:
        torch.cuda._sleep(int(seconds * 1.5e9))
    else:
        library("libtorch_device.so").sim_sleep(ctypes.c_double(seconds))


def current_stream():
    return torch.accelerator.current_stream()


def routes():
    """On a single real GPU, "distinct" would only repeat "hosts"."""
    return (
        ["shared", "hosts"]
        if REAL and torch.cuda.device_count() < 2
        else ["shared", "distinct", "hosts"]
    )


def nccl_routes():
    return [route for route in routes() if route != "shared"]


def filled(value, count=200):
    """With the tests' small thresholds, this is two pieces of a message, and one round."""
    return torch.full((count,), float(value), device=mon.get_device())


def warm_up(rank):
    """Sets up both routes of a pair."""
    mon.all_reduce(filled(0))
    torch.accelerator.synchronize()  # With MESH_AGREE=0, nothing else would order these two.
    mon.sendrecv(filled(0), 1 - rank, filled(0), 1 - rank)
    torch.accelerator.synchronize()
    mon.barrier()


def variables(route, size):
    """For a world on this route: the variables of all ranks, those of each, and their hosts."""
    own_hosts = [{"NCCL_HOSTID": str(rank)} for rank in range(size)]
    over_loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    if route == "shared":
        return {"CUDA_VISIBLE_DEVICES": "0"}, None, None
    if route == "unfused":
        return {"CUDA_VISIBLE_DEVICES": "0", "SIM_KERNEL": "", "MESH_NVCC": "none"}, None, None
    if route == "hosts":
        return over_loopback, own_hosts, list(range(size))
    assert route == "distinct"
    if REAL and torch.cuda.device_count() < size:
        return over_loopback, own_hosts, None  # NCCL takes them for different GPUs.
    return {"SIM_GPUS": ",".join(map(str, range(size)))}, None, None
