"""Times the JustGoal paper's ten operators on its shapes, beside their peers, and writes JSON and a table."""

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch

import justgoal_kernels as jg
from justgoal_kernels.cli import run_command
from justgoal_kernels.console import log, table
from justgoal_kernels.gate.baselines import gradients
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.timing import Contender, interleave, round_to

from . import stored
from .paper_rows import OPERATORS
from .peers.contest import Function, Peer
from .rows import ROUNDS, Row, ceilings

SECONDS_EACH = 0.1
Measured = Mapping[str, Any]  # one row: case, extra, limit, us and failed, the last two by contender


class _Results(TypedDict):
    machine: dict[str, Any]
    ceilings: dict[str, float]
    operators: dict[str, Any]


def _contender(row: Row, function: Function) -> Contender:
    if row.sample.spec == "forward":
        return Contender(lambda _: function(row.args))

    def forward() -> tuple[Any, ...]:
        args, leaves, grads = row.fresh()
        return [function(args)], leaves, grads

    return Contender(lambda state: gradients(*state), forward)


def _measure(sample: Sample, peers: Mapping[str, Peer], rates: Mapping[str, float]) -> dict[str, Any]:
    spec = sample.definition[1]
    flops, moved = spec.work(args := sample.inputs("cuda", exact=False))
    flops_per_second = rates["flops_per_second"] * 2 / spec.operands(args).itemsize
    del args
    with torch.set_grad_enabled(sample.spec == "backward"):
        row = Row(sample, peers)
        with jg.strict():
            timings = interleave({name: _contender(row, f) for name, f in row.functions.items()}, ROUNDS, SECONDS_EACH)
    times = {name: timing.us for name, timing in timings.items()}
    log.info("%s %s: %s; failed: %s", sample.op, sample.case.name, times, row.failed)
    limit = round_to(1e6 * max(flops / flops_per_second, moved / rates["bytes_per_second"]), 4)
    return {"case": sample.case.name, "limit": limit, "us": times, "failed": row.failed}


def _fastest_peer(row: Measured) -> str | None:
    return min((name for name in row["us"] if name != "jg"), key=row["us"].get, default=None)


def _ratio(row: Measured) -> float | None:
    peer = _fastest_peer(row)
    return None if peer is None else row["us"][peer] / row["us"]["jg"]


def _share(rows: Sequence[Measured]) -> str:
    share = statistics.geometric_mean(row["limit"] / row["us"]["jg"] for row in rows)
    return f"{share:.0%}" if share >= 0.01 else "<1%"


def _summary_cells(rows: Sequence[Measured]) -> list[str]:
    if not rows:
        return ["not measured", "", "", "", ""]
    ours, ratios = [row["us"]["jg"] for row in rows], [ratio for row in rows if (ratio := _ratio(row))]
    peers = ", ".join(dict.fromkeys(filter(None, map(_fastest_peer, rows)))) or "none ran"
    partial = f" on {len(ratios)} of {len(rows)} rows" if len(ratios) < len(rows) else ""
    against = [f"{statistics.geometric_mean(ratios):.2f}x{partial}", f"{min(ratios):.2f}x"] if ratios else ["", ""]
    return [f"{min(ours):,.1f} to {max(ours):,.1f}", peers, *against, _share(rows)]


def summary(run: Mapping[str, Any]) -> str:
    """Geometric means over the paper's shapes."""
    header = ["Operator", "jg, us", "Fastest peers", "Against them", "Worst row", "Of the limit", "Paper, on a B200"]
    measured = {key: [row for row in run["operators"].get(key, ()) if not row["extra"]] for key in OPERATORS}
    return table(header, [[o.title, *_summary_cells(measured[key]), f"{o.paper:.2f}x"] for key, o in OPERATORS.items()])


def _row_cells(row: Measured) -> list[str]:
    peer = _fastest_peer(row)
    against = [f"{row['us'][peer]:,.1f} {peer}", f"{_ratio(row):.2f}x"] if peer else ["", ""]
    case = f"{row['case']} (extra)" if row["extra"] else row["case"]
    return [case, f"{row['us']['jg']:,.1f}", *against, _share([row])]


def markdown(run: Mapping[str, Any]) -> str:
    machine, rates = run["machine"], run["ceilings"]
    rows = [(OPERATORS[key].title, row) for key in OPERATORS for row in run["operators"].get(key, ())]
    header = ["Operator", "Case", "jg, us", "Fastest peer, us", "Against it", "Of the limit"]
    failures = {f"- {name} failed on {title}: {why}": None for title, r in rows for name, why in r["failed"].items()}
    parts = [
        f"{machine['gpu']}, torch {machine['torch']}, Triton {machine['triton']}. Limits: "
        f"{rates['bytes_per_second'] / 1e12:.2f} TB/s and {rates['flops_per_second'] / 1e12:.0f} TFLOP/s, measured.\n"
        "Extra rows are not among the paper's shapes, and count toward no mean.",
        summary(run),
        table(header, [[title, *_row_cells(row)] for title, row in rows]),
        "\n".join(failures),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _measure_all(options: argparse.Namespace) -> None:
    if options.update:
        run = stored.read_to_update(options.out, _Results)
    else:
        run = stored.new_run() | {"operators": {}, "ceilings": ceilings()}
    for key in options.operators:
        operator, rows = OPERATORS[key], []
        for extra, samples in ((False, operator.rows), (True, operator.extra_rows)):
            for sample in samples:
                peers = {name: peer for name, peer in operator.peers(sample).items() if name not in options.skip}
                rows.append(_measure(sample, peers, run["ceilings"]) | {"extra": extra})
                torch.cuda.empty_cache()
        with jg.strict():
            run["operators"][key] = rows + [row | {"extra": False} for row in operator.own_rows(SECONDS_EACH)]
        stored.save(options.out, run)  # a peer may crash the process


def _run(options: argparse.Namespace) -> None:
    if not options.report_only:
        _measure_all(options)
    stored.publish(options.out, markdown(stored.read(options.out, _Results)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.paper", description=__doc__)
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=list(OPERATORS), help="default: all")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="leave this peer out")
    stored.add_options(parser, "paper")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
