"""Measures rows in processes of their own, so that peers compile in parallel and a crash fails only one row."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from justgoal_kernels.console import log
from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.processes import Child
from justgoal_kernels.gate.samples import Sample

from . import rows
from .sharing import in_turn

TIMEOUT = 600
Measure = Callable[..., dict[str, Any]]  # a function of `rows`


def measured_in(child: Child, measure: Measure, sample: Sample, *args: Any) -> dict[str, Any]:
    try:
        row = child.call(measure, sample, *args, timeout=TIMEOUT)
    except Rejection as error:
        row = {"results": {}, "failed": {"jg": str(error)}}
    times = [f"{name} {result['us']:g}" for name, result in row["results"].items()]
    times += [f"{name} failed ({why})" for name, why in row["failed"].items()]
    log.info("%s %s: %s", sample.op, sample.case.name, ", ".join(times))
    return {"op": sample.op, "case": sample.case.name, **row}


def measured(groups: Sequence[Sequence[Sample]], measure: Measure, skip: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each group has a process. All warm up at once, and then every row is timed alone."""

    def warm_up(child: Child, group: Sequence[Sample]) -> None:
        for sample in group:
            with contextlib.suppress(Rejection):  # it shows again when the row is timed
                child.call(in_turn, rows.warm_up, sample, skip, timeout=TIMEOUT)

    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(contextlib.closing(Child(gpu=True))) for _ in groups]
        with ThreadPoolExecutor(len(groups)) as pool:
            list(pool.map(warm_up, children, groups))
        for child, group in zip(children, groups, strict=True):
            yield from (measured_in(child, measure, sample, skip) for sample in group)
            child.close()
