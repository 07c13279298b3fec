"""RDMABuffer, between two processes that share nothing but a pickled handle."""

import asyncio
import ctypes
import dataclasses
import gc
import os
import pickle
import signal
import weakref

import psutil
import pytest
import torch
from support.actors import Runner
from support.system import eventually
from support.weights import MIB, kept

import mesh as mon
from mesh._rdma import service as rdma_service
from mesh.rdma import RDMABuffer


@pytest.fixture(params=["shared memory", "hosts"])
def pair(request, ranks):
    return ranks(2, hosts=[0, 1] if request.param == "hosts" else None, init=False)


def share(pair, make):
    """Rank 0 has `kept.data`, and both have `kept.buffer`."""

    def create(rank):
        kept.data = make()
        kept.buffer = RDMABuffer(kept.data)
        return pickle.dumps(kept.buffer)

    (pickled,) = pair.run(create, on=[0])
    pair.run(lambda rank: setattr(kept, "buffer", pickle.loads(pickled)), on=[1])


def noise(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


def test_reads_and_writes_of_any_size(pair):
    def access(rank, size):
        found = torch.full((size + 3,), 7, dtype=torch.uint8)
        kept.buffer.read_into(found).get()
        assert torch.equal(found[:size], noise(size)) and found[size:].eq(7).all()
        kept.buffer.write_from(noise(size, 1)).get()
        kept.buffer.write_from(noise(size // 2, 2)).get()
        return kept.buffer.size(), kept.buffer.backend

    (is_remote,) = pair.run(lambda rank: "MESH_HOST_ID" in os.environ, on=[0])
    route = os.environ.get("MESH_TRANSPORT", "tcp") if is_remote else "shm"
    for size in (1, 33, 32 << 10, (256 << 10) + 1, 9 * MIB + 5):
        share(pair, lambda size=size: noise(size))
        assert pair.run(access, size, on=[1]) == [(size, route)]
        (data,) = pair.run(lambda rank: kept.data, on=[0])
        assert torch.equal(data, torch.cat([noise(size // 2, 2), noise(size, 1)[size // 2 :]]))


def test_many_accesses_at_once_keep_their_order(pair):
    def access(rank):
        sources = [torch.full((20_000,), float(i)) for i in range(300)]
        found = [torch.empty(20_000) for _ in sources]
        futures = []
        for source, target in zip(sources, found, strict=True):
            futures += [kept.buffer.write_from(source), kept.buffer.read_into(target)]
        for future in futures:
            future.get()
        return all(map(torch.equal, sources, found))

    share(pair, lambda: torch.zeros(20_000))
    assert pair.run(access, on=[1]) == [True]


def test_access_works_while_the_owner_holds_the_gil(pair):
    def hold_the_gil(rank):
        ctypes.PyDLL(None).pause()

    def access(rank):
        kept.buffer.write_from(torch.ones(MIB), timeout=20).get()
        kept.buffer.read_into(found := torch.zeros(MIB), timeout=20).get()
        kept.buffer.drop().get(20)
        return found.sum().item()

    share(pair, lambda: torch.zeros(MIB))
    pair.start(hold_the_gil, on=[0])
    assert pair.is_busy(0, 0.2)
    assert pair.run(access, on=[1]) == [MIB]


def test_the_owner_checks_the_bounds(pair):
    def overreach(rank):
        with pytest.raises(ValueError, match="'dst' has 399 bytes, but the buffer has 400"):
            kept.buffer.read_into(torch.zeros(399, dtype=torch.uint8))
        with pytest.raises(ValueError, match="'src' has 404 bytes, but the buffer has 400"):
            kept.buffer.write_from(torch.ones(101))
        kept.buffer._window = dataclasses.replace(kept.buffer._window, size=404)
        for access in (kept.buffer.read_into, kept.buffer.write_from):
            with pytest.raises(ValueError, match=r"404 bytes .* do not lie within .* has 400"):
                access(torch.ones(101)).get()

    share(pair, lambda: torch.zeros(200)[:100])
    pair.run(overreach, on=[1])
    assert pair.run(lambda rank: kept.data._base.count_nonzero().item(), on=[0]) == [0]


@pytest.mark.parametrize("dropper", [0, 1])
def test_drop_ends_access_and_frees_the_tensor(pair, dropper):
    def forget(rank):
        kept.storage = weakref.ref(kept.data.untyped_storage())
        del kept.data
        gc.collect()
        assert kept.storage() is not None

    def access(rank):
        for call in (kept.buffer.read_into, kept.buffer.write_from):
            with pytest.raises(mon.MeshError, match=r"buffer of .*process \d+.* been dropped"):
                call(torch.zeros(100)).get()

    share(pair, lambda: torch.zeros(100))
    pair.run(forget, on=[0])
    pair.run(lambda rank: [kept.buffer.drop().get() for _ in range(2)], on=[dropper])
    pair.run(access)
    pair.run(lambda rank: eventually(lambda: kept.storage() is None), on=[0])


def test_a_drop_during_accesses_never_shows_freed_memory(pair):
    def access(rank):
        found = torch.empty(16 * MIB)
        with pytest.raises(mon.MeshError, match="has been dropped"):
            while True:
                kept.buffer.read_into(found).get()
                assert found.eq(1).all()
                kept.buffer.write_from(found).get()

    def drop(rank):
        kept.buffer.drop().get()
        del kept.data  # This unmaps it, so a further access would crash the process.

    share(pair, lambda: torch.ones(16 * MIB))
    pair.start(access, on=[1])
    assert pair.is_busy(1, 0.3)
    pair.run(drop, on=[0])
    pair.results(on=[1])
    assert pair.run(lambda rank: rank) == [0, 1]


def test_a_stopped_owner_times_out_and_a_dead_one_is_named(pair):
    def time_out(rank):
        kept.found = torch.zeros(MIB)
        with pytest.raises(mon.MeshTimeoutError, match=r"read the buffer of .* timeout of 0.1 s"):
            kept.buffer.read_into(kept.found, timeout=0.1).get()

    def go_on(rank):
        kept.buffer.read_into(found := torch.zeros(MIB)).get()
        return found.sum().item(), kept.found.sum().item()

    def lose(rank):
        for future in (kept.future, kept.buffer.write_from(torch.ones(1))):
            with pytest.raises(mon.PeerDiedError, match=rf"process {owner} .* has ended"):
                future.get(20)

    owner = pair.pid(0)
    share(pair, lambda: torch.ones(MIB))
    pair.run(lambda rank: kept.buffer.read_into(torch.zeros(MIB)).get(), on=[1])
    pair.stop(0)
    pair.run(time_out, on=[1])
    pair.signal(0, signal.SIGCONT)
    assert pair.run(go_on, on=[1]) == [(MIB, 0)]  # The read that timed out has written nothing.
    pair.stop(0)
    pair.run(lambda rank: setattr(kept, "future", kept.buffer.read_into(kept.found)), on=[1])
    pair.kill(0)
    pair.run(lose, on=[1])


def test_a_tensor_that_has_moved_is_refused(pair):
    def access(rank):
        with pytest.raises(mon.MeshError, match="has other memory by now"):
            kept.buffer.read_into(torch.zeros(100)).get()

    share(pair, lambda: torch.zeros(100))
    pair.run(lambda rank: kept.data.resize_(MIB).numel(), on=[0])
    pair.run(access, on=[1])


def test_arguments_and_memoryviews(ranks):
    def check(rank):
        for bad, error, text in (
            (torch.zeros(0), ValueError, "cannot be empty"),
            (torch.zeros(4, 4).t(), ValueError, "must be contiguous"),
            (memoryview(bytes(8))[::2], ValueError, "must be contiguous"),
            (torch.zeros(4, device="meta"), TypeError, "neither on the CPU nor on a GPU"),
            (torch.eye(2).to_sparse(), TypeError, "not a dense tensor"),
            ([1.0], TypeError, "must be a tensor or a memoryview, not list"),
        ):
            with pytest.raises(error, match=text):
                RDMABuffer(bad)
        constant, found = RDMABuffer(memoryview(b"abcd")), bytearray(4)
        constant.read_into(memoryview(found)).get()
        with pytest.raises(ValueError, match="read-only"):
            constant.write_from(memoryview(b"x")).get()
        parameter = torch.nn.Parameter(torch.tensor(2.0))

        async def write():
            await RDMABuffer(parameter).write_from(torch.tensor([[3.0]]))

        asyncio.run(write())
        return found, parameter.item()

    assert ranks(1, init=False).run(check) == [(b"abcd", 3.0)]


def test_a_forked_child_reads_its_parents_buffer(ranks):
    def check(rank):
        buffer = RDMABuffer(data := torch.zeros(4))
        buffer.read_into(torch.zeros(4)).get()
        if (child := os.fork()) == 0:
            buffer.write_from(torch.ones(4)).get()
            gc.collect()
            os._exit(0)
        return os.waitpid(child, 0)[1], data.tolist()

    assert ranks(1, init=False).run(check) == [(0, [1.0] * 4)]


@pytest.mark.slow
def test_actors_on_other_hosts_use_the_scripts_buffer(job_hosts):
    async def add_one(self, buffer):
        await buffer.read_into(found := torch.empty(1000))
        await buffer.write_from(found + 1)
        return buffer.backend

    data = torch.arange(1000.0)
    buffer = RDMABuffer(data)
    with job_hosts.slice(hosts=slice(2)).spawn_procs({"gpus": 1}) as procs:
        actors = procs.spawn("actors", Runner)
        routes = {actors.slice(hosts=i).run_async.call_one(add_one, buffer).get(60) for i in (0, 1)}
    buffer.drop().get()
    assert torch.equal(data, torch.arange(1000.0) + 2)
    assert routes == {os.environ.get("MESH_TRANSPORT", "tcp")}


def test_idle_connections_between_hosts_give_their_buffers_back(ranks):
    def connect_and_write(rank):
        buffer, service = kept.buffer._window, rdma_service.services.own()
        kept.links = [service.connect(buffer.owner) for _ in range(10)]
        for link in kept.links:
            transfer = link.put(buffer.id, torch.ones(2 * MIB), 0)
            assert transfer.wait(20) and transfer.result() == b""

    pair = ranks(2, {"MESH_TRANSPORT": "tcp"}, hosts=[0, 1], init=False)
    share(pair, lambda: torch.zeros(2 * MIB))
    owner = psutil.Process(pair.pid(0))
    before = owner.memory_info().rss
    pair.run(connect_and_write, on=[1])
    eventually(lambda: owner.memory_info().rss < before + 10 * MIB)  # The rings have 40 MiB.
