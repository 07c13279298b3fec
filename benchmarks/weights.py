"""Weights from the script to its actors. Run with: python benchmarks/weights.py

The contenders stay up, and take turns. Before each turn the weights change, and afterwards every
reader compares all of them. Monarch and torchstore take part if they are installed.
"""

import argparse
import asyncio
import importlib
import importlib.util
import os
import socket
import sys
import time
from contextlib import ExitStack

import numpy as np
import torch
from tables import M, table

import mesh as mon
import mesh.actor
from mesh.job import ProcessJob

# Each is a number of float32 tensors and the bytes of one, and says whether the peers take part.
CASES = {
    "256 of 1 MiB": (256, M, True),
    "256 of 10 MiB": (256, 10 * M, False),  # The peers' copies might not fit into memory.
    "10,000 of 4 KiB": (10_000, 4096, True),
}
WARM_UPS = 3
COPY, TCP = "one local copy", "one TCP transfer"


class Weights:
    """The tensors are views of one buffer, which a socket can take in one call."""

    def __init__(self, count, size):
        self.flat = torch.zeros(count, size // 4)
        self.state = {f"layers.{i}.weight": row for i, row in enumerate(self.flat)}

    def expected(self, turn):
        return (torch.arange(len(self.flat)) + 3.0 * turn)[:, None]

    def change(self, turn):
        self.flat.copy_(self.expected(turn))

    def is_right(self, turn):
        ends = self.flat.aminmax(dim=1, keepdim=True)
        return all(torch.equal(end, self.expected(turn)) for end in ends)

    def load(self, state):
        for key, tensor in self.state.items():
            tensor.copy_(state[key])


def start_readers(api, procs, case):
    class Reader(api.Actor):
        """Monarch wants all endpoints async if one is."""

        def __init__(self):
            torch.set_num_threads(1)
            self.weights = Weights(*case)

        @api.endpoint
        async def is_right(self, turn):
            return self.weights.is_right(turn)

        @api.endpoint
        async def pull(self, store):
            store.pull(self.weights.state)

        @api.endpoint
        async def load(self, state):
            self.weights.load(state)

        @api.endpoint
        async def get_from_torchstore(self):
            await importlib.import_module("torchstore").get_state_dict(
                "weights", self.weights.state
            )

        @api.endpoint
        async def connect(self, address):
            self.socket = socket.create_connection(address)

        @api.endpoint
        async def receive(self):
            buffer = memoryview(self.weights.flat.numpy()).cast("B")
            while buffer:  # One call takes at most 2 GiB.
                received = self.socket.recv_into(buffer, 0, socket.MSG_WAITALL)
                assert received
                buffer = buffer[received:]

    return procs.spawn("readers", Reader)


def measure(contenders, source, rounds):
    """A contender is what to do before the clock starts, what to time, and a check."""
    samples, turn = {name: [] for name in contenders}, 0
    for _ in range(WARM_UPS + rounds):
        for name, (prepare, step, check) in contenders.items():
            source.change(turn := turn + 1)
            prepare()
            time.sleep(0.02)  # The last contender's threads stop spinning.
            began = time.perf_counter()
            step()
            samples[name].append(time.perf_counter() - began)
            assert check(turn), name
    return {name: seconds[WARM_UPS:] for name, seconds in samples.items()}


def nothing():
    pass


def on(readers):
    return lambda turn: all(readers.is_right.call(turn).get().values())


def on_one_host(case, with_peers, rounds):
    source, copy = Weights(*case), Weights(*case)

    def copy_on_all_cores():
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        copy.load(source.state)
        torch.set_num_threads(1)

    def publish():
        store.publish(source.state)

    def is_published(turn):
        store.pull(copy.state)
        return copy.is_right(turn)

    with mon.WeightStore() as store, mesh.actor.proc_mesh(gpus=2) as procs, ExitStack() as stack:
        readers = start_readers(mesh.actor, procs, case)
        one = readers.slice(gpus=0)
        contenders = {
            COPY: (nothing, lambda: copy.load(source.state), copy.is_right),
            "the same, with torch's threads on all cores": (
                nothing,
                copy_on_all_cores,
                copy.is_right,
            ),
            "`publish`": (nothing, publish, is_published),
            "`pull` in an actor": (publish, lambda: one.pull.call(store).get(), on(one)),
            "to 2 actors: mesh": (
                nothing,
                lambda: (publish(), readers.pull.call(store).get()),
                on(readers),
            ),
        }
        if with_peers and importlib.util.find_spec("monarch"):
            contenders |= start_peers(source, case, stack)
        return measure(contenders, source, rounds)


def start_peers(source, case, stack):
    api = importlib.import_module("monarch.actor")
    procs = api.this_host().spawn_procs({"gpus": 2})
    stack.callback(lambda: procs.stop().get())
    readers, separate = start_readers(api, procs, case), {}

    def separate_the_tensors():  # Monarch would send a view's whole storage.
        separate.update({key: tensor.clone() for key, tensor in source.state.items()})

    peers = {"to 2 actors: Monarch, as an argument": lambda: readers.load.call(separate).get()}
    if importlib.util.find_spec("torchstore"):
        torchstore, loop = importlib.import_module("torchstore"), asyncio.new_event_loop()
        loop.run_until_complete(torchstore.initialize())
        stack.callback(lambda: loop.run_until_complete(torchstore.shutdown()))

        def through_torchstore():
            loop.run_until_complete(torchstore.put_state_dict(separate, "weights"))
            readers.get_from_torchstore.call().get()

        peers["to 2 actors: torchstore"] = through_torchstore
    return {name: (separate_the_tensors, step, on(readers)) for name, step in peers.items()}


def to_another_host(case, rounds):
    source = Weights(*case)

    def publish():
        store.publish(source.state)

    def pull():
        reader.pull.call(store).get()

    def transfer():
        received = reader.receive.call()
        connection.sendall(source.flat.numpy())
        received.get()

    with ProcessJob({"hosts": 1}) as job, mon.WeightStore() as store:
        reader = start_readers(mesh.actor, job.state().hosts.spawn_procs({"gpus": 1}), case)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            reader.connect.call(listener.getsockname()).get()
            connection = listener.accept()[0]
        contenders = {
            TCP: (nothing, transfer, on(reader)),
            "`pull` on another host": (publish, pull, on(reader)),
            "`publish`, and then that `pull`": (nothing, lambda: (publish(), pull()), on(reader)),
        }
        with connection:
            return measure(contenders, source, rounds)


def describe(samples, baseline):
    cells = {}
    for name, seconds in samples.items():
        low, median, high = np.percentile(seconds, [25, 50, 75])
        cells[name] = f"{median * 1e3:,.{int(median < 0.1)}f} ms ±{(high - low) / 2 / median:.0%}"
        if name != baseline:
            cells[name] += f" ({median / np.median(samples[baseline]):.2f})"
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" or ".join(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    os.environ["TORCHSTORE_LOG_LEVEL"] = "WARNING"  # Or it prints each call.
    torch.set_num_threads(1)
    columns = []
    for *case, with_peers in map(CASES.__getitem__, options.cases):
        local = on_one_host(case, with_peers and not options.no_peers, options.rounds)
        columns.append(describe(local, COPY) | describe(to_another_host(case, options.rounds), TCP))
        print(columns[-1], file=sys.stderr, flush=True)
    names = max(columns, key=len)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    print(table(["tensors", *options.cases], rows))


if __name__ == "__main__":
    main()
