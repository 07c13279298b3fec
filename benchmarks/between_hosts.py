"""The tables between hosts that need more than `mesh bench` alone."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from tables import NAMES, ROOT, SIZES, K, M, by_case, run_script, table, with_spread

from mesh._bench import harness
from mesh._bench.plan import Plan
from mesh._bench.report import format_size

sys.path.append(str(ROOT / "tests"))
from support.network import delayed_pair, lone_host, rank_variables
from support.ray_cluster import beside_ray

HOSTS = [8, 32, 64]
DELAY_SECONDS = 0.001
OVER_UCX = {"MESH_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


def growth_table(hosts=HOSTS):
    worlds = json.loads(run_script("growth.py", *map(str, hosts)).splitlines()[-1])
    lines = []
    for count, results in worlds.items():
        ours, theirs = by_case(results)["all_reduce", 4].values()
        times = [with_spread(row, "us") for row in (ours, theirs)]
        ratio = theirs["median_us"] / ours["median_us"]
        lines.append([count, *times, f"{ratio:.2f}", str(ours["sockets"]), str(theirs["sockets"])])
    header = ["hosts", "mesh, µs", "Open MPI, µs", "lead over Open MPI"]
    return table([*header, "mesh's sockets", "Open MPI's sockets"], lines)


def delay_table(sizes=(4, 4 * K), rounds=9):
    bench = [sys.executable, "-m", "mesh", "bench", "--launched", "--contenders=mesh,gloo,tcp"]
    with ExitStack() as stack:
        output = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "results.json"
        bench += [f"--sizes={','.join(map(str, sizes))}", f"--rounds={rounds}", f"--json={output}"]
        hosts = [host for host in stack.enter_context(delayed_pair(DELAY_SECONDS)) for _ in "ab"]
        ranks = []
        for host, variables in zip(hosts, rank_variables(hosts), strict=True):
            env = os.environ | variables | {"TORCH_CPP_LOG_LEVEL": "ERROR"}
            ranks.append(stack.enter_context(subprocess.Popen([*host.prefix, *bench], env=env)))
            stack.callback(ranks[-1].kill)
        assert all(rank.wait() == 0 for rank in ranks), "a rank failed; see its output above"
        cases = by_case(json.loads(output.read_text())["results"])
    lines = []
    for size in sizes:
        crossing, reduced = cases["message", size]["tcp"], cases["all_reduce", size].values()
        times = [with_spread(row, "us") for row in (crossing, *reduced)]
        ratios = [f"{row['median_us'] / crossing['median_us']:.2f}" for row in reduced]
        lines.append([format_size(size), *times, *ratios])
    header = ["size", "one crossing, µs", "mesh, µs", "Gloo, µs"]
    return table([*header, "mesh, in crossings", "Gloo, in crossings"], lines)


def system_calls_table(sizes=(4, 64 * K, M), contenders=("mesh", "openmpi", "tcp")):
    plan = Plan(2, ["message", "all_reduce"], list(sizes), list(contenders), hosts=2)
    cases = by_case(harness.run_program(plan, str(ROOT / "benchmarks/system_calls.py")))
    columns = {
        "sends": "sends",
        "receives": "receives",
        "other": "other calls",
        "empty": "calls that found nothing",
        "switches": "context switches",
    }
    return table(
        ["", "size", "", *columns.values()],
        [
            [operation, format_size(size), NAMES[name], *(f"{row[kind]:.2f}" for kind in columns)]
            for (operation, size), rows in cases.items()
            for name, row in rows.items()
        ],
    )


def ucx_table(sizes=SIZES[:5], rounds=7, variables=OVER_UCX):
    plan = Plan(2, ["message"], list(sizes), ["mesh"], hosts=2, rounds=rounds)
    # The server of ucx_perftest listens on every address, so it gets a host that has no other.
    with lone_host() as host, mock.patch.dict(os.environ, variables):
        program = str(ROOT / "benchmarks/beside_ucx.py")
        cases = by_case(harness.run_program(plan, program, prefix=host.prefix))
    return table(
        ["size", "mesh, µs", "`ucx_perftest`, µs", "mesh / `ucx_perftest`"],
        [
            [
                format_size(size),
                *(with_spread(row, "us") for row in rows.values()),
                f"{rows['mesh']['median_us'] / rows['ucx_perftest']['median_us']:.2f}",
            ]
            for (_, size), rows in cases.items()
        ],
    )


def actors_table():
    command = [*beside_ray(2), sys.executable, ROOT / "benchmarks/remote_actors.py"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return "\n".join(line for line in output.splitlines() if line.startswith("|"))
