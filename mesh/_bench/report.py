"""The table that a benchmark prints as it goes, in the manner of nccl-tests."""

from __future__ import annotations

from typing import Any

from mesh._bench.plan import Plan


def format_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.5g} {unit}"
    return f"{size} B"


def bus_factor(operation: str, ranks: int) -> float:
    """From the algorithm's bandwidth to that of each link, which compares across rank counts."""
    share = (ranks - 1) / ranks
    return {"all_reduce": 2 * share, "message": 1, "broadcast": 1, "reduce": 1}.get(
        operation, share
    )


def print_header(plan: Plan, operation: str) -> None:
    kind = "hosts" if plan.launched else "pretended hosts"
    hosts = f" on {plan.hosts} {kind}" if plan.hosts > 1 else ""
    print(f"\n{operation}: {plan.ranks} ranks{hosts}, float32, {plan.buffers} buffers")
    print(
        f"{'size':>10}  {'contender':<11}{'time (us)':>11}{'spread':>8}{'p99 (us)':>11}"
        f"{'algbw GB/s':>12}{'busbw GB/s':>12}{'wrong':>7}{'time / first':>14}",
        flush=True,
    )


def print_row(plan: Plan, row: dict[str, Any], first: dict[str, Any]) -> None:
    median = row["median_us"]
    spread = (row["high_quartile_us"] - row["low_quartile_us"]) / median
    bandwidth = row["bytes"] / median / 1e3
    print(
        f"{format_size(row['bytes']) if row is first else '':>10}  {row['contender']:<11}"
        f"{median:>11.2f}{spread:>8.0%}{row['p99_us']:>11.2f}{bandwidth:>12.2f}"
        f"{bandwidth * bus_factor(row['operation'], plan.ranks):>12.2f}{row['wrong']:>7}"
        f"{median / first['median_us']:>14.2f}",
        flush=True,
    )
