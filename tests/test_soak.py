from soak import soak


def test_a_short_soak():
    totals, _ = soak(faults=20, messages=200_000)
    assert min(totals[name] for name in ("SIGKILL", "SIGSTOP", "SIGINT")) > 0
