"""Two ranks on GPUs, beside a device copy, Gloo, torch's NCCL backend and CuPy's NCCL binding.

Run with `make bench-gpu`. On a single GPU the NCCL ranks pretend to be on different hosts, and talk
over loopback: there the host's cost per call counts, and the time of the transfer does not.
"""

import os
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mesh as mon
from mesh._bench.report import format_size
from mesh._runtime.world import current_session

ROUNDS = 7
SIZES = [4, 1 << 20, 16 << 20, 256 << 20]


def compare(title, steps, repeats, enqueue_only=False):
    """Prints, and returns, the median seconds of each step on the slower rank."""
    rounds = {name: [] for name in steps}
    for _ in range(ROUNDS + 1):
        for name, step in steps.items():
            torch.accelerator.synchronize()
            mon.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            if not enqueue_only:
                torch.accelerator.synchronize()
            seconds = np.array((time.perf_counter() - start) / repeats)
            mon.all_reduce(seconds, "max")
            rounds[name].append(float(seconds))
    medians = {}
    for name, seconds in rounds.items():
        low, medians[name], high = np.percentile(seconds[1:], [25, 50, 75])  # One warms up.
        spread = (high - low) / 2 / medians[name]
        show(f"| {title} | {name} | {medians[name] * 1e6:,.1f} ±{spread:.0%} |")
    return medians


def show(text):
    if mon.get_rank() == 0:
        print(text, flush=True)


def filled(size, value):
    return torch.full((size // 4,), float(value), device=mon.get_device())


def check_sum(all_reduce, size):
    all_reduce(data := filled(size, mon.get_rank() + 1))
    assert data.eq(3).all()


def round_trip(send, receive):
    for step in (send, receive) if mon.get_rank() == 0 else (receive, send):
        step()


def measure_size(size, gloo):
    rank, repeats = mon.get_rank(), 3 if size > 16 << 20 else 20
    other, source, target = 1 - rank, filled(size, rank + 1), filled(size, 0)
    on_host = torch.empty_like(target, device="cpu")

    def by_mesh():
        round_trip(lambda: mon.send(source, other), lambda: mon.recv(target, other))

    def by_gloo():
        round_trip(
            lambda: dist.send(source.cpu(), other, gloo),
            lambda: (dist.recv(on_host, other, gloo), target.copy_(on_host)),
        )

    def gloo_all_reduce(data):
        dist.all_reduce(copy := data.cpu(), group=gloo)
        data.copy_(copy)

    for step in (by_mesh, by_gloo):
        target.fill_(0)
        step()
        assert target.eq(other + 1).all()
    steps = {
        "mesh": by_mesh,
        "Gloo, through the host": by_gloo,
        "two device copies": lambda: rank or (target.copy_(source), target.copy_(source)),
    }
    ours, theirs, copies = compare(f"round trip, {format_size(size)}", steps, repeats).values()
    show(
        f"| | times as fast as Gloo | {theirs / ours:.1f} |\n"
        f"| | share of a device copy's rate | {copies / ours:.0%} |"
    )

    check_sum(mon.all_reduce, size), check_sum(gloo_all_reduce, size)
    target.fill_(0)
    steps = {
        "mesh": lambda: mon.all_reduce(target),
        "Gloo, through the host": lambda: gloo_all_reduce(target),
    }
    ours, theirs = compare(f"all-reduce, {format_size(size)}", steps, repeats).values()
    show(f"| | times as fast as Gloo | {theirs / ours:.1f} |")


def measure_kernel(size):
    """Reducing two buffers moves three of them, and a copy two."""
    data, other = filled(size, 0), filled(size, 0)
    with torch.profiler.profile() as profile:
        for _ in range(10):
            mon.all_reduce(data)
        torch.accelerator.synchronize()
    reducing = (
        sum(e.self_device_time_total for e in profile.key_averages() if e.key == "mesh_reduce")
        / 10e6
    )
    (copying,) = compare(
        format_size(size), {"device copy": lambda: mon.get_rank() or other.copy_(data)}, 10
    ).values()
    if reducing:
        show(f"| | the kernel's share of a copy's traffic rate | {1.5 * copying / reducing:.0%} |")
    else:
        show("| | the reduce kernel | did not run |")


def over_ipc(rank, sizes=SIZES):
    mon.init(device=0)
    gloo = dist.new_group(backend="gloo")
    show("\nTwo ranks on one GPU\n\n| | | µs |\n| --- | --- | --- |")
    for size in sizes:
        measure_size(size, gloo)
    measure_kernel(sizes[-1])
    assert current_session("the benchmark").world.gpu_route == "CUDA IPC"


def cupy_all_reduce():
    try:
        from cupy.cuda import nccl
    except ImportError:
        return None
    mon.broadcast_object_list(box := [nccl.get_unique_id()])
    comm = nccl.NcclCommunicator(2, box[0], mon.get_rank())
    stream = torch.cuda.current_stream().cuda_stream
    return lambda data: comm.allReduce(
        data.data_ptr(), data.data_ptr(), data.numel(), nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream
    )


def measure_collectives(theirs, sizes):
    calls = {
        "mesh": mon.all_reduce,
        "mesh, through torch.distributed": dist.all_reduce,
        "torch's backend": lambda data: dist.all_reduce(data, group=theirs),
    }
    if by_cupy := cupy_all_reduce():
        calls["CuPy's NCCL binding"] = by_cupy
    for size in sizes:
        for call in calls.values():
            check_sum(call, size)
        data = filled(size, 0)
        steps = {name: lambda call=call, data=data: call(data) for name, call in calls.items()}
        title = f"all-reduce, {format_size(size)}"
        compare(f"the host's cost of an {title}", steps, 20, enqueue_only=True)
        compare(title, steps, 5)


def measure_messages(theirs, sizes):
    other = 1 - mon.get_rank()
    for size in sizes:
        source, target = filled(size, mon.get_rank() + 1), filled(size, 0)

        def over(group, source=source, target=target):
            return lambda: round_trip(
                lambda: dist.send(source, other, group), lambda: dist.recv(target, other, group)
            )

        steps = {"mesh": over(None), "torch's backend": over(theirs)}
        for step in steps.values():
            target.fill_(0)
            step()
            assert target.eq(other + 1).all()
        route = current_session("the benchmark").engine.gpu_message_route(other)
        compare(f"round trip, {format_size(size)}, mesh over {route}", steps, 5)


def measure_training(theirs, width):
    def make(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return model, step

    device = mon.get_device()
    batch = torch.randn(64, width, generator=torch.Generator().manual_seed(mon.get_rank())).to(
        device
    )
    ways = {
        "mon.distribute": make(mon.distribute),
        "DDP on mesh": make(DistributedDataParallel),
        "DDP on torch's backend": make(
            lambda net: DistributedDataParallel(net, process_group=theirs)
        ),
    }
    compare(f"a step of 8 layers of {width}", {name: step for name, (_, step) in ways.items()}, 5)
    for same in zip(*(model.parameters() for model, _ in ways.values()), strict=True):
        torch.testing.assert_close(same[:-1], (same[-1],) * 2)


def over_nccl(rank):
    if torch.cuda.device_count() < 2:
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["MESH_CUDA_IPC"] = "0"
    mon.init(device="auto")
    theirs = dist.new_group(backend="nccl")
    show(f"\nNCCL, with MESH_AGREE={os.environ['MESH_AGREE']}\n\n| | | µs |\n| --- | --- | --- |")
    measure_collectives(theirs, SIZES[:3])
    measure_messages(theirs, SIZES[:3])
    measure_training(theirs, 1024)
    assert current_session("the benchmark").world.gpu_route == "NCCL"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a CUDA build of torch")
    print(
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    mon.spawn(over_ipc, nprocs=2)
    for agree in "10":
        mon.spawn(over_nccl, nprocs=2, env={"MESH_AGREE": agree})
