"""MESH_SECRET keeps the ranks' keys out of the store, and keeps other ranks out of the job."""

import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mesh as mon
from mesh._bootstrap import engine

SECRET = "a secret to look for"


def test_neither_the_secret_nor_a_key_is_stored_and_keys_depend_on_it(ranks, tmp_path):
    def body(rank):
        with mock.patch.object(engine, "create_engine", wraps=engine.create_engine) as spy:
            mon.init(store=dist.FileStore(str(tmp_path / "store"), -1))
        mon.all_reduce(total := torch.ones(1))
        bootstrap, _, settings = spy.call_args.args
        keys = [peer.key for peer in bootstrap.peers]
        assert SECRET.encode() not in pickle.dumps((bootstrap.peers, settings))
        with mock.patch.dict(os.environ, MESH_SECRET=""):
            assert not set(keys) & {peer.key for peer in bootstrap.peers}
        return total.item(), tuple(keys)

    world = ranks(3, {"MESH_SECRET": SECRET}, hosts=[0, 1, 2], init=False)
    ((total, keys),) = set(world.run(body))
    assert total == 3 and len(set(keys)) == 3 and {len(key) for key in keys} == {32}
    stored = (tmp_path / "store").read_bytes()
    for hidden in (SECRET.encode(), *keys):
        assert hidden not in stored and hidden.hex().encode() not in stored


@pytest.mark.parametrize(
    ("secrets", "texts"),
    [
        (["a", "b", "a"], ["rank 0 and rank 1 do", "rank 1 and rank 0 do", "rank 2 and rank 1 do"]),
        (["a", "", "a"], ["rank 1 do", "which is not set for rank 1", "rank 1 do"]),
        (["", "a", "a"], ["ranks 1, 2 do .* not set for rank 0", "rank 0 do", "rank 0 do"]),
    ],
)
def test_ranks_with_different_secrets_say_so_and_can_try_again(ranks, secrets, texts):
    def refused(rank):
        os.environ["MESH_SECRET"] = secrets[rank]
        with pytest.raises(mon.MeshError, match=texts[rank]) as caught:
            mon.init()
        assert "not have the same MESH_SECRET" in str(caught.value)

    def accepted(rank):
        os.environ["MESH_SECRET"] = "a third"
        mon.init()
        mon.all_reduce(total := torch.ones(1))
        return total.item()

    world = ranks(3, {"MESH_JOB_ID": ""}, hosts=[0, 1, 2], init=False)
    world.start(refused, on=[0, 1])
    world.results(on=[1])  # It does not wait for the rank that has yet to come.
    world.start(refused, on=[2])
    world.results(on=[0, 2])
    assert world.run(accepted) == [3] * 3


def test_an_unsigned_entry_is_not_decoded(ranks, tmp_path):
    def body(rank):
        with (
            mock.patch("json.loads", side_effect=AssertionError),
            pytest.raises(mon.MeshError, match="rank 0 and rank 1 do not have the same"),
        ):
            mon.init(store=dist.FileStore(str(tmp_path / "store"), -1))

    world = ranks(2, {"MESH_SECRET": SECRET}, init=False)
    world.start(body, on=[0])
    store = dist.FileStore(str(tmp_path / "store"), -1)
    store.set(f"mesh/{store.get('mesh/generation').decode()}/peer/1", b"\xff{" * 100)
    world.results(on=[0])
