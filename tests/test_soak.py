import pytest
from soak import soak
from support.namespaces import needs_namespaces
from support.soak.namespaces import FAULTS, Scene
from support.soak.record import Record
from support.soak.training import run_on_one_host


def test_a_short_soak():
    record, failures = soak("signals", range(12))
    assert failures == {}
    assert min(record.faults[name] for name in ("SIGKILL", "SIGSTOP", "SIGINT")) > 0
    assert min(record.checked[name] for name in ("messages", "collectives")) > 0


def test_a_short_soak_of_training():
    run_on_one_host(1, record := Record(), faults=10)
    assert min(record.faults["kill"], record.faults["join"], record.checked["samples"]) > 0


@pytest.mark.programs
@needs_namespaces
def test_a_short_soak_across_namespaces():
    faults = [
        (Scene.lost_host, False),
        (Scene.short_cut, "one way"),
        (Scene.lasting_cut, "both ways"),
    ]
    record, failures = soak("namespaces", map(FAULTS.index, faults))
    assert failures == {}
    assert set(record.faults) == {"lost host", "short cut, one way", "lasting cut, both ways"}
    assert set(record.delays) == {"lost host", "lasting cut, both ways"}
