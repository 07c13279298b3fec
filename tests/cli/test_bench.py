import json
import sys

from support.system import run

from mesh._bench.plan import OPERATIONS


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
    table = run(sys.executable, "-m", "mesh", "bench", *options).stdout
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
