"""The results as Markdown."""

import math
from collections.abc import Iterable
from statistics import fmean, median

from .contest import Row
from .training import MARKS, Result


def loss(runs: list[Result], mark: str = "end") -> float:
    return fmean(math.inf if (value := run.loss[mark]) is None else value for run in runs)


def accuracy(runs: list[Result]) -> float | None:
    values = [run.accuracy for run in runs if run.accuracy is not None]
    return 100 * fmean(values) if values else None


def markdown(heads: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(
        [
            "| " + " | ".join(heads) + " |",
            "|---" * len(heads) + "|",
            *("| " + " | ".join(line) + " |" for line in lines),
        ]
    )


def run_line(row: Row, name: str, runs: list[Result]) -> list[str]:
    right = accuracy(runs)
    return [
        row.task.name + " (held out)" * row.task.held_out,
        name,
        f"{loss(runs):.4g}",
        "" if right is None else f"{right:.1f}%",
        *(f"{loss(runs, mark) / loss(row.baseline):.3f}" for mark in MARKS),
        f"{fmean(run.updates for run in runs):.0f}",
        f"{fmean(run.seconds for run in runs):.0f}",
    ]


def summary_line(name: str, which: str, rows: list[Row]) -> list[str]:
    ratios = [loss(row.methods[name]) / loss(row.baseline) for row in rows]
    pairs = [(accuracy(row.methods[name]), accuracy(row.baseline)) for row in rows]
    gains = [own - baseline for own, baseline in pairs if own is not None and baseline is not None]
    return [
        name,
        f"{which} ({len(rows)})",
        f"{median(ratios):.3f}",
        f"{max(ratios):.3f}",
        f"{fmean(max(0, ratio - 1) for ratio in ratios):.3f}",
        f"{median(gains):+.1f}, {min(gains):+.1f}" if gains else "",
    ]


def tables(rows: list[Row]) -> str:
    """Every run, then a summary of each method. Ratios are to the baseline's final loss."""
    runs, summary = [], []
    for row in rows:
        runs.append(run_line(row, f"sweep: 2^{math.log2(row.rate):g}, {row.decay}", row.baseline))
        runs += [run_line(row, name, results) for name, results in row.methods.items()]
    for name in dict.fromkeys(name for row in rows for name in row.methods):
        entered = [row for row in rows if name in row.methods]
        summary.append(summary_line(name, "all", entered))
        if held_out := [row for row in entered if row.task.held_out]:
            summary.append(summary_line(name, "held out", held_out))
    parts = [markdown(["Task", "Method", "Loss", "Accuracy", *map(str.capitalize, MARKS), "Updates", "Seconds"], runs)]
    if summary:
        parts.append(
            markdown(["Method", "Tasks", "Median", "Worst", "Mean shortfall", "Accuracy: median, worst"], summary)
        )
    return "\n\n".join(parts)
