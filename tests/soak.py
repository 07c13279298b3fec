"""Seeded random programs under faults, with every payload checked in full. `make soak` runs this.

The part `signals` stops, kills and interrupts ranks. The part `namespaces` needs root: it puts them
on hosts that are network namespaces, and also cuts links and loses hosts. The two parts `training`
do the same to ranks inside elastic(), and start replacements.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from pathlib import Path

from support.namespaces import can_make_namespaces
from support.ranks import start_server
from support.soak import namespaces, signals, training
from support.soak.record import Record

# Each part's function, and its worlds at a time. Those with a cut link mostly sleep.
PARTS = {
    "signals": (signals.run_world, 1),
    "namespaces": (namespaces.run_world, 4),
    "training": (training.run_on_one_host, 1),
    "training-namespaces": (training.run_across_namespaces, 1),
}


def soak(part, seeds, seconds=math.inf, at_once=None):
    """Starts no world after `seconds`. Returns the record, and the failures by seed."""
    run_world, usual = PARTS[part]
    total, failures, lock = Record(), {}, threading.Lock()
    seeds, deadline, stopping = iter(seeds), time.monotonic() + seconds, threading.Event()

    def work():
        while time.monotonic() < deadline and not stopping.is_set():
            with lock:
                seed = next(seeds, None)
            if seed is None:
                return
            try:
                run_world(seed, record := Record())
            except Exception:
                failures[seed] = traceback.format_exc()
                print(f"{part}: the world of seed {seed} failed\n{failures[seed]}", flush=True)
            else:
                with lock:
                    total.add(record)

    threads = [threading.Thread(target=work) for _ in range(at_once or usual)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        stopping.set()
    return total, failures


def shared_kib():
    return int(re.search(r"Shmem:\s*(\d+)", Path("/proc/meminfo").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--seconds", type=float, default=300, help="for each part (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the first world")
    parser.add_argument("--worlds", type=int, help="stop after this many in each part")
    parser.add_argument("--at-once", type=int, help="how many worlds run side by side")
    options = parser.parse_args()
    parts = [options.only] if options.only else list(PARTS)
    if any("namespaces" in part for part in parts) and not can_make_namespaces():
        parser.error("network namespaces need root and iproute2; --only signals does without")
    # torch's store warns of each host that has no name.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    start_server()
    before, failed = shared_kib(), False
    for part in parts:
        start, seeds = (
            time.monotonic(),
            itertools.islice(itertools.count(options.seed), options.worlds),
        )
        record, failures = soak(part, seeds, options.seconds, options.at_once)
        verdict = f"FAILED for the seeds {sorted(failures)}" if failures else "passed"
        print(f"{part}: {verdict} in {time.monotonic() - start:.0f} s\n{record}", flush=True)
        failed |= bool(failures)
    assert not multiprocessing.active_children()
    print(
        f"shared memory left on this machine, beyond that at the start: {shared_kib() - before} KiB"
    )
    return failed


if __name__ == "__main__":
    sys.exit(main())
