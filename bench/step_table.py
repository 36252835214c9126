"""Runs a table of training steps, each contender in a process of its own, and writes it as JSON and Markdown."""

import argparse
import contextlib
import functools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch

from justgoal_kernels.cli import positive
from justgoal_kernels.console import log, table
from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.processes import Child, cpu_count
from justgoal_kernels.runtime.errors import UsageError

from . import stored, training_steps
from .models import Row, tiny
from .sharing import in_turn
from .training_steps import GIB

TIMEOUT = 480
GIB_PER_JOB = 6


class Table(NamedTuple):
    name: str
    method: str  # for the caption
    rows: Mapping[str, Row]
    contenders: tuple[str, ...]
    ratios: tuple[tuple[str, str], ...]  # ours, and the contender that it is held against
    per_round: int  # steps
    prepare: Callable[[Row, str, str], None]  # as in training_steps.py, like the next two
    measure: Callable[[Row, str, str, int, bool], dict[str, Any]]
    first_step: Callable[[Row, str, str], float] | None = None
    takes_part: Callable[[Row, str], bool] = lambda row, contender: True


class _Results(TypedDict):
    machine: dict[str, Any]
    rows: Any


def read(path: Path) -> dict[str, Any]:
    return stored.read(path, _Results)


@contextlib.contextmanager
def _children(names: Sequence[Any]) -> Iterator[dict[Any, Child]]:
    children = {name: Child(gpu=True) for name in names}
    try:
        yield children
    finally:
        with ThreadPoolExecutor(len(children)) as pool:
            list(pool.map(Child.close, children.values()))


def _call(child: Child, function: Any, *args: Any) -> Any:
    """The value, or the `Rejection`. Either way the child gives back its GPU memory."""
    try:
        value = child.call(function, *args, timeout=TIMEOUT)
        child.call(training_steps.release, timeout=TIMEOUT)
    except Rejection as rejection:
        return rejection
    return value


def _earlier(path: Path, machine: Mapping[str, Any], rows: Mapping[str, Row]) -> dict[str, Any]:
    run = stored.read_to_update(path, _Results, machine)
    if any(row["title"] != rows[name].title for name, row in run["rows"].items() if name in rows):
        raise UsageError(f"{path} was measured with another model, so --update would mix the two")
    return run


def _run(steps: Table, options: argparse.Namespace) -> None:
    rows = {name: steps.rows[name] for name in options.rows}
    rows = {name: tiny(row) for name, row in rows.items()} if options.tiny else rows
    # Liger changes transformers for the whole process. Compiling is slow, so there each row has a process.
    cells = [(name, c) for name in rows for c in options.contenders if steps.takes_part(rows[name], c)]
    if not cells:
        raise UsageError("none of these contenders takes part in these rows")
    homes = {(name, c): (c, name if "compile" in c else "") for name, c in cells}
    distinct = sorted(set(homes.values()), key=lambda home: (not home[0].startswith("compile"), home))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, cpu_count() // len(distinct))))

    with _children(distinct) as children:
        machine = stored.machine_for_models(options.tiny)
        fresh: dict[str, Any] = {"machine": machine, "rows": {}}
        run = _earlier(options.out, machine, rows) if options.update else fresh
        device = "cuda" if machine["gpu"] else "cpu"
        room = torch.cuda.get_device_properties(0).total_memory // (GIB_PER_JOB * GIB) if machine["gpu"] else 1

        def prepare(home: tuple[str, str]) -> None:
            for name, contender in (cell for cell in homes if homes[cell] == home):
                failure = _call(children[home], in_turn, steps.prepare, rows[name], contender, device)
                log.info("%s %s: %s", name, contender, failure or "compiled")

        with ThreadPoolExecutor(options.jobs or max(1, min(cpu_count(), room))) as pool:
            list(pool.map(prepare, distinct))
        if options.compile_only:
            return
        # The slowest cells come last, so that an interrupted run has the most.
        for name, contender in sorted(homes, key=lambda cell: cell[1] == "eager" and rows[cell[0]].batch > 1):
            row = run["rows"].setdefault(name, rows[name]._asdict() | {"results": {}, "failed": {}})
            profile = options.profile is not None and contender in (options.profile or steps.contenders)
            arguments = (rows[name], contender, device, options.steps, profile)
            result = _call(children[homes[name, contender]], steps.measure, *arguments)
            for part in ("results", "failed"):
                row[part].pop(contender, None)
            if isinstance(result, Rejection):
                row["failed"][contender] = str(result)
            else:
                row["results"][contender] = result
            stored.save(options.out, run)
            log.info("%s %s: %s", name, contender, _cell(row, contender))
    for name, contender in homes if options.cold else ():
        if result := run["rows"][name]["results"].get(contender):
            with _children([name]) as alone:
                seconds = _call(alone[name], steps.first_step, rows[name], contender, device)
            log.info("%s %s, first step: %s", name, contender, seconds)
            if not isinstance(seconds, Rejection):
                result["first_step_s"] = seconds
                stored.save(options.out, run)


def _cell(row: Mapping[str, Any], contender: str) -> str:
    if (result := row["results"].get(contender)) is None:
        return "failed" if contender in row["failed"] else ""
    memory = f" ({result['peak_gib']:.1f}, {result['working_gib']:.1f})" if "peak_gib" in result else ""
    return f"**{result['ms']:.1f}**{memory}"


def _speedup(rows: Sequence[Mapping[str, Any]], ours: str, theirs: str) -> str:
    """The geometric mean, unless a row lacks a time."""
    if not all({ours, theirs} <= row["results"].keys() for row in rows):
        return ""
    return f"{statistics.geometric_mean(r['results'][theirs]['ms'] / r['results'][ours]['ms'] for r in rows):.2f}x"


def _is_dense(row: Mapping[str, Any]) -> bool:
    return row["batch"] > 1 and not any(row.get(part) for part in ("experts", "recurrent", "job"))


def markdown(steps: Table, run: Mapping[str, Any]) -> str:
    machine, rows = run["machine"], list(run["rows"].values())
    names = [name for name in steps.contenders if any(_cell(row, name) for row in rows)]
    ratios = [pair for pair in steps.ratios if set(pair) <= set(names)]
    body = [[r["title"], *(_cell(r, name) for name in names), *(_speedup([r], *pair) for pair in ratios)] for r in rows]
    if ratios and len(dense := [row for row in rows if _is_dense(row)]) > 1:
        title = f"geometric mean of the {len(dense)} dense rows of 2 x {dense[0]['length']} tokens"
        body.append([title, *[""] * len(names), *(_speedup(dense, *pair) for pair in ratios)])
    parts = [
        f"{machine['gpu'] or 'CPU'}, torch {machine['torch']}, transformers {machine['transformers']}; "
        f"{steps.method}.\nEach cell is **ms per step**, then on a GPU the peak GiB and the "
        "part of it above the weights, gradients and optimizer state.",
        table(["model", *names, *(f"{ours} against {theirs}" for ours, theirs in ratios)], body),
    ]
    cold = [[r["title"], *(r["results"].get(name, {}).get("first_step_s") for name in names)] for r in rows]
    if body := [[title, *(f"{s:.1f}" if s else "" for s in times)] for title, *times in cold if any(times)]:
        parts += ["Seconds to the end of the first step, with empty compile caches.", table(["model", *names], body)]
    if failures := [f"- {name} failed on {row['title']}: {why}" for row in rows for name, why in row["failed"].items()]:
        parts.append("\n".join(failures))
    return "\n\n".join(parts) + "\n"


def _main(steps: Table, options: argparse.Namespace) -> int:
    if not options.report_only:
        _run(steps, options)
        if options.compile_only:
            return 0
    stored.publish(options.out, markdown(steps, run := read(options.out)))
    return int(any(name.startswith("jg") for row in run["rows"].values() for name in row["failed"]))


def parser_for(steps: Table, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m bench.{steps.name}", description=description)
    parser.add_argument("--rows", nargs="+", choices=steps.rows, default=list(steps.rows), help="default: all")
    parser.add_argument(
        "--contenders", nargs="+", choices=steps.contenders, default=steps.contenders, help="default: all"
    )
    stored.add_out(parser, steps.name)
    parser.add_argument("--steps", type=positive, default=steps.per_round, help="in each of the three timed rounds")
    parser.add_argument("--jobs", type=positive, help="processes that compile at once; default: what fits")
    parser.add_argument("--profile", nargs="*", choices=steps.contenders, help="add each kernel's time to the JSON")
    if steps.first_step:
        parser.add_argument("--cold", action="store_true", help="also time each first step, with empty compile caches")
    parser.add_argument("--update", action="store_true", help="keep the other cells that the JSON has")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the benchmark; needs no GPU")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--compile-only", action="store_true", help="fill the compilers' caches, and time nothing")
    only.add_argument("--report-only", action="store_true", help="print the table from the JSON; needs no GPU")
    parser.set_defaults(run=functools.partial(_main, steps), cold=False)
    return parser
