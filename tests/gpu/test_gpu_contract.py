"""The contract on GPU tensors, on every route, against a one-process reference on the CPU."""

import contextlib
import io
import runpy
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from support import gpu
from support.programs import (
    THRESHOLDS,
    collective_programs,
    message_programs,
    run_collectives,
    run_messages,
)
from support.ranks import TINY
from support.system import ROOT
from support.tensors import GPU_LAYOUTS, assert_same, laid_out, reduced, reductions_for, values

import mesh as mon
from mesh._cli import doctor
from mesh._runtime.world import current_session

pytestmark = gpu.available

TIGHT = TINY | {"MESH_BUFFER_LIMIT": "2K"}
WORLDS = [(1, TINY, "shared"), (4, TINY, "shared"), (2, TINY, "unfused")]
WORLDS += [(3, TINY, "distinct"), (2, TINY, "hosts")]
PAIRS = [(3, TINY, "shared"), (2, TIGHT, "distinct"), (3, TINY, "hosts"), (2, TIGHT, "hosts")]


def own(data):
    return data.to(mon.get_device())


@settings(max_examples=150)
@given(collective_programs(WORLDS, THRESHOLDS[:-1], GPU_LAYOUTS))
def test_collectives_match_one_process(pool, program):
    (size, env, route), steps = program
    pool.run(size, env, route, run_collectives, steps, route in ("shared", "unfused"))


@settings(max_examples=80)
@given(message_programs(PAIRS, THRESHOLDS, [*GPU_LAYOUTS, "plain", "column"]))
def test_messages_arrive_whole_and_in_order_between_gpus_and_cpus(pool, program):
    (size, env, route), messages, order_seed = program
    pool.run(size, env, route, run_messages, messages, order_seed, "MESH_BUFFER_LIMIT" not in env)


@pytest.mark.parametrize("route", ["shared", "unfused", "distinct"])
def test_every_reduction_gives_the_bits_of_the_cpu_route(ranks, route):
    def body(rank):
        warnings.filterwarnings("ignore", "ComplexHalf")
        special = torch.tensor([float("nan"), float("inf"), -0.0, 1.0]).roll(rank)
        for dtype in (torch.float8_e5m2, torch.float8_e4m3fn, torch.float16, torch.float32):
            data = torch.cat([values(99, torch.float32, rank).round(), special[special != np.inf]])
            for op in ("sum", "min", "max"):
                compare(data.to(dtype), op)
        for dtype in (torch.bool, torch.int16, torch.uint16, torch.uint32, torch.uint64):
            for op in reductions_for(dtype):
                compare(values(101, torch.int64, rank).to(dtype), op)
        for op in ("sum", "avg", "product"):
            compare(values(50, torch.complex64, rank).to(torch.complex32), op)

    def compare(data, op):
        on_gpu = own(data.view(torch.uint8)).view(data.dtype)
        mon.all_reduce(on_gpu, op), mon.all_reduce(data, op)
        result = on_gpu.view(torch.uint8).cpu().view(data.dtype)
        wide = torch.complex64 if data.is_complex() else torch.float64
        assert_same(result.to(wide), data.to(wide))

    ranks(3, TINY, gpus=route).run(body)


def test_the_route_follows_from_where_the_gpus_are(request, on_gpus):
    def body(rank):
        mon.all_reduce(own(torch.ones(3)))
        mon.sendrecv(own(torch.ones(3)), 1 - rank, own(torch.ones(3)), 1 - rank)
        session = current_session("test")
        return session.world.gpu_route, session.engine.gpu_message_route(1 - rank)

    route = request.node.callspec.params["on_gpus"]
    collectives, messages = on_gpus(2).run(body)[0]
    assert collectives == ("CUDA IPC" if route == "shared" else "NCCL")
    # Real cards may lack peer access.
    assert messages == ("NCCL" if route == "hosts" else "CUDA IPC") or (
        gpu.REAL and route == "distinct" and "no peer access" in messages
    )


@pytest.mark.parametrize("route", ["shared", "unfused"])
def test_the_fused_kernel_runs_if_and_only_if_it_was_built(ranks, route):
    def body(rank):
        mon.all_reduce(data := own(torch.ones(3)))
        if not gpu.REAL:
            return gpu.counter("kernels") > 0
        with torch.profiler.profile() as profile:
            mon.all_reduce(data)
            torch.accelerator.synchronize()
        return any(event.key == "mesh_reduce" for event in profile.key_averages())

    assert ranks(2, gpus=route).run(body) == [route == "shared"] * 2


def test_a_ring_of_plain_sends_completes_at_the_real_thresholds(on_gpus):
    def body(rank):
        for count in (1, 20_000, 20 << 20):
            received = torch.empty(count, device=mon.get_device())
            mon.send(torch.full_like(received, rank), (rank + 1) % 3)
            assert mon.recv(received) == (rank - 1) % 3
            assert received.cpu().unique().tolist() == [(rank - 1) % 3]

    on_gpus(3, {"MESH_TUNING": ""}).run(body)


def test_a_small_send_does_not_wait_for_its_receiver(on_gpus):
    def send(rank):
        data = own(torch.arange(5.0))
        mon.send(data, 1)
        data.fill_(0)

    def receive(rank):
        mon.recv(data := own(torch.zeros(5)), 0)
        return data.tolist()

    world = on_gpus(2)
    world.run(send, on=[0])
    assert world.run(receive, on=[1]) == [[0, 1, 2, 3, 4]]


def test_mismatches_lose_nothing(on_gpus):
    def body(rank):
        data = own(values(900, torch.float32, 1))
        if rank == 0:
            mon.send(data, 1)
        else:
            with pytest.raises(mon.MismatchError, match="900 x float32"):
                mon.recv(own(torch.zeros(9)), 0)
            mon.recv(received := torch.zeros_like(data), 0)
            assert_same(received, data.cpu())
        with pytest.raises(mon.MismatchError, match="on a GPU"):
            mon.all_reduce(data if rank else data.cpu())
        with pytest.raises(mon.MismatchError):
            mon.all_reduce(data[rank:])
        with pytest.raises(ValueError, match="another device"):
            mon.all_gather_single(torch.empty(1800), data)
        mon.all_reduce(total := data.clone())
        assert_same(total, data.cpu() * 2)

    on_gpus(2).run(body)


def test_inputs_may_overlap_outputs_and_have_lazy_bits(on_gpus):
    def body(rank):
        data = own(torch.arange(600.0) + 1000 * rank)
        mon.all_to_all_single(data, data)
        assert_same(data, torch.cat([torch.arange(300.0) + 300 * rank + 1000 * r for r in (0, 1)]))
        mon.sendrecv(data.fill_(rank), 1 - rank, data, 1 - rank)
        assert_same(data, torch.full((600,), 1.0 - rank))
        parts = [values(70, torch.complex64, r) for r in (0, 1)]
        mon.all_reduce(conjugated := own(parts[rank]).conj())
        assert_same(conjugated.resolve_conj(), reduced(parts, "sum").conj().resolve_conj())
        leaf = laid_out(torch.ones(8), "gpu_column").requires_grad_()
        mon.all_reduce(leaf)
        assert leaf.tolist() == [2] * 8

    on_gpus(2).run(body)


def test_tensors_in_objects_stay_on_gpus(on_gpus):
    def make(rank):
        data = values(600, torch.float32, rank).view(20, 30)
        return {"gpu": [own(data).t(), own(data[:0])], "cpu": data, "rank": rank}

    def check(item, rank):
        assert item["rank"] == rank and item["cpu"].is_cpu
        assert [tensor.device for tensor in item["gpu"]] == [mon.get_device()] * 2
        assert torch.equal(item["gpu"][0].cpu(), make(rank)["cpu"].t())

    def body(rank):
        for _ in range(3):
            mon.send_object(make(rank), (rank + 1) % 3)
        mon.isend_object(make(rank), (rank + 1) % 3).wait()
        for _ in range(4):
            check(mon.recv_object(), (rank - 1) % 3)
        mon.broadcast_object_list(box := [make(rank)], src=1)
        check(box[0], 1)
        mon.all_gather_object(everyone := [None] * 3, make(rank) if rank else None)
        check(everyone[2], 2)
        mon.gather_object(make(rank), everyone if rank == 2 else None, dst=2)
        mon.scatter_object_list(box, everyone if rank == 2 else None, src=2)
        check(box[0], rank)

    on_gpus(3).run(body)


def test_torch_distributed_takes_gpu_tensors(on_gpus):
    def body(rank):
        data = own(torch.full((700,), rank + 1.0))
        dist.all_reduce(data)
        future = dist.all_reduce(data, async_op=True).get_future()
        assert future.then(lambda done: done.value()[0] + 1).wait().tolist() == [7] * 700
        dist.send(data, 1) if rank == 0 else dist.recv(data.fill_(0), 0)
        dist.all_gather_into_tensor(both := own(torch.zeros(1400)), data)
        dist.barrier()
        assert both.tolist() == [6] * 1400

    on_gpus(2).run(body)


def test_the_backend_has_what_torchs_nccl_backend_has(on_gpus):
    def body(rank):
        device = torch.device(gpu.TYPE, mon.get_device().index)
        torch.accelerator.set_device_index(device.index)
        dist.init_process_group("mesh", device_id=device)
        assert current_session("test").engine.gpu == device.index

        for factor in (0.5, own(torch.tensor([0.5]))):
            dist.all_reduce(data := gpu.filled(rank + 1), dist._make_nccl_premul_sum(factor))
            assert data.tolist() == [3] * 200

        part = dist.split_group(split_ranks=[[0, 2], [1]])
        dist.all_reduce(data := gpu.filled(rank + 1), group=part)
        assert data[0].item() == (2 if rank == 1 else 4)

        inputs = [gpu.filled(rank, count) for count in (0, 3, 700)]
        outputs = [gpu.filled(-1, 3 * len(part)) for part in inputs]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for output, part in zip(outputs, inputs, strict=True):
                dist.all_gather_into_tensor(output, part)
        manager.wait()
        assert [output.tolist() for output in outputs] == [
            [r for r in range(3) for _ in part] for part in map(range, (0, 3, 700))
        ]
        with pytest.raises(mon.MismatchError):
            dist.all_reduce_coalesced([data, gpu.filled(0, 5 + rank)])
        dist.all_reduce_coalesced(inputs, dist.ReduceOp.MAX)
        assert inputs[2].tolist() == [2] * 700

    on_gpus(3, init=False).run(body)


def test_mesh_may_have_the_cpu_and_leave_the_gpu_to_another_backend(ranks):
    def body(rank):
        dist.init_process_group(f"cpu:mesh,cuda:{'nccl' if gpu.REAL else 'gloo'}")
        for group in (dist.group.WORLD, dist.new_group([0, 1])):
            backends = [type(group._get_backend(torch.device(d))) for d in ("cpu", "cuda")]
            assert [kind.__module__.split(".")[0] for kind in backends] == ["mesh", "torch"]
            for device in ["cpu", mon.get_device()] if gpu.REAL else ["cpu"]:
                dist.all_reduce(data := torch.ones(3, device=device), group=group)
                assert data.tolist() == [2] * 3
        assert current_session("test").engine.gpu is None
        dist.destroy_process_group()

    ranks(2, gpus="hosts", init=False).run(body)


def test_only_its_members_build_a_device_mesh(on_gpus):
    def body(rank):
        mesh = mon.device_mesh([0, 1], device_type=gpu.TYPE)
        dist.all_reduce(data := own(torch.ones(4)), group=mesh.get_group())
        return data.tolist()

    assert on_gpus(4).run(body, on=[0, 1]) == [[2] * 4] * 2


def test_groups_and_messages_may_be_started_in_any_order(on_gpus):
    """NCCL would deadlock if it were called in the order of these calls."""

    def body(rank):
        groups = [mon.new_group(name=name) for name in "ab"]
        for step in range(15):
            data = [own(torch.full((300,), float(step + i))) for i in range(4)]
            calls = [
                lambda d=data: mon.all_reduce(d[0], group=groups[0], async_op=True),
                lambda d=data: mon.all_reduce(d[1], group=groups[1], async_op=True),
                lambda d=data: mon.isend(d[2], (rank + 1) % 3),
                lambda d=data: mon.irecv(d[3], (rank - 1) % 3),
            ]
            turn = (rank * step + rank) % 4
            for work in [call() for call in calls[turn:] + calls[:turn]]:
                work.wait()
            assert [d[-1].item() for d in data] == [3 * step, 3 * step + 3, step + 2, step + 2]

    on_gpus(3).run(body)


def test_the_doctors_self_test_covers_the_gpu(ranks):
    for _, correct, report in ranks(2, gpus="shared", init=False).run(doctor._self_test):
        routes = "collectives over CUDA IPC and messages over CUDA IPC"
        assert correct and report["GPU self-test"] == f"passed, with {routes}"
        assert report["NCCL"].startswith("2.")


def test_the_benchmark_runs_and_checks_its_results(ranks):
    def body(rank):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(ROOT / "benchmarks/gpu.py")["over_ipc"](rank, [4096])
        return printed.getvalue()

    assert "all-reduce, 4 KiB | mesh" in ranks(2, gpus="shared", init=False).run(body)[0]


def test_the_benchmark_beside_another_backend_runs_and_checks_its_results(ranks):
    def body(rank):
        benchmark = runpy.run_path(ROOT / "benchmarks/gpu.py")
        theirs = dist.new_group(backend="nccl" if gpu.REAL else "mesh")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            benchmark["measure_collectives"](theirs, [4096])
            benchmark["measure_messages"](theirs, [4096])
            benchmark["measure_training"](theirs, 4)
        return printed.getvalue()

    printed = ranks(2, gpus="hosts").run(body)[0]
    assert "mesh over NCCL | torch's backend" in printed and "DDP on mesh" in printed
