import pickle

import pytest
import torch
from support import gpu
from support.weights import held_bytes, kept, make_state, pull_value, share_store

import mesh as mon
from mesh.rdma import RDMABuffer

pytestmark = gpu.available
COUNT = 100_000


def through_host():
    return 0 if gpu.REAL else gpu.counter("bytes_through_host")


def publish(rank, value):
    state = make_state(value, COUNT, device=mon.get_device())
    before = through_host()
    gpu.sleep(0.02)  # The copy has to follow this stream, and must have ended on return.
    version = kept.store.publish(state)
    for tensor in state.values():
        tensor.zero_()
    return version, through_host() - before


@pytest.mark.parametrize("route", gpu.routes())
def test_weights_stay_on_the_gpus_of_a_host(ranks, route):
    def pull(rank):
        state = make_state(-1, COUNT, device=mon.get_device())
        before = through_host()
        kept.store.pull(state)
        return through_host() - before

    world = ranks(2, gpus=route)
    share_store(world)
    for value in (1, 2, 3, 4):
        ((version, moved),) = world.run(publish, value, on=[0])
        assert version == value and moved < 1000
        assert held_bytes(world.pid(0)) < COUNT
        (own,), (other,) = world.run(pull, on=[0]), world.run(pull, on=[1])
        assert own < 1000 and (other < 1000 or route == "hosts")
        pulled = world.run(lambda rank: pull_value(kept.store, COUNT, mon.get_device()))
        assert pulled == [(value, value)] * 2
    assert world.run(lambda rank: pull_value(kept.store, COUNT)) == [(4, 4)] * 2


@pytest.mark.parametrize("ipc", ["1", "0"])
def test_devices_dtypes_and_layouts_may_differ(ranks, ipc):
    def transfer(rank):
        device, whole = mon.get_device(), torch.arange(60.0).view(6, 10)
        if rank == 0:
            on_gpu = whole.to(device)
            kept.store.publish({"gpu": on_gpu, "tied": on_gpu, "cpu": whole, "t": on_gpu.t()})
        for place in (device, "cpu"):
            found = {
                "gpu": torch.zeros(6, 10, dtype=torch.float16).to(place),
                "tied": torch.zeros(10, 6).to(place).t(),
                "cpu": torch.zeros(6, 10).to(place),
                "t": torch.zeros(10, 6).to(place),
            }
            kept.store.pull(found)
            found["t"] = found["t"].t()
            assert all(torch.equal(value.cpu().float(), whole) for value in found.values())

    world = ranks(2, {"MESH_CUDA_IPC": ipc}, gpus="shared")
    share_store(world)
    world.run(transfer)


@pytest.mark.parametrize("ending", ["kill", "close"])
def test_weights_on_a_gpu_end_with_their_publisher(ranks, ending):
    def fail(rank):
        for device in (mon.get_device(), "cpu"):
            with pytest.raises(mon.PeerDiedError, match=r"version 1 that rank 1, .* is lost"):
                pull_value(kept.store, COUNT, device)

    world = ranks(2, gpus="shared")
    share_store(world)
    world.run(publish, 1, on=[1])
    world.kill(1) if ending == "kill" else world.run(lambda rank: kept.store.close(), on=[1])
    world.run(fail, on=[0])


@pytest.mark.parametrize("route", gpu.routes())
def test_an_rdma_buffer_on_a_gpu(ranks, route):
    def create(rank):
        kept.data = torch.arange(COUNT + 0.0).to(mon.get_device())
        return pickle.dumps(RDMABuffer(kept.data))

    def add_one(rank, pickled, place):
        buffer = pickle.loads(pickled)
        found = torch.zeros(COUNT).to(mon.get_device() if place == "gpu" else place)
        before = through_host()
        buffer.read_into(found).get()
        moved = through_host() - before
        found += 1
        before = through_host()
        buffer.write_from(found).get()
        return moved + through_host() - before

    world = ranks(2, gpus=route)
    (pickled,) = world.run(create, on=[0])
    for rank in (0, 1):
        (moved,) = world.run(add_one, pickled, "gpu", on=[rank])
        assert moved < 1000 or (rank, route) == (1, "hosts")
        world.run(add_one, pickled, "cpu", on=[rank])
    (data,) = world.run(lambda rank: kept.data.cpu(), on=[0])
    assert torch.equal(data, torch.arange(COUNT + 0.0) + 4)
