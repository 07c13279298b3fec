"""The tools behind the tables between hosts, on cases whose answers are known without them."""

import importlib

import pytest
from support.system import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("between_hosts")


def rows_of(table):
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def microseconds(cell):
    return float(cell.split()[0].replace(",", ""))


def test_every_contender_writes_its_messages_to_a_socket(tables):
    """This also shows that Open MPI takes no route through shared memory."""
    rows = rows_of(tables.system_calls_table(sizes=[4]))
    assert len(rows) == 5
    for row in rows:
        assert float(row["sends"]) >= 1 and float(row["receives"]) > 0.4, row
    assert float(rows[2]["sends"]) == float(rows[2]["receives"]) == 1  # The bare socket.


def test_forked_ranks_form_one_world_in_both_libraries(tables):
    (row,) = rows_of(tables.growth_table(hosts=[4]))
    # Each rank has a listener, and some rank has at least two peers.
    assert min(int(row["mesh's sockets"]), int(row["Open MPI's sockets"])) >= 3


def test_nothing_crosses_the_delayed_link_early(tables):
    (row,) = rows_of(tables.delay_table(sizes=[4], rounds=1))
    assert microseconds(row["one crossing, µs"]) >= 1000
    # The ranks' clocks start at different moments, so a mean can be a little short.
    assert microseconds(row["mesh, µs"]) >= 900


def test_ucx_perftest_is_read_in_the_right_unit(tables):
    small, large = (
        microseconds(row["`ucx_perftest`, µs"])
        for row in rows_of(tables.ucx_table(sizes=[4, 16 << 20], rounds=1))
    )
    # No socket moves 16 MiB in 100 µs.
    assert small > 0.5 and large > 100
