"""Draws a benchmark: for each operation the times, and how many times as fast mesh is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mesh._bench.plan import MPIS
from mesh._bench.report import format_size

_STYLES = {
    "mesh": ("mesh", "#0b5cad"),
    "mesh-empty": ("mesh, mon.empty", "#1aa37a"),
    "dist-mesh": ("mesh through torch.distributed", "#7fb2e5"),
    "openmpi": ("Open MPI", "#d9730d"),
    "mpich": ("MPICH", "#b5379b"),
    "intelmpi": ("Intel MPI", "#c62828"),
    "fastest": ("the fastest MPI", "#d9730d"),
    "gloo": ("Gloo", "#777777"),
    "tcp": ("a bare TCP socket", "#000000"),
}


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    plan, machine = report["plan"], report["machine"]
    operations = [name for name in plan["operations"] if name != "barrier"] or ["barrier"]
    baseline = next(
        (name for name in ("fastest", *MPIS, "gloo") if name in plan["contenders"]), None
    )
    rows = 2 if baseline else 1
    figure = Figure(figsize=(max(7, 4.6 * len(operations)), 3.1 * rows + 0.8), layout="constrained")
    grid = figure.subplots(rows, len(operations), squeeze=False, sharex=True)
    for column, operation in zip(grid.T, operations, strict=True):
        series = {
            name: [
                r
                for r in report["results"]
                if (r["operation"], r["contender"]) == (operation, name)
            ]
            for name in plan["contenders"]
        }
        _draw_times(column[0], series)
        column[0].set_title(operation)
        if baseline:
            _draw_ratios(column[1], series, baseline)
        ticks = _choose_ticks(plan["sizes"])
        column[-1].set_xticks(ticks, map(format_size, ticks), rotation=40, ha="right")
        for axes in column:
            axes.grid(alpha=0.3)
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    hosts = f", as {plan['hosts']} hosts" if plan["hosts"] > 1 else ""
    figure.suptitle(
        f"{plan['ranks']} ranks on {machine['cores']} cores of {machine['cpu']}{hosts}, "
        f"{plan['buffers']} buffers"
    )
    figure.savefig(path, dpi=110)


def _choose_ticks(sizes: list[int]) -> list[int]:
    if len(sizes) <= 8:
        return sizes
    return [4**power for power in range(1, 32) if sizes[0] <= 4**power <= sizes[-1]]


def _draw_times(axes: Any, series: dict[str, list[dict[str, Any]]]) -> None:
    for name, rows in series.items():
        label, colour = _STYLES[name]
        sizes, low, median, high = (
            [max(row[key], 1) if key == "bytes" else row[key] for row in rows]
            for key in ("bytes", "low_quartile_us", "median_us", "high_quartile_us")
        )
        axes.plot(sizes, median, marker=".", label=label, color=colour)
        axes.fill_between(sizes, low, high, color=colour, alpha=0.2)
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", ylabel="µs (lower is better)")


def _draw_ratios(axes: Any, series: dict[str, list[dict[str, Any]]], baseline: str) -> None:
    label, colour = _STYLES[baseline]
    axes.axhline(1, color=colour)
    for name in series.keys() & {"mesh", "mesh-empty"}:
        ratios = [
            b["median_us"] / r["median_us"]
            for r, b in zip(series[name], series[baseline], strict=True)
        ]
        axes.plot(
            [max(row["bytes"], 1) for row in series[name]],
            ratios,
            marker=".",
            color=_STYLES[name][1],
        )
    axes.set(ylabel=f"times as fast as {label}", ylim=(0, None))
