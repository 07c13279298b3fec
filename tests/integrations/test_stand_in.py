"""`import mesh as dist` in programs that were written for torch.distributed."""

import inspect
import pickle

import pytest
import torch
import torch.distributed as dist

import mesh as mon


def program(rank, library, path):
    dist = mon if library == "mesh" else torch.distributed
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=3 - rank, world_size=4)
    me, results = dist.get_rank(), [dist.is_available(), dist.get_world_size(dist.group.WORLD)]
    pair, pairs = dist.new_subgroups(2)
    odd, _ = dist.new_subgroups_by_enumeration([[1, 3]])
    results += [len(pairs), odd is None, dist.get_process_group_ranks(pair)]
    results += [dist.get_global_rank(pair, 1), dist.get_group_rank(pair, me)]
    dist.all_reduce(total := torch.tensor(me), dist.ReduceOp.SUM, pair)
    dist.all_reduce_coalesced(both := [torch.tensor(me), torch.tensor(1)])
    objects = [{"from": me}, "text"]
    if me % 2:
        dist.send_object_list(objects, me - 1)
    else:
        results.append(dist.recv_object_list(objects, me + 1))
    dist.monitored_barrier()
    results += [
        int(total),
        list(map(int, both)),
        objects,
        dist.init_device_mesh("cpu", (2, 2)).shape,
    ]
    dist.barrier()
    dist.destroy_process_group(pair)
    dist.destroy_process_group()
    return [me, *results, dist.is_initialized()]


def test_a_program_gives_the_same_with_either_import(ranks, tmp_path):
    world = ranks(4, init=False)
    ours, theirs = (world.run(program, name, tmp_path / name) for name in ("mesh", "torch"))
    assert ours == theirs


def test_shared_names_take_torchs_arguments():
    for name in set(mon.__all__) & set(dir(dist)) - {"device_mesh"}:
        if not inspect.isclass(ours := getattr(mon, name)):
            wanted = inspect.signature(getattr(dist, name)).parameters
            wanted = [one for one in wanted if one[0] != "_" and one != "enable_reconfigure"]
            assert list(inspect.signature(ours).parameters)[: len(wanted)] == wanted, name


def test_everything_public_has_a_docstring():
    missing = []
    for module in (mon, mon.actor, mon.job, mon.rdma, mon.spmd):
        for name in module.__all__:
            found = {name: (value := getattr(module, name))}
            if inspect.isclass(value):
                for base in filter(lambda c: c.__module__.startswith("mesh"), value.__mro__):
                    found |= {f"{name}.{k}": getattr(value, k) for k in vars(base) if k[0] != "_"}
            if not value.__module__.startswith("torch"):
                missing += [k for k, v in found.items() if callable(v) and not inspect.getdoc(v)]
    assert missing == []


class Forbidden:
    pass


def test_weights_only_takes_tensors_and_refuses_other_classes(ranks):
    def body(rank):
        own, gathered, scattered = {"w": torch.tensor([rank])}, [None] * 2, [None]
        mon.all_gather_object(gathered, own, weights_only=True)
        assert gathered == [{"w": 0}, {"w": 1}]
        mon.gather_object(own, at_root := [None] * 2 * (rank == 0), weights_only=True)
        assert at_root == gathered * (rank == 0)
        mon.scatter_object_list(scattered, gathered[::-1], weights_only=True)
        assert scattered == [gathered[1 - rank]]
        with pytest.raises(mon.MismatchError, match="only some"):
            mon.broadcast_object_list([1], weights_only=rank == 0)
        if rank == 0:
            mon.broadcast_object_list([Forbidden()], weights_only=True)
            mon.send_object_list([own], 1, weights_only=True)
            mon.send_object_list([Forbidden()], 1, weights_only=True)
        else:
            with pytest.raises(pickle.UnpicklingError, match="Forbidden"):
                mon.broadcast_object_list([None], weights_only=True)
            assert (mon.recv_object_list(scattered, weights_only=True), scattered) == (
                0,
                [{"w": 0}],
            )
            with pytest.raises(pickle.UnpicklingError, match="Forbidden"):
                mon.recv_object_list([None], weights_only=True)

    ranks(2).run(body)


def collectives(library, x, group):
    a, b, c, d = x * 2, x.new_empty(8), x.new_empty(2), x.new_empty(4)
    parts = [x.new_empty(4), x.new_empty(4)]
    library.all_reduce(a, library.ReduceOp.MAX, group)
    library.all_gather_into_tensor(b, x + 1, group)
    library.reduce_scatter_tensor(c, x + 2, group=group)
    library.all_to_all_single(d, x + 3, group=group)
    library.all_gather(parts, x + 4, group)
    if library is mon:
        mon.all_reduce(a, "avg", group)
        mon.broadcast(d, 2, group)
    return [result + 1 for result in (a, b, c, d, *parts)]


def test_collectives_compile_into_one_graph_in_both_spellings(ranks):
    def body(rank):
        x = torch.arange(4.0) + 10 * rank
        if rank > 0:
            pair = mon.new_group([1, 2])
            compiled = torch.compile(collectives, backend="aot_eager", fullgraph=True)
            for library in (mon, dist):
                torch.testing.assert_close(
                    compiled(library, x, pair), collectives(library, x, pair)
                )

        def in_the_world(x, **options):
            mon.all_reduce(x := x * 1, **options)
            return x + 1

        total = 3 * torch.arange(4.0) + 31
        assert torch.equal(torch.compile(in_the_world, backend="eager", fullgraph=True)(x), total)
        assert torch.equal(torch.compile(in_the_world, backend="eager")(x, timeout=30), total)

    ranks(3).run(body)


def test_a_group_that_asks_for_gloo_runs_on_mesh(ranks):
    def body(rank):
        group, data = mon.new_group(backend="gloo"), torch.tensor([rank + 1.0])
        mon.all_reduce(data, group=group)
        return data.item(), torch.distributed.get_backend(group)

    assert ranks(2).run(body) == [(3, "mesh")] * 2


def test_a_compiled_broadcast_keeps_the_gradient_of_an_eager_one(ranks):
    def body(rank):
        def total(x):
            mon.broadcast(y := x.square(), 0)
            return y.sum()

        x = torch.ones(2, requires_grad=True)
        torch.compile(total, backend="aot_eager")(x).backward()
        return x.grad.tolist()

    assert ranks(2).run(body) == [[2, 2]] * 2
