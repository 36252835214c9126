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


def _run(options: argparse.Namespace) -> dict[str, Any]:
    run = stored.new_run()
    ops = chosen_ops(options.ops) if options.ops else [op for op in chosen_ops([]) if op.name in CONTESTS]
    if internal := [op.name for op in ops if not op.functions]:
        raise UsageError(f"{internal[0]} is an internal op, whose time is part of the rows of those that use it")
    if any("fp8" in op.name for op in ops):
        raise UsageError("the rows of the FP8 ops are those of `python -m bench.fp8_ops`")
    timed = {op: [Sample(op.name, "forward", case, 0) for case in op.cases if case.kind == "timed"] for op in ops}
    groups = [[sample] for samples in timed.values() for sample in samples]
    for op, samples in timed.items():
        tiny = dataclasses.replace(samples[0].case, name="host", params=CONTESTS[op.name].tiny)
        next(group for group in groups if group[0].op == op.name).append(samples[0]._replace(case=tiny))
    batches = -(-len(groups) // options.jobs)
    found = [row for batch in range(batches) for row in measured(groups[batch::batches], rows.measure, options.skip)]
    order = [(sample.op, sample.case.name) for group in groups for sample in group]
    found.sort(key=lambda row: order.index((row["op"], row["case"])))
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
    parser.add_argument("--jobs", type=positive, default=min(cpu_count(), 8), help="rows that warm up at once")
    parser.add_argument("--no-growth", action="store_true", help="leave out the runs on more tokens")
    stored.add_options(parser, "bench")
    parser.set_defaults(run=_main)
    sys.exit(run_command(parser, None))
