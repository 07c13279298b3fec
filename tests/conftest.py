import importlib
import textwrap

import hypothesis
import pytest
from support import gpu
from support.ranks import NO_DIRECT_COPY, TINY, Pool, Ranks, start_server

from mesh.actor import proc_mesh
from mesh.job import ProcessJob

hypothesis.settings.register_profile(
    "mesh",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    # Time on a card is scarce, and shrinking starts new ranks for every failing example.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate]
    if gpu.REAL
    else [*hypothesis.Phase],
)
hypothesis.settings.load_profile("mesh")


def pytest_addoption(parser):
    help = "start the processes of `procs` and `own_procs` on the hosts of a ProcessJob"
    parser.addoption("--actors-on-job", action="store_true", help=help)


def pytest_sessionstart():
    importlib.import_module("mesh._native")  # Compiles, outside any test's time limit.
    gpu.build()
    start_server()


@pytest.fixture
def ranks():
    """Starts ranks that are killed after the test."""
    worlds = []

    def start(size, env=None, **options):
        worlds.append(Ranks(size, env, **options))
        return worlds[-1]

    yield start
    for world in worlds:
        world.close()


@pytest.fixture(params=["direct", "fallback", "hosts"])
def routed(request, ranks):
    """As `ranks`, once for each route that large data can take."""

    def start(size, env=None, **options):
        env = (NO_DIRECT_COPY if request.param == "fallback" else {}) | (env or {})
        return ranks(
            size, env, hosts=[0, 1, 1, 0, 2][:size] if request.param == "hosts" else None, **options
        )

    return start


@pytest.fixture(params=["after_backward", "overlapped", "hosts"])
def trainers(request, ranks):
    """As `ranks`, once for each way that gradients travel. Small models fill several buckets."""

    def start(size):
        if request.param == "hosts":
            return ranks(size, TINY, hosts=[0, 1, 1][:size])
        return ranks(size, TINY | {"MESH_OVERLAP": str(int(request.param == "overlapped"))})

    return start


@pytest.fixture(params=gpu.routes())
def on_gpus(request, ranks):
    """As `ranks`, once for each route between GPUs, with small thresholds by default."""
    return lambda size, env=None, **options: ranks(
        size, TINY | (env or {}), gpus=request.param, **options
    )


@pytest.fixture(scope="module")
def pool():
    worlds = Pool()
    yield worlds
    worlds.close()


@pytest.fixture
def script(tmp_path):
    def write(source, name="script.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.fixture(scope="session")
def job_hosts():
    """Three pretended hosts, which the tests leave alive."""
    with ProcessJob({"hosts": 3}) as job:
        yield job.state(100).hosts


@pytest.fixture(scope="session")
def on_job(request):
    return request.config.getoption("--actors-on-job")


@pytest.fixture(scope="module")
def procs(request, on_job):
    """Shared by a module's tests, which leave its processes alive."""
    env = {"FROM_ENV": "yes"}
    if on_job:
        hosts = request.getfixturevalue("job_hosts").slice(hosts=slice(2))
        mesh = hosts.spawn_procs({"gpus": 2}, env=env)
    else:
        mesh = proc_mesh(hosts=2, gpus=2, env=env)
    with mesh:
        yield mesh


@pytest.fixture
def own_procs(request, on_job):
    """Starts meshes that are killed after the test."""
    meshes = []

    def start(size, env=None):
        if on_job:
            count = max(n for n in (1, 2, 3) if size % n == 0)
            hosts = request.getfixturevalue("job_hosts").slice(hosts=slice(count))
            meshes.append(hosts.spawn_procs({"gpus": size // count}, env=env).flatten("gpus"))
        else:
            meshes.append(proc_mesh(gpus=size, env=env))
        return meshes[-1]

    yield start
    for mesh in meshes:
        mesh._manager.stop(range(mesh.size()), 0).get()
