"""What elastic() takes, what it refuses, and what a replacement may do before it."""

import signal

import pytest
import torch
import torch.distributed as dist
from support.elastic import check, die, train_elastic
from support.ranks import RankFailed
from support.system import eventually, held_resources
from torch import nn

import mesh as mon


def test_state_that_one_rank_holds_alone_is_refused_at_the_start(ranks):
    def body(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def refuses(state, reason):
            with pytest.raises(ValueError, match=reason):
                mon.elastic(pytest.fail, state)

        sharded = fully_shard(nn.Linear(4, 4), mesh=mon.device_mesh([0, 1]))
        refuses(sharded, "FSDP.* lives on one rank only")
        refuses(torch.optim.SGD(sharded.parameters()), "sharded.* lives on one rank only")
        plain, expert = nn.Linear(4, 4), nn.Linear(4, 4)
        refuses(ZeroRedundancyOptimizer(plain.parameters(), torch.optim.Adam), "ZeRO")
        expert._ddp_params_and_buffers_to_ignore = ["bias"]
        refuses(mon.distribute(expert), "marked for DDP to ignore")
        refuses(nn.parallel.DistributedDataParallel(plain), "wrap it inside 'train'")
        group = mon.new_group([rank])
        refuses(mon.distribute(nn.Linear(1, 1), group=group), "model that was made with group=")
        refuses(mon.data_loader(range(4), 1, group=group), "loader that was made with group=")

    ranks(2).run(body)


def test_bad_arguments_are_named_and_leave_the_world_usable(ranks):
    def body(rank):
        model = nn.Linear(1, 1)
        for error, text, arguments, options in [
            (TypeError, "'train' must be a function", [model], {}),
            (TypeError, "load_state_dict.* list is none", [print, []], {}),
            (ValueError, "'min_ranks' must be at least 1", [print], {"min_ranks": 0}),
            (TypeError, "'min_ranks' must be an integer", [print], {"min_ranks": 1.5}),
            (ValueError, "'timeout' must be more than zero", [print], {"timeout": 0}),
            (mon.MismatchError, "list of states differs", [print, *[model] * rank], {}),
            (mon.MismatchError, "min_ranks differs", [print], {"min_ranks": 1 + rank}),
            (mon.MeshError, "inside elastic", [lambda: mon.elastic(print)], {}),
        ]:
            with pytest.raises(error, match=text):
                mon.elastic(*arguments, **options)
        return mon.elastic(lambda: rank + 10, model), model.weight.item()

    first, second = ranks(2).run(body)
    assert (first[0], second[0]) == (10, 11)
    assert first[1] == second[1]


def test_a_rank_raises_its_own_misuse_although_another_has_left_for_the_same(ranks):
    def body(rank):
        def train():
            if rank == 0:
                with pytest.raises(mon.PeerDiedError):
                    mon.recv_object(1)
            mon.elastic(print)

        with pytest.raises(mon.MeshError, match="cannot be called inside elastic"):
            mon.elastic(train)
        return mon.elastic(mon.get_world_size)

    assert ranks(2).run(body) == [2, 2]


def test_changes_of_ranks_leave_nothing_behind(job):
    def body(rank, folder):
        counts, world = [], [None]

        def at(point, batch):
            if (
                point == "forward"
                and mon.get_world_size() == 1
                and dist.group.WORLD is not world[0]
            ):
                world[0] = dist.group.WORLD
                counts.append(held_resources())

        train_elastic(folder, 10**9, at if rank == 0 else None)
        return counts[0], counts[-1]

    ranks = job(2)
    ranks.start(body, ranks.folder)
    for _ in range(4):
        ranks.await_step([0, 1])
        ranks.signal(1, signal.SIGKILL)
        ranks.await_step([0])
        ranks.start(body, ranks.folder, on=[1])
    ranks.ranks[1].kill(0)
    ranks.await_step([0])
    ((first, last),) = ranks.finish([0])
    assert all(last[kind] <= first[kind] + 1 for kind in first)  # A replacement may be calling.


def test_a_replacement_communicates_only_inside_elastic(job):
    def replacement(rank, folder):
        mon.init()
        assert (mon.get_rank(), mon.get_world_size(), mon.is_initialized()) == (0, 2, True)
        assert (dist.get_rank(), dist.get_world_size()) == (0, 2)
        dist.barrier()
        data = torch.zeros(1)
        for call in [
            lambda: mon.all_reduce(data),
            lambda: mon.send(data, 1),
            lambda: mon.recv_object(1),
            lambda: mon.broadcast_object_list([1]),
            lambda: mon.new_group([0, 1]),
            lambda: dist.all_reduce(data),
            lambda: dist.broadcast_object_list([1]),
        ]:
            with pytest.raises(mon.MeshError, match=r"Move the call of .* into .*'train'"):
                call()
        sampler = torch.utils.data.RandomSampler(range(8))
        assert len(next(iter(mon.data_loader(range(8), 2, sampler=sampler)))) == 2
        with pytest.raises(mon.MeshError, match=r"not take this replacement in.* list of states"):
            mon.elastic(print)
        return train_elastic(folder, 10**9)

    ranks = job(2)
    ranks.train()
    ranks.await_step([0, 1])
    ranks.signal(0, signal.SIGKILL)
    ranks.await_step([1])
    ranks.start(replacement, ranks.folder, on=[0])
    ranks.await_step([0, 1])
    check(ranks.finish([0, 1]))


def test_a_replacement_that_comes_too_late_exits_quietly(job):
    def late(rank, folder):
        mon.init()
        (folder / "stop").touch()
        eventually((folder / "over").exists)
        train_elastic(folder, 1)

    ranks = job(2)
    ranks.train()
    ranks.await_step([0, 1])
    ranks.signal(1, signal.SIGKILL)
    ranks.start(late, ranks.folder, on=[1])
    check(ranks.results([0]))
    (ranks.folder / "over").touch()
    with pytest.raises(RankFailed, match="SystemExit: 0"):
        ranks.results([1])


class Counter:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def fit(rank, wrap, dies):
    """A loop without a loader. Returns the weights and Adam's moments."""
    torch.manual_seed(0)
    model = nn.Conv2d(2, 2, 2).double().to(memory_format=torch.channels_last)
    optimizer, step = torch.optim.Adam(model.parameters(), fused=True), Counter()
    data = torch.randn(10, 6, 2, 3, 3).double()

    def train():
        trained = wrap(model)
        while step.value < len(data):
            if dies and (rank, step.value) == (0, 4):
                die()
            share = data[step.value, mon.get_rank() :: mon.get_world_size()]
            optimizer.zero_grad()
            trained(share).square().mean().backward()
            optimizer.step()
            step.value += 1

    mon.elastic(train, model, optimizer, step) if dies else train()
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("wrap", [mon.distribute, nn.parallel.DistributedDataParallel])
def test_a_loop_without_a_loader_may_wrap_its_model_in_each_call(ranks, wrap):
    world = ranks(3)
    world.start(fit, wrap, True)
    for result in world.results([1, 2]):
        torch.testing.assert_close(result, fit(0, lambda model: model, False))


def test_a_sampler_goes_on_with_the_draw_of_a_dead_first_rank(ranks):
    def body(rank, dies):
        torch.manual_seed(0)
        model = nn.Embedding(30, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        generator = torch.Generator().manual_seed(rank)
        sampler = torch.utils.data.WeightedRandomSampler(range(30), 24, generator=generator)
        loader = mon.data_loader(range(30), global_batch_size=6, sampler=sampler)
        mon.distribute(model)

        def train():
            while loader.epoch < 3:
                for step, batch in enumerate(loader):
                    if dies and (rank, loader.epoch, step) in [(0, 1, 0), (1, 1, 3)]:
                        die()
                    optimizer.zero_grad()
                    (model(batch).mean() * loader.weight).backward()
                    optimizer.step()

        mon.elastic(train, model, optimizer, loader)
        return model.weight.detach()

    world = ranks(3)
    expected = world.run(body, False)[0]
    world.start(body, True)
    torch.testing.assert_close(world.results([2])[0], expected)


def test_the_steps_of_a_compiled_optimizer_count(ranks):
    def body(rank):
        model = mon.distribute(nn.Embedding.from_pretrained(torch.zeros(12, 1), freeze=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(2.0))
        loader = mon.data_loader(range(12), global_batch_size=2)
        step = torch.compile(lambda: optimizer.step(), backend="eager")

        def train():
            for batch in loader:
                if (rank, batch[0]) == (1, 7):
                    die()
                optimizer.zero_grad()
                (-model(batch).mean()).backward()
                step()

        mon.elastic(train, model, optimizer, loader)
        return model.weight.flatten().tolist()

    world = ranks(2)
    world.start(body)
    assert world.results([0]) == [[1] * 12]


def test_averaged_weights_and_the_mode_go_back_when_a_validation_fails(ranks):
    def body(rank, dies):
        torch.manual_seed(0)
        model = mon.distribute(nn.Linear(1, 1))
        average, optimizer = (
            torch.optim.swa_utils.AveragedModel(model),
            torch.optim.SGD(model.parameters()),
        )
        loader = mon.data_loader(torch.arange(8.0).view(-1, 1), global_batch_size=4)

        def train():
            while loader.epoch < 3:
                for batch in loader:
                    assert model.training
                    optimizer.zero_grad()
                    model(batch).square().mean().backward()
                    optimizer.step()
                average.update_parameters(model)
                was_training = model.training
                model.eval()
                if dies and (rank, loader.epoch) == (1, 2):
                    die()
                mon.barrier()
                model.train(was_training)

        mon.elastic(train, model, average, optimizer, loader)
        return average.state_dict()

    world = ranks(2)
    expected = world.run(body, False)[0]
    world.start(body, True)
    torch.testing.assert_close(world.results([0])[0], expected)


def test_a_state_that_may_have_missed_its_update_is_named(ranks):
    def body(rank):
        model, seen = mon.distribute(nn.Linear(1, 1)), Counter()
        optimizer, loader = (
            torch.optim.SGD(model.parameters()),
            mon.data_loader(torch.ones(8, 1), 1),
        )

        def train():
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
                if rank == 1:
                    die()
                mon.barrier()
                seen.value += 1

        with pytest.warns(RuntimeWarning, match=r"missed an update: Counter \(state 4\)"):
            mon.elastic(train, model, optimizer, loader, seen)
        with pytest.raises(mon.MeshError, match="no store"):
            dist.new_group(backend="gloo")
        return seen.value

    world = ranks(2)
    world.start(body)
    assert world.results([0]) == [6]


def test_a_pass_that_was_left_early_is_not_taken_up_again_in_silence(ranks):
    def body(rank):
        loader = mon.data_loader(range(8), 1)

        def train():
            next(iter(loader))
            mon.barrier()
            if rank == 1:
                die()
            mon.barrier()

        with pytest.warns(RuntimeWarning, match="was left early"):
            mon.elastic(train, loader)

    world = ranks(2)
    world.start(body)
    world.results([0])


def test_an_iterator_from_before_a_change_is_refused(ranks):
    def body(rank):
        loader = mon.data_loader(range(8), 1)
        batches = iter(loader)

        def train():
            next(batches)
            if rank == 1:
                die()
            mon.barrier()

        with pytest.raises(RuntimeError, match="began before the ranks changed"):
            mon.elastic(train, loader)

    world = ranks(2)
    world.start(body)
    world.results([0])
