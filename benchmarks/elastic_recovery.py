"""The time from a rank's death to the next step. Run with: python benchmarks/elastic_recovery.py

Three ranks train a small model, and one kills itself. The contenders take turns. torchrun restarts
from a checkpoint of the very last step, which is its best case. torchft takes part if it is
installed. mesh and torchrun must end with the weights of one undisturbed process; torchft drops
samples, so its replicas must only be equal.
"""

import argparse
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from tables import number, table

RANKS, STEPS, BATCH, FATAL_STEP = 3, 60, 24, 30


def make():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1)
    model = torch.nn.Sequential(*layers).double()
    data = torch.randn(STEPS * BATCH, 64).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), data


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    (model(batch) - batch[:, :1]).square().mean().backward()
    optimizer.step()


class Witness:
    """Kills the last rank once, and notes when the first step after that has been taken."""

    def __init__(self, folder, rank):
        self.folder, self.rank, self.has_noted = folder, rank, False

    def before(self, step):
        if step == FATAL_STEP and self.rank == RANKS - 1 and not (self.folder / "died").exists():
            (self.folder / "died").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

    def after(self, step):
        if step >= FATAL_STEP and not self.has_noted:
            self.has_noted = True
            (self.folder / f"stepped{self.rank}").write_text(str(time.monotonic()))

    def finish(self, model):
        torch.save(model.state_dict(), self.folder / f"weights{self.rank}")


def train_on_mesh(witness):
    import mesh as mon

    mon.init()
    model, optimizer, data = make()
    mon.distribute(model)
    loader = mon.data_loader(data, global_batch_size=BATCH)

    def train():
        for step, batch in enumerate(loader, loader.state_dict()["step"]):
            witness.before(step)
            take_step(model, optimizer, batch)
            witness.after(step)

    mon.elastic(train, model, optimizer, loader)
    witness.finish(model)


def train_under_torchrun(witness):
    # The agent's store still has the keys of the first attempt.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=witness.rank, world_size=RANKS)
    model, optimizer, data = make()
    checkpoint, first = witness.folder / "checkpoint", 0
    if checkpoint.exists():
        first, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first, STEPS):
        if step == FATAL_STEP and first == 0:
            if witness.rank == 0:
                torch.save((step, model.state_dict(), optimizer.state_dict()), checkpoint)
            dist.barrier()
        witness.before(step)
        take_step(wrapped, optimizer, data.view(STEPS, BATCH, -1)[step, witness.rank :: RANKS])
        witness.after(step)
    witness.finish(model)
    dist.barrier()
    dist.destroy_process_group()


def train_on_torchft(witness):
    import torchft

    model, optimizer, data = make()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def load(state):
        model.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])

    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load,
        lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{witness.rank}",
        hostname="127.0.0.1",
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    guarded = torchft.Optimizer(manager, optimizer)
    # Otherwise two replicas could finish before the third has started.
    (witness.folder / f"ready{witness.rank}").touch()
    while len(list(witness.folder.glob("ready*"))) < RANKS:
        time.sleep(0.001)
    while (step := manager.current_step()) < STEPS:
        witness.before(step)
        take_step(wrapped, guarded, data.view(STEPS, BATCH, -1)[step, witness.rank :: RANKS])
        if manager.current_step() > step:
            witness.after(step)
    witness.finish(model)
    os._exit(0)


def program(name, folder):
    return [__file__, "--rank-of", name, "--folder", str(folder)]


def launch(*command):
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True, timeout=300)


def run_mesh(folder):
    launch("mesh", "run", "-n", str(RANKS), *program("mesh", folder))


def run_torchrun(folder):
    flags = [f"--nproc-per-node={RANKS}", "--max-restarts=1", f"--master-port={free_port()}"]
    launch("torch.distributed.run", *flags, *program("torchrun", folder))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_torchft(folder, *tuning):
    address = f"127.0.0.1:{free_port()}"
    lighthouse = Path(sys.executable).with_name("torchft_lighthouse")
    variables = os.environ | {"TORCHFT_LIGHTHOUSE": f"http://{address}", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:

        def start(command, **more):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(command, env=variables | more, **quiet)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start([lighthouse, "--bind", address, "--min_replicas", str(RANKS - 1), *tuning])
        command = [sys.executable, *program("torchft", folder)]
        for replica in [start(command, RANK=str(rank)) for rank in range(RANKS)]:
            replica.wait(300)


def measure(run, is_exact):
    with tempfile.TemporaryDirectory() as name:
        run(folder := Path(name))
        expected, *others = [torch.load(folder / f"weights{rank}") for rank in range(RANKS - 1)]
        if is_exact:
            others.append(expected)
            model, optimizer, data = make()
            for batch in data.split(BATCH):
                take_step(model, optimizer, batch)
            expected = model.state_dict()
        for weights in others:
            torch.testing.assert_close(weights, expected)
        stepped = max(float(path.read_text()) for path in folder.glob("stepped*"))
        return stepped - float((folder / "died").read_text())


def compare(rounds):
    contenders = {"mesh": (run_mesh, True), "torchrun, from a checkpoint": (run_torchrun, True)}
    if importlib.util.find_spec("torchft"):
        tuned = ["--heartbeat_timeout_ms=300", "--join_timeout_ms=100", "--quorum_tick_ms=10"]
        contenders["torchft"] = run_torchft, False
        contenders["torchft, heartbeat timeout 0.3 s"] = lambda f: run_torchft(f, *tuned), False
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds[name].append(measure(*contender))
    rows = []
    for name, times in seconds.items():
        least, median, most = np.percentile(times, [0, 50, 100])
        ratio = median / np.median(seconds["mesh"])
        rows.append([name, number(median), f"{number(least)} to {number(most)}", number(ratio)])
    print(table(["", "median, s", "range, s", "times mesh's"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of is None:
        compare(options.rounds)
    else:
        trains = {"mesh": train_on_mesh, "torchrun": train_under_torchrun}
        train = trains.get(options.rank_of, train_on_torchft)
        train(Witness(options.folder, int(os.environ["RANK"])))
