"""examples/finetune_gpt2.py on hosts that come and go. It downloads distilgpt2."""

import json
import sys

import pytest
from support.launchers import Launcher
from support.namespaces import needs_namespaces
from support.network import routed_network
from support.system import EXAMPLES, ROOT, eventually, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500), needs_namespaces]
STEPS = 60


def test_it_loses_the_host_of_rank_0_takes_a_new_one_and_has_the_same_losses(tmp_path):
    program = [EXAMPLES / "finetune_gpt2.py", ROOT / "docs/architecture.md", "--context", 32]
    program += ["--steps", STEPS, "--losses"]
    run(sys.executable, *program, tmp_path / "alone.json", timeout=600)
    launchers = []

    def host(index, master):
        where = ["--nnodes", "2:2", "--master-addr", network.hosts[master].address]
        arguments = ["-n", 1, *where, *program, tmp_path / "disturbed.json"]
        env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        launchers.append(Launcher(tmp_path / f"{index}", arguments, env, network.hosts[index].name))
        return launchers[-1]

    with routed_network(3) as network:
        try:
            first, second = host(0, 0), host(1, 0)
            eventually(lambda: f" 4/{STEPS}" in first.stderr, 300)
            first.close()
            eventually(lambda: "1 rank(s)" in second.stderr)
            third = host(2, 1)
            assert [second.wait(600), third.wait()] == [0, 0], second.stderr + third.stderr
            assert "2 rank(s)" in second.stderr
        finally:
            for launcher in launchers:
                launcher.close()
    alone, disturbed = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("alone", "disturbed")
    )
    assert disturbed == pytest.approx(alone, abs=1e-3)
    print("largest difference:", max(abs(a - b) for a, b in zip(alone, disturbed, strict=True)))
