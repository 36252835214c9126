"""Times every op beside its peers, and writes JSON, a table and a plot."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from justgoal_kernels.cli import chosen_ops, positive, run_command
from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.processes import Child, cpu_count
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.stages import require_gpu
from justgoal_kernels.runtime.cases import Case
from justgoal_kernels.runtime.files import parse_record, read_text, write_record

from . import report, rows
from .peers import HOST

FORMAT = 1
TIMEOUT = 600


def _measure(samples: Sequence[Sample], skip: Sequence[str]) -> list[dict[str, Any]]:
    """Warms all the rows up at once, then times them one at a time."""

    def prepare(child: Child, sample: Sample) -> None:
        child.call(rows.prepare, sample, sample.case.name == "host", skip, timeout=TIMEOUT)

    found = []
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(contextlib.closing(Child(gpu=True))) for _ in samples]
        with ThreadPoolExecutor(len(samples)) as pool:
            warmed = [pool.submit(prepare, *pair) for pair in zip(children, samples, strict=True)]
        for child, sample, ready in zip(children, samples, warmed, strict=True):
            try:
                ready.result()
                row = child.call(rows.host_times if sample.case.name == "host" else rows.device_times, timeout=TIMEOUT)
            except Rejection as error:
                row = {"results": {}, "failed": {"jg": str(error)}}
            child.close()
            found.append({"op": sample.op, "case": sample.case.name} | row)
            print(f"measured {sample.op} {sample.case.name}", file=sys.stderr, flush=True)
    return found


def _run(options: argparse.Namespace) -> dict[str, Any]:
    require_gpu()
    from justgoal_kernels.gate.device import machine

    ops = chosen_ops(options.ops)
    samples = [Sample(op.name, "forward", case, 0) for op in ops for case in op.cases if case.kind == "timed"]
    samples += [Sample(op.name, "forward", Case("host", "timed", HOST[op.name][0]), 0) for op in ops]
    batches = [samples[start : start + options.jobs] for start in range(0, len(samples), options.jobs)]
    found = [row for batch in batches for row in _measure(batch, options.skip)]
    return {
        "format": FORMAT,
        "machine": machine(),
        "ceilings": rows.ceilings(),
        "rows": [row for row in found if row["case"] != "host"],
        "host": [row for row in found if row["case"] == "host"],
    }


def _main(options: argparse.Namespace) -> int:
    path = options.out.with_suffix(".json")
    if not options.report_only:
        write_record(path, _run(options))
    run = parse_record(read_text(path), path, FORMAT, "machine", "ceilings", "rows", "host")
    print(tables := report.markdown(run))
    path.with_suffix(".md").write_text(tables, encoding="utf-8")
    report.plot(run, path.with_suffix(".png"))
    return int(any("jg" in row["failed"] for row in (*run["rows"], *run["host"])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the path of the files, without a suffix")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="leave this peer out")
    parser.add_argument("--jobs", type=positive, default=min(cpu_count(), 8), help="rows held on the GPU at once")
    parser.add_argument("--report-only", action="store_true", help="redraw from the JSON; needs no GPU")
    parser.set_defaults(run=_main)
    sys.exit(run_command(parser, None))
