"""Installs mesh as a user would, outside the checkout. Run with `make test-install`."""

import json
import os
import shutil
import sys

import pytest
from support.system import EXAMPLES, ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
PYTHON = "{}.{}".format(*sys.version_info)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    for step in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -qm test",
    ):
        run("git", *step.split(), cwd=repository)
    run(sys.executable, "-m", "build", "--outdir", folder, repository, timeout=300)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{repository}",
    }


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """A virtual environment that has torch, and nothing of mesh's."""
    home = tmp_path_factory.mktemp("user")
    run(sys.executable, "-m", "venv", home / "venv")
    run(home / "venv/bin/pip", "install", "torch==2.13.0", "setuptools>=70.1", timeout=800)
    return home


def torch_files(home):
    package = next(home.glob("venv/lib/*/site-packages/torch"))
    return {
        path: path.stat().st_mtime_ns
        for path in package.rglob("*")
        if path.suffix in (".py", ".so")
    }


@pytest.mark.parametrize("isolated", [False, True], ids=["not isolated", "isolated"])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_the_ring_and_leaves_torch_alone(sources, user, source, isolated):
    tools, options = (
        user / "venv/bin",
        {"cwd": user, "env": {"MESH_CACHE_DIR": str(user / "cache")}, "timeout": 800},
    )
    before = torch_files(user)
    run(tools / "pip", "uninstall", "-y", "mesh-comm")
    run(
        tools / "pip",
        "install",
        "--no-cache-dir",
        *[] if isolated else ["--no-build-isolation"],
        sources[source],
        **options,
    )
    # Where the build could see torch, the package brings its extension along.
    assert bool(list(user.glob("venv/lib/*/site-packages/mesh/prebuilt/*.so"))) == (
        source != "wheel" and not isolated
    )
    shutil.copy(EXAMPLES / "ring.py", user)
    assert run(tools / "mesh", "run", "-n", 2, "ring.py", **options).stdout.count("of 2 got") == 2
    assert torch_files(user) == before


def trainers_results(tools, folder, *flags, **options):
    shutil.copytree(ROOT / "tests/integrations/unedited", folder)
    run(tools / "mesh", "run", "-n", 2, *flags, "with_trainer.py", ".", cwd=folder, **options)
    return json.loads((folder / "0.json").read_text())


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["manylinux", "git"])
def test_a_fresh_install_runs_an_unedited_trainer_on_mesh(sources, tmp_path, source):
    tools, cache = tmp_path / "venv/bin", tmp_path / "cache"
    environment = {"MESH_CACHE_DIR": str(cache)}
    if source == "manylinux":
        wheels = [ROOT / "tools/wheels.py", "--python", PYTHON, "--torch", "2.13.0"]
        run(sys.executable, *wheels, timeout=1200)
        package = max(ROOT.glob(f"dist/*-cp{PYTHON.replace('.', '')}-*.whl"), key=os.path.getmtime)
        environment["PATH"] = str(tools)  # It has no compiler.
    else:
        package = sources["git"]
    run(sys.executable, "-m", "venv", tools.parent)
    others = ["torch==2.13.0", "transformers==5.27.1", "accelerate"]
    run(tools / "pip", "install", *others, package, timeout=800)

    options = {"env": environment, "timeout": 800}
    losses, _, carrier = trainers_results(tools, tmp_path / "ours", "--drop-in", **options)
    expected, _, gloo = trainers_results(tools, tmp_path / "theirs", **options)
    assert (carrier, gloo) == ("mesh", "torch")
    assert len(losses) > 2 and losses == pytest.approx(expected, rel=1e-6)
    assert cache.exists() == (source == "git")
