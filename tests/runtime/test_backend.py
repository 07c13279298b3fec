"""Programs that are written for torch.distributed give on "mesh" what they give on Gloo."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.system import eventually
from torch import nn

import mesh as mon


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def train(model, seed, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    return [
        (p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in model.parameters()
    ]


def operations(rank, folder):
    def own(*shape):
        return torch.arange(torch.Size(shape).numel()).float().view(shape) + 100 * rank

    def blanks(*shape):
        return [torch.zeros(shape) for _ in range(4)]

    results = {}

    def record(name, *args, **options):
        work = getattr(dist, name)(*args, **options, async_op=True)
        work.wait()
        results[name, len(results)] = args

    record("broadcast", own(3), 2)
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.AVG):
        record("all_reduce", own(5), op=op)
    record("all_reduce", own(2).cfloat() * 1j)
    record("all_reduce_coalesced", [own(2), own(3, 2)])
    record("all_gather", blanks(2), own(2))
    record("all_gather_into_tensor", torch.zeros(8), own(2))
    record(
        "all_gather_coalesced",
        [[torch.zeros(2), torch.zeros(3)] for _ in range(4)],
        [own(2), own(3)],
    )
    record("gather", own(2), blanks(2) if rank == 1 else [], 1)
    record("scatter", torch.zeros(2), list(own(4, 2)) if rank == 3 else [], 3)
    record("reduce_scatter", torch.zeros(2), list(own(4, 2)))
    record("reduce_scatter_tensor", torch.zeros(2), own(8))
    record("all_to_all_single", torch.zeros(4 * rank + 4), own(10), [rank + 1] * 4, [1, 2, 3, 4])
    dist.reduce(reduced := own(3), 1)
    dist.all_reduce(sparse := torch.eye(5)[rank : rank + 2].to_sparse(1))
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(gathered := torch.zeros(8), own(2))
        dist.all_gather_into_tensor(gathered_too := torch.zeros(4), own(1))
    ring = [
        dist.P2POp(dist.isend, own(2), (rank + 1) % 4),
        dist.P2POp(dist.irecv, torch.zeros(2), (rank - 1) % 4),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    senders = (
        {dist.recv(torch.zeros(1), tag=5) for _ in range(3)}
        if rank == 0
        else dist.send(own(1), 0, tag=5) or ()
    )
    dist.all_gather_object(objects := [None] * 4, {"rank": rank})
    future = (
        dist.all_reduce(own(2), async_op=True).get_future().then(lambda done: done.value()[0] + 1)
    )
    others = [
        reduced * (rank == 1),
        sparse.to_dense(),
        gathered,
        gathered_too,
        ring[1].tensor,
        sorted(senders),
        objects,
        future.wait(),
    ]
    return [*results.values(), others]


def ddp_with_hooks(rank, folder):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    results = []
    for state, hook in [
        (None, None),
        (None, default_hooks.allreduce_hook),
        (None, default_hooks.fp16_compress_hook),
        (power, powerSGD_hook.powerSGD_hook),
    ]:
        model = nn.parallel.DistributedDataParallel(
            make_model(), find_unused_parameters=hook is None
        )
        if hook:
            model.register_comm_hook(state, hook)
        results.append(train(model, rank))
    return results


def fsdp_with_a_checkpoint(rank, folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.fsdp import fully_shard

    def sharded():
        model = make_model()
        fully_shard(model[0], mesh=line)
        return fully_shard(model, mesh=line)

    line = dist.init_device_mesh("cpu", (4,))
    model, restored = sharded(), sharded()
    trained = train(model, rank)
    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    checkpoint.load(state := restored.state_dict(), checkpoint_id=folder)
    assert all(
        torch.equal(value.full_tensor(), p)
        for value, p in zip(state.values(), trained, strict=True)
    )
    return trained


def tensor_parallel_on_a_square(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    square = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(
        make_model(), square["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    return train(fully_shard(model, mesh=square["dp"]), rank // 2)


def functional_collectives(rank, folder):
    import torch.distributed._functional_collectives as functional

    def program(x):
        world = dist.group.WORLD
        x = functional.all_gather_tensor(functional.all_reduce(x * 2, "sum", world) + x, 0, world)
        x = functional.reduce_scatter_tensor(x, "sum", 0, world)
        return functional.all_to_all_single(x, None, None, world) + 1

    data = torch.arange(4.0) + rank
    return program(data) + 0, torch.compile(program, backend="aot_eager", fullgraph=True)(data) + 0


def pipeline_schedules(rank, folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    results = []
    for schedule in (ScheduleGPipe, Schedule1F1B):
        model = make_model()
        steps = schedule(
            PipelineStage(model, rank, 4, torch.device("cpu")), 4, nn.functional.mse_loss
        )
        steps.step(
            *[torch.randn(8, 8)] * (rank == 0), **{"target": torch.ones(8, 8)} if rank == 3 else {}
        )
        results.append([p.grad for p in model.parameters()])
    return results


PROGRAMS = [
    operations,
    ddp_with_hooks,
    fsdp_with_a_checkpoint,
    tensor_parallel_on_a_square,
    functional_collectives,
    pipeline_schedules,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_matches_gloo(ranks, program, tmp_path):
    def body(rank, backend):
        dist.init_process_group(backend)
        return program(rank, tmp_path / str(len(backend)))

    expected = ranks(4, init=False).run(body, "gloo")
    tolerance = (
        1e-3 if program is ddp_with_hooks else 1e-6
    )  # Gloo rounds float16 at every addition.
    for hosts in (None, [0, 0, 1, 1]):
        torch.testing.assert_close(
            ranks(4, hosts=hosts, init=False).run(body, "mesh"), expected, rtol=0, atol=tolerance
        )


def test_what_gloo_lacks(routed):
    def body(rank):
        outputs = [torch.zeros(member + 1) for member in range(2)]
        dist.all_gather(outputs, torch.ones(rank + 1))
        swapped = [torch.zeros(1), torch.zeros(1)]
        dist.all_to_all(swapped, [torch.tensor([10.0 * rank + to]) for to in range(2)])
        dist.irecv(received := torch.zeros(1), 1 - rank)
        work = dist.isend(torch.ones(1), 1 - rank)
        eventually(lambda: work.is_completed() and received.item() == 1)
        work.get_future().wait()
        mon.all_reduce(sparse := (torch.eye(2) * (rank + 1)).to_sparse(), "avg")
        return (
            [len(output.nonzero()) for output in outputs],
            torch.cat(swapped).tolist(),
            sparse.to_dense().diag().tolist(),
        )

    assert routed(2).run(body) == [([1, 2], [rank, 10 + rank], [1.5, 1.5]) for rank in range(2)]


def test_errors_keep_their_class_and_timeouts_lose_no_message(ranks):
    def body(rank):
        with pytest.raises(mon.MismatchError):
            dist.all_reduce(torch.ones(rank + 1))
        with pytest.raises(RuntimeError, match="different calls"):
            dist.all_reduce(torch.ones(rank + 1), async_op=True).get_future().wait()
        with pytest.raises(mon.MismatchError):
            dist.all_reduce_coalesced([torch.ones(1) for _ in range(rank + 1)])
        with pytest.raises(mon.MismatchError, match="sparse all_reduce"):
            dist.all_reduce(torch.ones(2).to_sparse() if rank else torch.ones(2))
        brief = dist.new_group(timeout=timedelta(seconds=0.2))
        data = torch.full((1,), float(rank))
        if rank == 0:
            with pytest.raises(mon.MeshTimeoutError, match=r"after 0\.2 s"):
                dist.recv(torch.zeros(1), 1, brief)
        dist.barrier()
        dist.send(data, 0, brief) if rank else dist.barrier()
        dist.barrier() if rank else dist.recv(data, 1, brief)
        return data.item()

    assert ranks(2).run(body) == [1, 1]


def test_calls_show_in_the_profiler(ranks):
    def body(rank):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(3))
            dist.broadcast(torch.ones(4), 0, async_op=True).wait()
            (dist.send if rank == 0 else dist.recv)(torch.ones(5), 1 - rank)
        return [
            (event.name, event.input_shapes)
            for event in profile.events()
            if event.name.startswith("mesh:")
        ]

    assert ranks(2).run(body) == [
        [("mesh:all_reduce", [[3]]), ("mesh:broadcast", [[4]]), (f"mesh:{last}", [[5]])]
        for last in ("send", "recv")
    ]


@pytest.mark.parametrize("whole_world", [False, True])
def test_abort_does_not_wait_for_a_member_that_never_joins(ranks, whole_world):
    def abort(rank):
        group = None if whole_world else dist.new_group([0, 1])
        work = dist.all_reduce(torch.ones(4), group=group, async_op=True)
        dist.distributed_c10d._abort_process_group(group)
        with pytest.raises(mon.MeshError):
            work.wait()
        return mon.is_initialized()

    assert ranks(2, {"MESH_LINGER": "3600"}).run(abort, on=[0]) == [not whole_world]
