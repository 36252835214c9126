"""Times ops on a seeded draw of real models' shapes, beside their peers, and writes JSON and a table."""

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from justgoal_kernels.cli import positive, run_command
from justgoal_kernels.console import table
from justgoal_kernels.gate.processes import cpu_count

from . import rows, stored
from .drawn_rows import KINDS, drawn
from .report import against_fastest
from .row_workers import measured

Run = Mapping[str, Any]


class _Results(TypedDict):
    machine: dict[str, Any]
    kinds: dict[str, Any]  # each has a seed, and rows


def _summary_cells(draw: Run) -> list[str]:
    contests = [contest for row in draw["rows"] if (contest := against_fastest(row))]
    if not contests:
        return [str(draw["seed"]), "0", "", "", "", ""]
    ratios = [ratio for _, ratio in contests]
    peers = sorted({name for row in draw["rows"] for name in row["results"]} - {"jg"})
    speeds = [f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"]
    return [str(draw["seed"]), str(len(ratios)), *speeds, str(sum(ratio < 0.95 for ratio in ratios)), ", ".join(peers)]


def summary(run: Run) -> str:
    header = ["Kind", "Seed", "Shapes", "Against the fastest peer", "Worst", "Below 0.95x", "Peers"]
    return table(header, [[kind, *_summary_cells(run["kinds"][kind])] for kind in KINDS if kind in run["kinds"]])


def _row_cells(row: Run) -> list[str]:
    if not (contest := against_fastest(row)):
        return [row["op"], row["case"], "", "", ""]
    peer, ratio = contest
    ours, theirs = (f"{row['results'][name]['us']:,.0f}" for name in ("jg", peer))
    return [row["op"], row["case"], ours, f"{theirs} {peer}", f"{ratio:.2f}x"]


def _every_row(run: Run) -> list[Run]:
    return [row for draw in run["kinds"].values() for row in draw["rows"]]


def markdown(run: Run) -> str:
    machine, every = run["machine"], _every_row(run)
    failures = {f"- {name} failed on {row['op']}: {why}": None for row in every for name, why in row["failed"].items()}
    parts = [
        f"{machine['gpu']}, torch {machine['torch']}, Triton {machine['triton']}. Times are of forward + backward.",
        summary(run),
        table(["Op", "Case", "jg, us", "Fastest peer, us", "Against it"], map(_row_cells, every)),
        "\n".join(failures),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _measure_all(options: argparse.Namespace) -> None:
    run = stored.read_to_update(options.out, _Results) if options.update else stored.new_run() | {"kinds": {}}
    for kind in options.kinds:
        samples = sorted(drawn(kind, options.seed, options.shapes), key=lambda each: [*each.case.params.values()][::-1])
        size = -(-len(samples) // options.jobs)  # a model's shapes share a process, and so what peers compile for them
        groups = [samples[first : first + size] for first in range(0, len(samples), size)]
        run["kinds"][kind] = draw = {"seed": options.seed, "rows": []}
        for row in measured(groups, rows.measure_briefly, options.skip):
            draw["rows"].append(row)
            stored.save(options.out, run)


def _run(options: argparse.Namespace) -> int:
    if not options.report_only:
        _measure_all(options)
    stored.publish(options.out, markdown(run := stored.read(options.out, _Results)))
    return int(any("jg" in row["failed"] for row in _every_row(run)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.drawn", description=__doc__)
    add = parser.add_argument
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="default: all")
    add("--seed", type=positive, default=1, help="after tuning on one draw, judge on another; default: 1")
    add("--shapes", type=positive, default=40, metavar="N", help="of each kind; default: 40")
    add("--skip", action="append", default=[], metavar="PEER", help="leave this peer out")
    add("--jobs", type=positive, default=min(cpu_count(), 8), help="processes that warm up at once")
    stored.add_options(parser, "drawn")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
