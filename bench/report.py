"""Turns the JSON of a run into tables and a plot."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from justgoal_kernels.console import table

Run = Mapping[str, Any]


def _names(rows: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in (*row["results"], *row["failed"])))


def _cell(row: Run, name: str) -> str:
    if (result := row["results"].get(name)) is None:
        return "failed" if name in row["failed"] else ""
    details = [f"{result[key]:,.0f}{unit}" for key, unit in (("forward_us", ""), ("mib", " MiB")) if key in result]
    return f"**{result['us']:,.0f}** ({', '.join(details)})"


def against_fastest(row: Run) -> tuple[str, float] | None:
    """The fastest peer, and our speed over its speed."""
    peers = {name: result["us"] for name, result in row["results"].items() if name != "jg"}
    if not peers or "jg" not in row["results"]:
        return None
    best = min(peers, key=lambda name: peers[name])
    return best, peers[best] / row["results"]["jg"]["us"]


def _lead(row: Run) -> str:
    if not (contest := against_fastest(row)):
        return ""
    peer, ratio = contest
    return f"{ratio:.2f}x {peer}"


def _roofline(run: Run, row: Run) -> str:
    if "jg" not in row["results"]:
        return ""
    ceilings = run["ceilings"]
    seconds = max(row["flops"] / ceilings["flops_per_second"], row["bytes"] / ceilings["bytes_per_second"])
    return f"{seconds * 1e6 / row['results']['jg']['us']:.0%}"


def _route(row: Run) -> str:
    return "" if "dispatch" not in row else "jg" if row["dispatch"] else "torch"


def _by_op(rows: Sequence[Run]) -> dict[str, list[Run]]:
    return {op: [row for row in rows if row["op"] == op] for op in dict.fromkeys(row["op"] for row in rows)}


def every_row(run: Run) -> list[Run]:
    return [*run["rows"], *run["host"], *run.get("growth", ())]


def markdown(run: Run) -> str:
    machine, ceilings = run["machine"], run["ceilings"]
    parts = [
        f"{machine['gpu']}, torch {machine['torch']}, Triton {machine['triton']}. Measured ceilings: "
        f"{ceilings['bytes_per_second'] / 1e12:.2f} TB/s and {ceilings['flops_per_second'] / 1e12:.0f} TFLOP/s.\n"
        "Each cell is **forward + backward** in microseconds, then the forward alone and the peak memory."
    ]
    for op, rows in _by_op(run["rows"]).items():
        names = _names(rows)
        header = ["case", *names, "jg against the fastest peer", "of roofline", "default route"]
        body = [
            [row["case"], *(_cell(row, n) for n in names), _lead(row), _roofline(run, row), _route(row)] for row in rows
        ]
        parts += [f"### {op}", table(header, body)]
    if run["host"]:
        names = _names(run["host"])
        body = [[row["op"], *(_cell(row, name) for name in names)] for row in run["host"]]
        parts += ["### Host cost per call", table(["op", *names], body)]
    if growth := run.get("growth"):
        factors = list(dict.fromkeys(factor for row in growth for factor in row["results"]))
        body = [[f"{row['op']} {row['case']}", *(_cell(row, factor) for factor in factors)] for row in growth]
        parts += ["### jg on more tokens", table(["case", *(f"{factor}x" for factor in factors)], body)]
    failures = [(row, name, why) for row in every_row(run) for name, why in row["failed"].items()]
    if failures:
        parts.append("\n".join(f"- {name} failed on {row['op']} {row['case']}: {why}" for row, name, why in failures))
    return "\n\n".join(parts) + "\n"


def plot(run: Run, path: Path) -> None:
    """Each contender's speed as a share of the row's fastest."""
    from matplotlib.figure import Figure

    ops = [row["op"] for row in run["rows"]]
    rows = sorted((row for row in run["rows"] if row["results"]), key=lambda row: ops.index(row["op"]))
    figure = Figure(figsize=(10, 1.2 + 0.22 * len(rows)), layout="constrained")
    panel = figure.subplots()
    for name, marker in zip(_names(rows), itertools.cycle("osD^vP*X<>phd")):
        points = [
            (min(result["us"] for result in row["results"].values()) / row["results"][name]["us"], index)
            for index, row in enumerate(rows)
            if name in row["results"]
        ]
        if points:
            xs, ys = zip(*points, strict=True)
            style: dict[str, Any] = {"s": 90, "color": "black"} if name == "jg" else {"s": 28}
            panel.scatter(xs, ys, marker=marker, label=name, zorder=3, **style)
    panel.set(xlim=(0, 1.04), ylim=(len(rows) - 0.5, -0.5))
    panel.set_yticks(range(len(rows)), [f"{row['op']}: {row['case']}" for row in rows], fontsize=8)
    panel.set_xlabel(f"forward + backward speed, as a share of the fastest\n({run['machine']['gpu']})")
    panel.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=7, fontsize=8)
    figure.savefig(path, dpi=100)
