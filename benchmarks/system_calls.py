"""The ranks that count system calls and context switches. run_all.py starts them.

perf counts in the kernel, over all threads of rank 0. strace would slow each call so much that the
libraries would wait in other ways than they normally do.
"""

import errno
import os
import resource
import subprocess
from collections import Counter
from contextlib import contextmanager, nullcontext

import mesh as mon
from mesh._bench import ranks
from mesh._bench.trial import Trial

# For each kind of call, the kernel's tracepoints and the results that count.
EVENTS = [
    ("all", "raw_syscalls:sys_exit", None),
    ("empty", "raw_syscalls:sys_exit", f"ret == {-errno.EAGAIN}"),
    *(
        (kind, f"syscalls:sys_exit_{name}", condition)
        for kind, condition, names in [
            ("empty", "ret == 0", ["epoll_wait", "epoll_pwait", "poll", "ppoll", "sched_yield"]),
            ("sends", "ret > 0", ["sendmsg", "sendto", "writev"]),
            ("receives", "ret > 0", ["recvmsg", "recvfrom", "readv"]),
        ]
        for name in names
    ),
]


@contextmanager
def counting_calls(counts):
    command = ["perf", "stat", "--field-separator=,", f"--pid={os.getpid()}"]
    for _, event, condition in EVENTS:
        command += ["-e", event, *(["--filter", condition] if condition else [])]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # perf counts for as long as cat runs, and the echo shows that it has begun.
    with subprocess.Popen([*command, "cat"], text=True, bufsize=1, **pipes) as perf:
        perf.stdin.write("\n")
        if not perf.stdout.readline():
            raise RuntimeError(f"perf cannot count system calls: {perf.stderr.read()}")
        yield
        lines = perf.communicate()[1].splitlines()
    for (kind, _, _), line in zip(EVENTS, lines, strict=True):
        counts[kind] += int(line.partition(",")[0])


def context_switches():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nvcsw + usage.ru_nivcsw


def count(trial, repeats):
    trial.time_loop(repeats // 10)
    before = context_switches()
    trial.time_loop(repeats)
    counts = Counter(switches=context_switches() - before)
    with counting_calls(counts) if mon.get_rank() == 0 else nullcontext():
        trial.time_loop(repeats)
    counts["other"] = counts["all"] - counts["sends"] - counts["receives"] - counts["empty"]
    return {kind: total / repeats for kind, total in counts.items()}


def count_all(plan):
    contenders, rows = ranks.make_contenders(plan), []
    for operation in plan.operations:
        for size in plan.sizes if operation == "message" else plan.sizes[:1]:
            for name in plan.contenders_for(operation):
                trial = Trial(plan, operation, size, contenders[name])
                counts = count(trial, min(3000, (256 << 20) // size))
                case = {"operation": operation, "bytes": size, "contender": name}
                rows.append(case | counts | {"wrong": trial.count_wrong()})
    return rows


if __name__ == "__main__":
    ranks.serve(count_all)
