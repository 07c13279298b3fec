import json
import os
import sys
from unittest import mock

import pytest
from support.system import run

from mesh._bench.harness import find_open_mpi
from mesh._bench.plan import OPERATIONS
from mesh._cli import main

BENCH = [sys.executable, "-m", "mesh", "bench"]


@pytest.mark.programs
def test_bench_checks_every_operation_of_every_contender(tmp_path):
    options = [
        "--ops",
        "all",
        "--sizes",
        "64K",
        "--rounds",
        1,
        "--json",
        tmp_path / "out.json",
        "--plot",
        tmp_path / "out.png",
    ]
    table = run(*BENCH, *options).stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["format_version"] == 1 and {"mesh", "gloo"} <= set(report["plan"]["contenders"])
    assert [(row["operation"], row["contender"], row["wrong"]) for row in report["results"]] == [
        (operation, contender, 0)
        for operation in OPERATIONS
        for contender in report["plan"]["contenders"]
    ]
    assert table.count("busbw") == len(OPERATIONS) and (
        tmp_path / "out.png"
    ).read_bytes().startswith(b"\x89PNG")


def cases_of(path):
    report = json.loads(path.read_text())
    assert not any(row["wrong"] for row in report["results"])
    return report["plan"], [(row["operation"], row["contender"]) for row in report["results"]]


@pytest.mark.programs
def test_between_hosts_the_peers_and_a_bare_socket_take_part(tmp_path):
    options = "-n 3 --hosts 2 --ops message,reduce,gather,scatter --sizes 1K --rounds 1"
    notes = run(*BENCH, *options.split(), "--json", tmp_path / "out.json").stderr
    plan, cases = cases_of(tmp_path / "out.json")
    libraries = ["mesh", "mesh-empty", "dist-mesh", "openmpi", "gloo"]
    assert cases == [
        *(("message", name) for name in [*libraries, "tcp"]),
        *((operation, name) for operation in plan["operations"][1:] for name in libraries),
    ]
    assert "Open MPI uses TCP inside each pretended host too" in notes


def test_under_a_launcher_the_hosts_are_those_that_the_ranks_find(tmp_path):
    mpirun = [find_open_mpi(), "--allow-run-as-root", "--oversubscribe", "-n", 2]
    on_own_host = ["sh", "-c", 'MESH_HOST_ID=$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
    options = "--launched --ops message --sizes 4 --rounds 1 --contenders mesh,openmpi,tcp"
    table = run(*mpirun, *on_own_host, *BENCH, *options.split(), "--json", tmp_path / "out.json")
    plan, cases = cases_of(tmp_path / "out.json")
    assert (plan["ranks"], plan["hosts"], plan["launched"]) == (2, 2, True)
    assert cases == [("message", name) for name in ("mesh", "openmpi", "tcp")]
    assert table.stdout.count("2 ranks on 2 hosts") == 1


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        ("--launched", {}, "needs a launcher"),
        ("--launched --hosts 2", {}, "the launcher chooses"),
        ("--launched --contenders openmpi", {"RANK": "0", "WORLD_SIZE": "2"}, "its own mpirun"),
        ("--contenders tcp", {}, "has only messages"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, variables, cause, capsys):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(sys, "argv", ["mesh", "bench", *options.split()]),
        pytest.raises(SystemExit, match="2"),
    ):
        main()
    assert cause in capsys.readouterr().err
