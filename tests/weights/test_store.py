"""The promises of WeightStore, while nothing fails."""

import contextlib
import ctypes
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.actors import Runner, values
from support.system import eventually
from support.weights import (
    MIB,
    held_bytes,
    kept,
    make_state,
    pull_value,
    received_bytes,
    share_store,
    value_of,
)

import mesh as mon
from mesh._weights import tensors


@pytest.fixture(params=[None, [0, 1, 2], [0, 1, 1]], ids=["local", "3 hosts", "2 hosts"])
def trio(request, ranks):
    """Three processes without a world. The first has made `kept.store`."""
    world = ranks(3, hosts=request.param, init=False)
    share_store(world)
    return world


@pytest.fixture
def store():
    with mon.WeightStore() as made:
        yield made


def publish(rank, value, count=1000):
    return kept.store.publish(make_state(value, count))


def test_anybody_publishes_and_anybody_pulls(trio):
    assert trio.run(lambda rank: kept.store.version) == [0] * 3
    assert trio.run(lambda rank: kept.store.pull(make_state(0), min_version=0)) == [0] * 3
    for version, publisher in enumerate([0, 0, 1, 1, 1, 2, 0, 2], 1):
        count = 1000 + 400_000 * (version % 3 == 0)
        assert trio.run(publish, 10 * version, count, on=[publisher]) == [version]
        assert trio.run(lambda rank: kept.store.version) == [version] * 3
        pulled = trio.run(lambda rank, count=count: pull_value(kept.store, count))
        assert pulled == [(version, 10 * version)] * 3


def test_a_pull_waits_for_its_version(trio):
    def time_out(rank):
        with pytest.raises(mon.MeshTimeoutError, match=r"for version 2 of .* whose newest is 1"):
            kept.store.pull(make_state(0), min_version=2, timeout=0.05)
        return pull_value(kept.store, timeout=0)

    trio.run(publish, 1, on=[1])
    assert trio.run(time_out) == [(1, 1)] * 3
    trio.start(lambda rank: pull_value(kept.store, min_version=3), on=[0, 2])
    trio.run(publish, 2, on=[1])
    assert trio.is_busy(0, 0.1) and trio.is_busy(2, 0)
    trio.run(publish, 3, on=[1])
    assert trio.results(on=[0, 2]) == [(3, 3)] * 2


@pytest.mark.parametrize("count", [10, 100_000])
def test_no_version_is_torn_while_the_publisher_races_ahead(trio, count):
    def race(rank):
        if rank == 1:
            state = make_state(0, count)
            for version in range(1, 201):
                for tensor, fresh in zip(
                    state.values(), make_state(version, count).values(), strict=True
                ):
                    tensor.copy_(fresh)
                assert kept.store.publish(state) == version
            return
        version = 0
        while version < 200:
            newer, value = pull_value(kept.store, count, min_version=version + 1)
            assert newer == value > version
            version = newer

    trio.run(race)


def test_nobody_waits_for_a_process_that_holds_the_gil(trio):
    trio.run(publish, 1, on=[0])
    trio.start(lambda rank: ctypes.PyDLL(None).pause(), on=[0])
    assert trio.is_busy(0, 0.2)
    assert trio.run(lambda rank: pull_value(kept.store), on=[1, 2]) == [(1, 1)] * 2
    trio.run(publish, 2, on=[1])
    trio.start(lambda rank: ctypes.PyDLL(None).pause(), on=[1])
    assert trio.is_busy(1, 0.2)
    assert trio.run(lambda rank: (kept.store.version, *pull_value(kept.store)), on=[2]) == [
        (2,) * 3
    ]


def test_threads_share_a_store(trio):
    def use(rank):
        failures = []

        def loop(is_publisher):
            try:
                for value in range(150):
                    kept.store.publish(make_state(value)) if is_publisher else pull_value(
                        kept.store
                    )
            except BaseException as error:
                failures.append(error)

        threads = [threading.Thread(target=loop, args=(i < 2,)) for i in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not failures

    trio.run(use, on=[0, 1])
    assert trio.run(lambda rank: kept.store.version) == [600] * 3


def test_the_creator_closes_it_for_all_and_others_for_themselves(trio):
    def refuse(rank):
        for call in (kept.store.publish, kept.store.pull, lambda _: kept.store.version):
            with pytest.raises(mon.MeshError, match="has been closed"):
                call(make_state(0))
        kept.store.close()

    def await_close(rank):
        with pytest.raises(mon.MeshError, match="has been closed"):
            kept.store.pull(make_state(0), min_version=9)

    trio.run(publish, 1, MIB, on=[0])
    trio.run(lambda rank: pull_value(kept.store, MIB))
    trio.run(lambda rank: pickle.loads(pickle.dumps(kept.store)).close(), on=[0])
    trio.run(lambda rank: kept.store.close(), on=[2])
    trio.run(refuse, on=[2])
    assert trio.run(lambda rank: pull_value(kept.store, MIB), on=[1]) == [(1, 1)]
    trio.start(await_close, on=[1])
    trio.run(lambda rank: kept.store.close(), on=[0])
    trio.results(on=[1])
    trio.run(refuse)
    eventually(lambda: not any(held_bytes(trio.pid(rank)) > MIB for rank in range(3)))


@pytest.mark.skipif(os.environ.get("MESH_TRANSPORT") == "ucx", reason="UCX's sockets are its own")
def test_each_byte_crosses_the_network_once_for_each_host(ranks):
    def pull(rank, keys):
        state, before = make_state(0, MIB), received_bytes()
        state["tied"] = state["w0"]
        kept.store.pull({key: state[key] for key in keys})
        assert all(
            torch.equal(state[key], make_state(1, MIB)[key]) for key in keys if key != "tied"
        )
        return received_bytes() - before

    def publish_tied(rank):
        state = make_state(1, MIB)
        return kept.store.publish(state | {"tied": state["w0"].view(-1)})

    world = ranks(4, hosts=[0, 1, 1, 1], init=False)
    share_store(world)
    world.run(publish_tied, on=[0])
    assert 24 * MIB < held_bytes(world.pid(0)) < 25 * MIB
    assert 8 * MIB < sum(world.run(pull, ["w1"], on=[1, 2, 3])) < 9 * MIB
    assert 16 * MIB < sum(world.run(pull, ["w0", "w1", "w2", "tied"], on=[1, 2, 3])) < 17 * MIB


def test_a_model_with_any_layout_arrives(store):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9, bias=False)
        )
        model[2].weight = model[0].weight
        model(torch.arange(9)[: 3 + seed])
        model.conv = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model.register_buffer("empty", torch.zeros(0, 3))
        model.register_buffer("flags", torch.rand(7) > 0.5)
        model.register_buffer("lazy", torch.randn(3, dtype=torch.cfloat).conj())
        model.register_buffer("column", torch.randn(5, 4)[:, 1])
        model.register_buffer("tiny", torch.randn(5).to(torch.float8_e4m3fn))
        return model

    source, target = make(1), make(2)
    store.publish(source.state_dict())
    loss = target[2](torch.ones(4, requires_grad=True)).sum()
    assert store.pull(target.state_dict(keep_vars=True)) == 1
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        halves = {"0.weight": torch.zeros(9, 4).bfloat16(), "column": torch.zeros(5)}
    store.pull(halves)
    assert torch.equal(halves["0.weight"], source[0].weight.bfloat16())
    assert torch.equal(halves["column"], source.column)


def test_tensors_that_change_between_calls_get_new_plans(store):
    a, b = torch.ones(4), torch.full((4,), 2.0)
    for state in (
        {"x": a, "y": a},
        {"x": a, "y": b},
        {"y": a, "x": b},
        {"x": a[:1].expand(4), "y": b},
    ):
        store.publish(state)
        for found in ({"x": torch.zeros(4), "y": torch.zeros(4)}, {"y": torch.zeros(8)[::2]}):
            store.pull(found)
            assert all(torch.equal(found[key], state[key]) for key in found)
    store.pull({"x": (tied := torch.zeros(4)), "y": tied})
    assert torch.equal(tied, b)


def test_a_state_that_does_not_fit_the_version_is_left_alone(store):
    store.publish({"module.a": torch.ones(2), "b": torch.ones(2, 3), "n": torch.ones(2).long()})
    for key, wrong, error, text in (
        ("a", torch.zeros(2), mon.MismatchError, "version 1 has no key 'a'; it has 'module.a'"),
        ("b", torch.zeros(3, 2), mon.MismatchError, r"'b' has the shape \(3, 2\) here, but \(2, 3"),
        ("n", torch.zeros(2), mon.MismatchError, "'n' has the dtype torch.float32 here"),
        ("b", torch.zeros(1).expand(2, 3), ValueError, "'b' is an expanded view"),
        ("b", torch.zeros(2, 3, device="meta"), TypeError, "'b' is neither on the CPU nor"),
        ("b", [0.0], TypeError, "'b' is no tensor, but of the type list"),
        (3, torch.zeros(2), TypeError, "must be strings, but one is 3"),
    ):
        with pytest.raises(error, match=text):
            store.pull({"module.a": (first := torch.zeros(2)), key: wrong})
        assert not first.any()


def test_bad_arguments_leave_no_version(store):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for state, error, text in (
        (torch.nn.Linear(1, 1), TypeError, r"such as model.state_dict\(\), not Linear"),
        ({"step": 3}, TypeError, "'step' is no tensor"),
        ({"a": torch.eye(2).to_sparse()}, TypeError, "'a' is not a dense tensor"),
        ({"a": freed}, ValueError, "'a' has a storage that was freed"),
    ):
        with pytest.raises(error, match=text):
            store.publish(state)
    with pytest.raises(TypeError, match="'min_version' must be an integer, not float"):
        store.pull({}, 1.5)
    with pytest.raises(ValueError, match="'min_version' must be zero or more"):
        store.pull({}, -1)
    assert store.version == 0
    assert store.publish({}) == store.pull({}) == 1


def test_it_travels_between_ranks_and_to_a_forked_child(ranks):
    def use(rank):
        stores = [mon.WeightStore() if rank == 0 else None]
        mon.broadcast_object_list(stores, 0)
        if rank == 1:
            stores[0].publish(make_state(5))
        mon.barrier()
        if (child := os.fork()) == 0:
            os._exit(pull_value(stores[0])[1])
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), pull_value(stores[0])

    assert ranks(3, hosts=[0, 1, 0]).run(use) == [(5, (1, 5))] * 3


@pytest.mark.slow
def test_a_version_outlives_its_publisher_on_the_host_of_a_job(job_hosts, store):
    def pull(self, store):
        return pull_value(store, MIB)

    with job_hosts.slice(hosts=slice(1, 3)).spawn_procs({"gpus": 2}) as readers:
        with job_hosts.slice(hosts=0).spawn_procs({"gpus": 1}) as procs:
            publisher = procs.spawn("publisher", Runner)
            publisher.run.call_one(lambda self, s: s.publish(make_state(7, MIB)), store).get(60)
        assert values(readers.spawn("readers", Runner).run.call(pull, store)) == [(1, 7)] * 4
    state = make_state(0, MIB)
    assert pickle.loads(pickle.dumps(store)).pull(state) == 1 and value_of(state) == 7


def test_closing_a_handle_disturbs_no_other_thread(trio):
    def use(rank):
        def loop():
            for _ in range(40):
                with pickle.loads(pickled) as handle:
                    assert pull_value(handle) == (1, 1)
                time.sleep(0.001)

        pickled = pickle.dumps(kept.store)
        kept.store.close()
        sys.setswitchinterval(1e-4)
        with ThreadPoolExecutor(3) as threads:
            for future in [threads.submit(loop) for _ in range(3)]:
                future.result()

    trio.run(publish, 1, on=[0])
    trio.run(use, on=[1])


def test_close_lets_another_threads_pull_finish_its_copy(ranks):
    def pull_and_close(rank):
        def slow_run(*arguments, **options):
            threading.Thread(target=kept.store.close).start()
            time.sleep(0.5)
            run(*arguments, **options)

        run, tensors.Copies.run, state = tensors.Copies.run, slow_run, make_state(0)
        with contextlib.suppress(mon.MeshError):
            kept.store.pull(state)
        return value_of(state)

    world = ranks(2, init=False)
    share_store(world)
    world.run(publish, 1, on=[0])
    world.start(pull_and_close, on=[1])
    assert world.is_busy(1, 0.2)
    world.run(lambda rank: kept.store.close(), on=[0])
    assert world.results(on=[1]) == [1]
