"""Times every op beside its peers, and writes JSON, a table and a plot."""

import argparse
import contextlib
import dataclasses
import sys
from typing import Any, TypedDict

from justgoal_kernels.cli import chosen_ops, positive, run_command
from justgoal_kernels.gate.processes import Child, cpu_count
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.runtime.errors import UsageError

from . import report, rows, stored
from .peers import CONTESTS
from .row_workers import measured, measured_in


def _for_host_cost(sample: Sample) -> Sample:
    return sample._replace(case=dataclasses.replace(sample.case, name="host", params=CONTESTS[sample.op].tiny))


def _run(options: argparse.Namespace) -> dict[str, Any]:
    run = stored.new_run()
    ops = chosen_ops(options.ops) if options.ops else [op for op in chosen_ops([]) if op.name in CONTESTS]
    if internal := [op.name for op in ops if not op.functions]:
        raise UsageError(f"{internal[0]} is an internal op, whose time is part of the rows of those that use it")
    if any("fp8" in op.name for op in ops):
        raise UsageError("the rows of the FP8 ops are those of `python -m bench.fp8_ops`")
    timed = {op: [Sample(op.name, "forward", case, 0) for case in op.cases if case.kind == "timed"] for op in ops}
    every = [sample for samples in timed.values() for sample in (*samples, _for_host_cost(samples[0]))]
    groups = [every[first :: options.jobs] for first in range(min(options.jobs, len(every)))]
    order = [(sample.op, sample.case.name) for sample in every]
    found = sorted(measured(groups, rows.measure, options.skip), key=lambda row: order.index((row["op"], row["case"])))
    with contextlib.closing(Child(gpu=True)) as child:
        grown = [samples[0] for op, samples in timed.items() if CONTESTS[op.name].tokens and not options.no_growth]
        growth = [measured_in(child, rows.growth, sample) for sample in grown]
    return run | {
        "ceilings": rows.ceilings(),
        "rows": [row for row in found if row["case"] != "host"],
        "host": [row for row in found if row["case"] == "host"],
        "growth": growth,
    }


class _Results(TypedDict):
    machine: dict[str, Any]
    ceilings: Any
    rows: Any
    host: Any


def _updated(earlier: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    """The earlier run, with the rows that were measured again in their places."""
    for part in ("rows", "host", "growth"):
        by_name = {(row["op"], row["case"]): row for each in (earlier, run) for row in each.get(part, ())}
        earlier[part] = list(by_name.values())
    return earlier


def _main(options: argparse.Namespace) -> int:
    if not options.report_only:
        earlier = stored.read_to_update(options.out, _Results) if options.update else None
        run = _run(options)
        stored.save(options.out, _updated(earlier, run) if earlier else run)
    stored.publish(options.out, report.markdown(run := stored.read(options.out, _Results)))
    report.plot(run, options.out.with_suffix(".png"))
    return int(any("jg" in row["failed"] for row in report.every_row(run)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="leave this peer out")
    parser.add_argument("--jobs", type=positive, default=min(cpu_count(), 8), help="processes that warm up at once")
    parser.add_argument("--no-growth", action="store_true", help="leave out the runs on more tokens")
    stored.add_options(parser, "bench")
    parser.set_defaults(run=_main)
    sys.exit(run_command(parser, None))
