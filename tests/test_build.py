"""The builder, on a copy of it whose CMake project takes a moment instead of minutes."""

import errno
import os
import runpy
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.system import (
    ROOT,
    eventually,
    forbid_system_calls,
    may_unshare,
    needs_seccomp,
    run,
    started,
)

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(quick NONE)
add_custom_target(_C
  COMMAND sh -c "echo built >> $ENV{LOG}; sleep $ENV{PAUSE}; cp /bin/sh _C.so" VERBATIM)
"""


@pytest.fixture
def builder(tmp_path, monkeypatch):
    (tmp_path / "mesh/csrc").mkdir(parents=True)
    (tmp_path / "mesh/csrc/code.cpp").write_text("one")
    (tmp_path / "mesh/CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "mesh/_bootstrap").mkdir()
    shutil.copy(ROOT / "mesh/_bootstrap/cgroups.py", tmp_path / "mesh/_bootstrap")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.11.0'")
    (tmp_path / "log").touch()
    for name, value in {
        "PYTHONPATH": tmp_path,
        "XDG_CACHE_HOME": tmp_path / "cache",
        "LOG": tmp_path / "log",
        "PAUSE": 0.3,
    }.items():
        monkeypatch.setenv(name, str(value))
    return sys.executable, shutil.copy(ROOT / "mesh/_build.py", tmp_path / "mesh")


@pytest.mark.parametrize(
    ("limits", "jobs"),
    [
        ({}, 12),
        ({"cpu.max": "350000 100000"}, 3),
        ({"memory.max": str(5 << 30)}, 2),
        ({"memory.max": "1"}, 1),
    ],
)
def test_the_build_keeps_within_its_cgroup(builder, tmp_path, monkeypatch, limits, jobs):
    for name, text in {"memberships": "0::/", **limits}.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "mesh/_bootstrap/cgroups.py").open("a") as file:
        file.write(f"_CGROUPS = Path({str(tmp_path)!r}); _MEMBERSHIPS = _CGROUPS / 'memberships'")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    assert runpy.run_path(builder[1])["_parallel_jobs"]() == jobs


def builds(tmp_path):
    return (tmp_path / "log").read_text().count("built")


def test_many_processes_build_once_and_again_for_new_sources_or_a_new_torch(builder, tmp_path):
    with ExitStack() as stack:
        processes = [stack.enter_context(started(*builder)) for _ in range(4)]
        paths = {process.communicate()[0] for process in processes}
    assert len(paths) == builds(tmp_path) == 1
    assert run(*builder).stderr == ""
    (tmp_path / "torch/version.py").write_text("__version__ = '2.12.0'")
    assert "compiling for torch-2.12.0" in run(*builder).stderr
    (tmp_path / "mesh/csrc/code.cpp").write_text("two")
    assert run(*builder).stdout not in paths and builds(tmp_path) == 3


def forbid_flock():
    """Lustre does this, unless it is mounted with the option flock."""
    forbid_system_calls(["flock"], errno.ENOSYS)


@needs_seccomp
@pytest.mark.skipif(not may_unshare("--net"), reason="needs a network namespace")
def test_without_flock_each_host_builds_once_and_leaves_the_other_alone(builder, tmp_path):
    options = {"preexec_fn": forbid_flock, "env": {"PAUSE": "1"}}
    with ExitStack() as stack:
        processes = [stack.enter_context(started(*builder, **options)) for _ in range(3)]
        eventually(lambda: builds(tmp_path) == 1)
        processes.append(stack.enter_context(started("unshare", "--net", *builder, **options)))
        (path,) = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 4 and builds(tmp_path) <= 2
    assert {entry.name for entry in tmp_path.glob("cache/mesh/*")} == {
        "lock",
        Path(path.strip()).name,
    }


def test_hosts_with_another_processor_or_library_get_their_own_file(builder, tmp_path):
    python, path = builder
    older = tmp_path / "libstdc++.so.6.0.25"
    run(
        "c++", "-shared", "-nostdlib", "-xc", "/dev/null", "-Wl,-soname,libstdc++.so.6", "-o", older
    )
    start = "import ctypes, os, platform, runpy; {}; runpy.run_path({!r}, run_name='__main__')"
    hosts = ["pass", "platform.machine = lambda: 'other'", "os.confstr = lambda _: 'glibc 2.0'"]
    hosts += ["os.environ['CXXFLAGS'] = '-march=native'", f"ctypes.CDLL({str(older)!r})"]
    built = {run(python, "-c", start.format(h, path), env={"PAUSE": "0"}).stdout for h in hosts}
    assert len(built) == len(hosts)


def test_a_wheels_extension_serves_each_build_of_its_torch_and_no_other(builder, tmp_path):
    def start_with(version, commit):
        fields = f"__version__ = {version!r}\ngit_version = {commit!r}"
        (tmp_path / "torch/version.py").write_text(fields)
        return run(*builder, env={"PAUSE": "0"})

    loaded = runpy.run_path(str(builder[1]))
    (tmp_path / "torch/version.py").write_text("__version__ = '2.11.0+cpu'\ngit_version = 'aa'")
    shipped = tmp_path / "mesh/prebuilt" / loaded["portable_name"](tmp_path / "torch")
    shipped.parent.mkdir()
    shipped.write_bytes(loaded["with_checksum"](b"an extension"))
    assert start_with("2.11.0+cu130", "aa").stdout.strip() == str(shipped)
    assert builds(tmp_path) == 0
    for version, commit in [("2.11.1", "aa"), ("2.11.0", "bb")]:
        said = start_with(version, commit).stderr
        assert f"official builds of torch 2.11.0, and none for your torch {version}" in said
    assert builds(tmp_path) == 2


def test_a_killed_build_blocks_nobody(builder, tmp_path):
    with started(*builder, env={"PAUSE": "100"}):
        eventually(lambda: builds(tmp_path) == 1)
    assert run(*builder).stdout.strip().endswith(".so")
    assert not list(tmp_path.glob("cache/mesh/building-*"))


def test_a_missing_compiler_gets_a_plain_message(builder):
    assert run(*builder, env={"PATH": "/nowhere"}, status=1).stderr.endswith(
        "Install one (apt install g++), or set CXX\n"
    )


def test_a_damaged_extension_is_built_again(builder, tmp_path):
    extension = Path(run(*builder, env={"PAUSE": "0"}).stdout.strip())
    whole = extension.read_bytes()
    middle = len(whole) // 2
    for damaged in (
        b"",
        whole[:middle],
        whole[:middle] + bytes(len(whole) - middle),
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
    ):
        extension.write_bytes(damaged)
        assert "is damaged" in run(*builder, env={"PAUSE": "0"}).stderr
        assert extension.read_bytes() == whole
    shutil.copy("/bin/sh", extension)  # It is whole but has no checksum, as after `strip`.
    assert run(*builder).stderr == "" and builds(tmp_path) == 5


@pytest.mark.skipif(not may_unshare("--mount"), reason="needs a mount namespace")
def test_a_cache_on_a_noexec_mount_is_named_before_compiling(builder, tmp_path):
    (tmp_path / "cache").mkdir()
    mount = 'mount -t tmpfs -o noexec tmpfs "$XDG_CACHE_HOME" && exec "$@"'
    errors = run("unshare", "--mount", "sh", "-c", mount, "sh", *builder, status=1).stderr
    assert "mounted noexec" in errors and "MESH_CACHE_DIR" in errors and builds(tmp_path) == 0
