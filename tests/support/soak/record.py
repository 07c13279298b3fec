"""What the soak's worlds have been through."""

from collections import Counter, defaultdict

import numpy as np

HANG_SECONDS = 40


class Record:
    def __init__(self):
        self.worlds = 0
        self.checked, self.faults = Counter(), Counter()
        self.delays = defaultdict(list)  # The seconds from a fault to each rank's error.

    def collect(self, world, ranks=None):
        """Waits for the programs of these ranks to end, and returns their outcomes."""
        outcomes = world.results(ranks, HANG_SECONDS)
        for outcome in outcomes:
            self.checked += outcome.checked
        return outcomes

    def add(self, other):
        self.worlds += 1
        self.checked += other.checked
        self.faults += other.faults
        for fault, seconds in other.delays.items():
            self.delays[fault] += seconds

    def __str__(self):
        counts = {"worlds": self.worlds, **self.checked}
        lines = [", ".join(f"{count:,} {name}" for name, count in counts.items())]
        lines += [f"  {count:>5} x {fault}" for fault, count in sorted(self.faults.items())]
        lines.append(
            "seconds from a fault to a rank's error, or to the next step (median, p99, most):"
        )
        for fault, seconds in sorted(self.delays.items()):
            figures = "".join(f"{value:8.3f}" for value in np.percentile(seconds, [50, 99, 100]))
            lines.append(f"{figures}  {fault}")
        return "\n".join(lines)
