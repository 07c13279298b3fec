import pytest
from soak import soak
from support.network import can_make_hosts
from support.soak.namespaces import FAULTS, Scene


def test_a_short_soak():
    record, failures = soak("signals", range(12))
    assert failures == {}
    assert min(record.faults[name] for name in ("SIGKILL", "SIGSTOP", "SIGINT")) > 0
    assert min(record.checked[name] for name in ("messages", "collectives")) > 0


@pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need root and iproute2")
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
