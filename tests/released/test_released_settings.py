"""A release's settings are still read, and `mesh run` still gives its ranks the same variables."""

import os
import shlex
import sys
import time
import warnings
from unittest import mock

import psutil
import pytest
import torch
from support.system import run

import mesh as mon
from released import compare, settings
from released.records import CHECKOUT, RELEASES, each_release, stored

SWITCH = (["0", "1"], "maybe")
SECONDS = (["30", "2.5"], "soon")
# For each setting, values that `init` takes and one that it refuses.
VALIDATED = {
    "MESH_BUFFER_LIMIT": (["0", "4096", "64K", "256M", "1G"], "lots"),
    "MESH_LINGER": SECONDS,
    "MESH_STARTUP_TIMEOUT": SECONDS,
    "MESH_WARN_AFTER": SECONDS,
    "MESH_DIRECT_COPY": SWITCH,
    "MESH_AGREE": SWITCH,
    "MESH_CUDA_IPC": SWITCH,
    "MESH_OVERLAP": (["auto", "0", "1"], "maybe"),
    "MESH_TUNING": ([""], "no_such_name=1K"),  # Its names are documented as free to change.
}
# These take any text, so each has a test of its own below.
FREE_TEXT = {"MESH_ADDRESS", "MESH_HOST_ID", "MESH_CACHE_DIR", "CXX", "MESH_WERROR", "MESH_NVCC"}


@each_release
def test_every_setting_is_checked_here_and_documented_with_the_same_default(release):
    defaults = stored(release, "settings")
    assert defaults.keys() <= VALIDATED.keys() | FREE_TEXT
    assert compare.value_breaks(defaults, settings.documented_defaults()) == []


def test_mesh_run_sets_the_same_variables():
    today = settings.rank_variables()
    for release in RELEASES:
        for was, now in zip(stored(release, "rank_variables"), today, strict=True):
            assert compare.value_breaks(was, now) == [], release


@pytest.mark.parametrize("name", VALIDATED)
def test_init_reads_and_validates(name, ranks):
    def body(rank, good, bad):
        with mock.patch.dict(os.environ, {name: bad}), pytest.raises(ValueError, match=name):
            mon.init()
        for value in good:
            with mock.patch.dict(os.environ, {name: value}):
                mon.init()
                mon.shutdown()
        return "done"

    assert ranks(1, init=False).run(body, *VALIDATED[name]) == ["done"]


def test_senders_wait_past_the_buffer_limit(ranks):
    def body(rank):
        if rank == 1:
            return mon.recv_object(0, tag=1)
        mon.send(torch.zeros(1 << 20), 1)  # One message is always taken.
        with pytest.raises(mon.MeshTimeoutError):
            mon.send(torch.zeros(1 << 20), 1, timeout=0.3)
        mon.send_object("the sender waited", 1, tag=1)

    assert ranks(2, {"MESH_BUFFER_LIMIT": "1M"}).run(body)[1] == "the sender waited"


def test_shutdown_waits_as_long_as_the_linger(ranks):
    def body(rank):
        mon.isend(torch.zeros(1 << 22), 1)
        start = time.monotonic()
        with pytest.warns(RuntimeWarning, match="dropped"):
            mon.shutdown()
        return time.monotonic() - start

    assert 0.2 <= ranks(2, {"MESH_LINGER": "0.25"}).run(body, on=[0])[0] < 15


def test_init_gives_up_after_the_startup_timeout(ranks):
    def body(rank):
        start = time.monotonic()
        with pytest.raises(mon.MeshTimeoutError):
            mon.init()
        return time.monotonic() - start

    world = ranks(2, {"MESH_STARTUP_TIMEOUT": "0.25"}, init=False)
    assert 0.2 <= world.run(body, on=[0])[0] < 15


def test_a_long_wait_warns(ranks):
    def body(rank):
        with warnings.catch_warnings(record=True) as caught, pytest.raises(mon.MeshTimeoutError):
            warnings.simplefilter("always")
            mon.recv(torch.zeros(1), 1, timeout=1)
        return " ".join(str(warning.message) for warning in caught)

    assert "rank 1" in ranks(2, {"MESH_WARN_AFTER": "0.1"}).run(body, on=[0])[0]


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_ranks_with_different_host_ids_connect_at_the_given_address(hosts, ranks):
    def body(rank):
        os.environ.update(MESH_HOST_ID=hosts[rank], MESH_ADDRESS="127.0.0.2")
        mon.init()
        mon.sendrecv(torch.ones(1), 1 - rank, torch.zeros(1), 1 - rank)
        return any(c.laddr.ip == "127.0.0.2" for c in psutil.Process().net_connections("tcp"))

    assert any(ranks(2, init=False).run(body)) == (hosts == "ab")


def test_the_build_takes_its_folder_its_compiler_and_werror(tmp_path):
    # This compiler passes CMake's checks and then refuses mesh's sources, so no build is awaited.
    compiler, log, cache = (tmp_path / name for name in ("compiler", "log", "cache"))
    compiler.write_text(
        "#!/bin/sh\n"
        f'case "$*" in */csrc*) echo "$PWD $*" >> {shlex.quote(str(log))}; exit 1;; esac\n'
        f'exec {os.environ.get("CXX") or "c++"} "$@"\n'
    )
    compiler.chmod(0o755)
    env = {"MESH_CACHE_DIR": str(cache), "CXX": str(compiler), "MESH_WERROR": "1"}
    run(sys.executable, "-c", "import mesh; mesh.init()", env=env, status=1)
    folder, *options = log.read_text().splitlines()[0].split()
    assert folder.startswith(str(cache)) and "-Werror" in options


def test_the_package_still_names_the_setting_for_nvcc():
    # It takes effect only with a CUDA build of torch and a GPU's driver.
    assert any('"MESH_NVCC"' in path.read_text() for path in (CHECKOUT / "mesh").rglob("*.py"))
