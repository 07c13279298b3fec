"""`make test-gpu`: runs this folder's tests on a real GPU, and writes all that it learns to a file.

Time on a card is scarce. So the files run side by side, a failure or a crash stops no other test,
and whatever has not ended at the time limit is stopped and counts as failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]
# Processes on one GPU take turns, so more than this would upset the tests of timeouts.
SIDE_BY_SIDE = 3


def run(title, command, deadline):
    """Returns whether the command has succeeded, and its part of the report."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            outcome = "FAILED" if process.wait(max(0, deadline - started)) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far.
            time.sleep(5)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            outcome = "FAILED: out of time"
        output.seek(0)
        heading = f"{title}: {outcome}, after {time.monotonic() - started:.0f} s"
        print(heading, flush=True)
        return outcome == "passed", f"\n######## {heading}\n{output.read()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=460)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(FOLDER.glob("test_*.py")))
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    arguments.report.parent.mkdir(parents=True, exist_ok=True)

    def test(file):
        options = ["-v", "-rsf", "--tb=short", "--durations=5", "-m", "not slow"]
        options += ["-p", "no:cacheprovider"]
        return run(file.name, [sys.executable, "-m", "pytest", *options, file], deadline)

    with (
        arguments.report.open("w", buffering=1) as report,
        ThreadPoolExecutor(SIDE_BY_SIDE) as pool,
    ):
        # This builds the extension and the kernel, and names the versions and the routes.
        results = [run("mesh doctor", [sys.executable, "-m", "mesh", "doctor"], deadline)]
        report.write(results[0][1])
        largest_first = sorted(arguments.files, key=lambda file: -file.stat().st_size)
        for result in pool.map(test, largest_first):
            results.append(result)
            report.write(result[1])
    print(f"The report is in {arguments.report}")
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
