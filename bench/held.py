"""Times the kernels that are bound by arithmetic, alone and while some SMs are held, as under a collective."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch

from justgoal_kernels.cli import chosen_ops, run_command
from justgoal_kernels.console import log, table
from justgoal_kernels.gate import Rejection, baselines, held, timing
from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.processes import Child
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.stages import require_gpu
from justgoal_kernels.runtime.specs.definition import Op
from justgoal_kernels.runtime.stored.tree import Kernel, installed, read_kernel

from . import stored

TIMEOUT = 300
Row = Mapping[str, Any]


class _Run(TypedDict):
    machine: dict[str, Any]
    held_sms: int
    rows: list[dict[str, Any]]


def timed_calls(ops: Sequence[Op], arch: str) -> Iterator[tuple[Kernel, Sample]]:
    """Each timed case in each direction, with the kernel that such a card prefers for it."""
    for op in ops:
        kernels = installed(op.name, arch)
        for spec in op.specs:
            for case, shape_class in cases_of(op, "timed", op.classes):
                if kernel := next((each for each in kernels if each.serves(spec, shape_class)), None):
                    yield kernel, Sample(op.name, spec, case, 0)


def measure(path: Path, sample: Sample, with_torch: bool) -> dict[str, float] | None:
    """The gate's figures, or None for a call that is bound by memory."""
    from justgoal_kernels.gate import device, holding
    from justgoal_kernels.gate.guards import GuardedRun

    torch.cuda.empty_cache()
    spec, args = sample.definition[1], sample.inputs("cuda")
    if not timing.is_bound_by_arithmetic(*spec.work(args), spec.operands(args)):
        return None
    run = GuardedRun(traced(read_kernel(path).module, sample, require_gpu()).compile(), spec, args)
    ours = device.repeating(run)
    us = timing.interleave({"": ours}, 7, seconds_each=0.02)[""].us
    found = {"us": us} | device.held_times(run, ours, us)
    del run, ours, args
    if with_torch:
        found["torch_held"] = holding.slowdown(baselines.contenders(sample, ["torch"])["torch"], 20 * us).ratio
    return found


def _cells(row: Row) -> list[str]:
    if "failed" in row:
        return [row["kernel"], row["case"], "failed", "", "", "", ""]
    ratio = f"**{row['held']:.2f}**" if held.fault(row) else f"{row['held']:.2f}"
    others = [f"{row[key]:.2f}" if key in row else "" for key in ("own_held", "torch_held")]
    return [row["kernel"], row["case"], f"{row['us']:,.0f}", f"{row['us'] * row['held']:,.0f}", ratio, *others]


def markdown(run: Row) -> str:
    machine = run["machine"]
    head = ["Kernel", "Case", "Alone, us", "Held, us", "Ratio", "Without cuBLAS", "Torch's ratio"]
    return (
        f"{machine['gpu']}, torch {machine['torch']}, with {run['held_sms']} SMs held. "
        f"A bold ratio breaks the gate's limit of {held.LIMIT}.\n\n{table(head, map(_cells, run['rows']))}\n"
    )


def _rows(ops: Sequence[Op], with_torch: bool) -> Iterator[Row]:
    calls = timed_calls(ops, require_gpu().arch)
    with contextlib.closing(Child(gpu=True)) as child:
        for kernel, sample in calls:
            try:
                found = child.call(measure, kernel.path, sample, with_torch, timeout=TIMEOUT)
            except Rejection as error:
                found = {"failed": str(error)}
            if found:
                log.info("%s %s: %s", kernel.label, sample.case.name, found)
                yield {"kernel": kernel.label, "case": sample.case.name, **found}


def _main(options: argparse.Namespace) -> int:
    if not options.report_only:
        ops = chosen_ops(options.ops)
        run = stored.read_to_update(options.out, _Run) if options.update else stored.new_run() | {"rows": []}
        run["held_sms"] = held.held_sms(require_gpu().sm_count)
        run["rows"] = [row for row in run["rows"] if row["kernel"].split("/")[-3] not in {op.name for op in ops}]
        stored.save(options.out, run)
        for row in _rows(ops, options.torch):
            run["rows"].append(row)
            stored.save(options.out, run)
    run = stored.read(options.out, _Run)
    stored.publish(options.out, markdown(run))
    return int(any("failed" in row or held.fault(row) for row in run["rows"]))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.held", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    stored.add_options(parser, "held")
    parser.add_argument("--torch", action="store_true", help="also time eager torch on each case")
    parser.set_defaults(run=_main)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
