"""Runs `mesh bench`, `mesh status` and the training benchmark, and returns their JSON."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from support.system import MESH_RUN, run

import mesh as mon
from mesh.actor import Actor, endpoint, proc_mesh
from released.records import FOLDER, TRAINING_BENCHMARK

MESH = [sys.executable, "-m", "mesh"]


def bench():
    options = "--ops message,all_reduce,barrier --sizes 4,64 --contenders mesh,gloo --rounds 1"
    return _json_of(*MESH, "bench", *options.split())


def training_step():
    """The whole benchmark, which takes about a minute."""
    return _json_of(*MESH_RUN, "-n", 2, TRAINING_BENCHMARK)


class Member(Actor):
    @endpoint
    def join_world(self):
        mon.init()
        mon.barrier()
        return os.getpid()

    @endpoint
    def receive(self):
        mon.recv(torch.zeros(1), 2)

    @endpoint
    def have_receive(self, other):
        other.receive.call_one().get()

    @endpoint
    def send(self):
        mon.send(torch.ones(1), 0)


def status():
    """Of a job in which an actor waits for an actor that waits for a rank, so no list is empty."""
    with proc_mesh(gpus=3) as procs:
        members = procs.spawn("members", Member)
        pids = members.join_world.call().get(60).values()
        waiting = members.slice(gpus=1).have_receive.call_one(members.slice(gpus=0))
        # A wait shows only after a moment, and an actor that answers late is left out.
        deadline = time.monotonic() + 40
        while not _shows_waits(report := _status_of(pids)) and time.monotonic() < deadline:
            pass
        members.slice(gpus=2).send.call_one().get(60)
        waiting.get(60)
    return report


def _status_of(pids):
    """Leaves out the other jobs on this machine, and the folder from the names of files."""
    report = json.loads(run(*MESH, "status", "--json").stdout.replace(f"{FOLDER}/", ""))
    for part in ("ranks", "actors"):
        report[part] = [entry for entry in report[part] if entry["pid"] in pids]
    return report


def _shows_waits(report):
    return all(any(entry["waits"] for entry in report[part]) for part in ("ranks", "actors"))


def _json_of(*command):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "out.json"
        run(*command, "--json", path, timeout=600)
        return json.loads(path.read_text())
