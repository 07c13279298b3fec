"""Programs that know nothing of mesh give the same losses on it as on Gloo."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.system import MESH_RUN, run

import mesh as mon
from mesh._integrations import drop_in

UNEDITED = Path(__file__).with_name("unedited")
NOTICE = "mesh: drop-in mode"


def results_of(folder, start, program, *arguments, **options):
    folder.mkdir()
    errors = run(*start, UNEDITED / f"with_{program}.py", folder, *arguments, **options).stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)], errors


def compare(ours, theirs, name=None):
    for (losses, backend, carrier), (expected, gloos_name, gloo) in zip(ours, theirs, strict=True):
        assert len(losses) > 2 and losses == pytest.approx(expected, rel=1e-6)
        assert (backend, carrier, gloo) == (name or gloos_name, "mesh", "torch")


@pytest.mark.programs
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "program",
    ["ddp", "fsdp", "accelerate", "trainer", "lightning lightning ddp", "fabric lightning ddp"],
)
def test_the_losses_are_gloos(tmp_path, program):
    ours, errors = results_of(tmp_path / "a", [*MESH_RUN, "-n", 2, "--drop-in"], *program.split())
    compare(ours, results_of(tmp_path / "b", [*MESH_RUN, "-n", 2], *program.split())[0])
    assert errors.count(NOTICE) == 1


@pytest.mark.programs
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "program",
    ["lightning pytorch_lightning", "fabric lightning", "fabric lightning_fabric"],
)
def test_lightning_knows_the_strategy_by_name(tmp_path, script, program):
    importing = script("""
        import os, runpy, sys, mesh
        sys.argv.pop(0)
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0])
    """)
    start = [*MESH_RUN, "-n", 2, importing]
    ours, theirs = (
        results_of(tmp_path / f"on {s}", start, *program.split(), s)[0] for s in ("mesh", "ddp")
    )
    compare(ours, theirs, "mesh")


def test_a_rank_imports_torch_when_it_likes_and_its_children_get_the_mode_too(script, tmp_path):
    script("import builtins; builtins.was_customised = True", "sitecustomize.py")
    program = script("""
        import os, sys
        assert was_customised and "torch" not in sys.modules
        if not sys.argv[1:]:
            os.execv(sys.executable, [sys.executable, __file__, "as a child"])
        import torch.distributed as dist, torch
        dist.init_process_group()
        print(type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__)
    """)
    ended = run(*MESH_RUN, "-n", 1, "--drop-in", program, env={"PYTHONPATH": str(tmp_path)})
    assert (ended.stdout, ended.stderr.count(NOTICE)) == ("mesh._C\n", 1)


@pytest.mark.parametrize("default", ["gloo", "cpu:gloo,cuda:gloo", "cuda:gloo", None])
def test_each_way_to_ask_for_gloo_gets_mesh_and_keeps_its_name(ranks, default):
    def body(rank, installs):
        if installs:
            drop_in.install()
        dist.init_process_group(default)
        groups = [dist.new_group([0, 2], backend="gloo")] + [dist.group.WORLD] * (
            default != "cuda:gloo"
        )
        results = []
        for group in groups[rank == 1 :]:
            backend = group._get_backend(torch.device("cpu"))
            assert isinstance(backend, dist.ProcessGroupGloo) != installs
            dist.all_reduce(total := torch.tensor(rank + 1), group=group)
            dist.barrier(group)
            results.append((int(total), dist.get_backend(group), dist.get_backend_config(group)))
        if rank != 1:
            dist.monitored_barrier(groups[0])
        if rank == 0 and installs:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.05), groups[0])
            with pytest.raises(mon.MeshTimeoutError):
                dist.barrier(groups[0])
        return results

    assert ranks(3, init=False).run(body, True) == ranks(3, init=False).run(body, False)


@pytest.mark.skipif(
    not hasattr(dist.Backend, "_ensure_backend_registered"), reason="needs torch 2.14"
)
def test_torch_finds_the_backend_without_an_import(script):
    program = script("""
        import torch.distributed as dist
        dist.init_process_group("mesh", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        print(dist.get_backend())
    """)
    assert run(sys.executable, program).stdout == "mesh\n"
