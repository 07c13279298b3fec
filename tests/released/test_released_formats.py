"""What users stored with a release still opens, and their readers can read what mesh writes now."""

import functools
import io
import json
import runpy
import sys

import pytest

from released import compare, loaders, outputs
from released.records import RELEASES, TRAINING_BENCHMARK, each_release, stored


@each_release
def test_a_stored_loader_state_resumes_with_the_same_batches(release, ranks):
    cases = stored(release, "loaders")
    start = functools.cache(ranks)
    for name, case in cases.items():
        world = start(case["state"]["world_size"])
        assert world.run(lambda rank, case: loaders.resume(case), case) == case["resumed"], name
        # A later version of the state may have more keys, but must keep all that was saved.
        saved = {key: value for key, value in case["state"].items() if key != "version"}
        for state in world.run(lambda rank, case: loaders.state_after_loading(case), case):
            assert compare.value_breaks(saved, state) == [], name
            assert state["version"] >= case["state"]["version"], name


def assert_fits_every_release(name, report):
    breaks = {release: compare.json_breaks(stored(release, name), report) for release in RELEASES}
    assert breaks == {release: [] for release in RELEASES}


def test_the_json_of_mesh_bench():
    assert_fits_every_release("bench", outputs.bench())


def test_the_json_of_mesh_status():
    assert_fits_every_release("status", outputs.status())


def test_the_json_of_the_training_benchmark(ranks, tmp_path):
    def body(rank, path):
        sys.stdout = io.StringIO()
        main = runpy.run_path(str(TRAINING_BENCHMARK))["main"]
        # The whole benchmark takes a minute, and it has no flag that shortens it.
        first_model = next(iter(main.__globals__["MODELS"].items()))
        main.__globals__.update(MODELS=dict([first_model]), ROUNDS=1)
        sys.argv = [TRAINING_BENCHMARK.name, "--json", str(path)]
        main()

    ranks(2, init=False).run(body, tmp_path / "out.json")
    assert_fits_every_release("training_step", json.loads((tmp_path / "out.json").read_text()))


@each_release
@pytest.mark.filterwarnings("error")
def test_a_stored_benchmark_can_be_plotted(release, tmp_path):
    # No command plots a stored file, so this one test has to use a private module.
    from mesh._bench.plot import plot

    plot(stored(release, "bench"), tmp_path / "out.svg")
    drawing = (tmp_path / "out.svg").read_text()
    assert all(label in drawing for label in ("message", "all_reduce", "times as fast as Gloo"))
