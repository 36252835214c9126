"""Processes that threads share, and the cases that they run."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from justgoal_kernels.console import log
from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.processes import Child
from justgoal_kernels.gate.samples import Sample, cases_of, main_tensor
from justgoal_kernels.gate.stages import WORKER_BYTES
from justgoal_kernels.runtime.errors import lacks_memory
from justgoal_kernels.runtime.specs.definition import OPS

CASE_SECONDS = 120
HEAVY_ELEMENTS = 2**26  # of the main input, or of the logits or scores that a reference holds
T = TypeVar("T")


@functools.cache
def _is_heavy(op: str, name: str, seed: int) -> bool:
    case = next(case for case in OPS[op].cases if case.name == name)
    args = Sample(op, "forward", case, seed).inputs("meta")
    logits = args.input.shape[:-1].numel() * len(args.linear_weight) if "linear_weight" in args._fields else 0
    dense = "key" in args._fields and args.key.ndim == 4  # packed documents have three axes
    scores = args.query.shape[:3].numel() * args.key.shape[2] if dense else 0
    return max(main_tensor(args).numel(), logits, scores) >= HEAVY_ELEMENTS


@functools.cache
def samples_of(candidate: Candidate, seed: int, large: bool = False) -> list[tuple[Sample, bool]]:
    """The gate's parity cases, with whether each is heavy, those last. `large` ones need the whole card."""
    cases = cases_of(candidate.definition[0], "parity", candidate.classes, seed)
    samples = [Sample(candidate.op, candidate.spec, case, seed) for case, _ in cases if (case.pieces > 1) == large]
    return sorted(((each, _is_heavy(each.op, each.case.name, seed)) for each in samples), key=lambda pair: pair[1])


class Pool:
    """Of the children, only `heavy` work on heavy cases at once."""

    def __init__(self, children: Sequence[Child], heavy: int = 1) -> None:
        self._children, self._heavy = children, threading.Semaphore(heavy)
        self._idle: queue.Queue[Child] = queue.Queue()
        for child in children:
            self._idle.put(child)

    @contextlib.contextmanager
    def _borrowed(self, heavy: bool) -> Iterator[Child]:
        with self._heavy if heavy else contextlib.nullcontext():
            child = self._idle.get()
            try:
                yield child
            finally:
                self._idle.put(child)

    def run(self, work: Callable[[Child], T], heavy: bool = False) -> T:
        """Work that runs out of memory gets a second try, since the others may have held it."""
        try:
            with self._borrowed(heavy) as child:
                return work(child)
        except Rejection as rejection:
            if not lacks_memory(rejection):
                raise
        with self._borrowed(heavy=True) as child:
            return work(child)

    def close(self) -> None:
        for child in self._children:
            child.close()


def forked(count: int) -> list[Child]:
    return [Child() for _ in range(count)]


def on_the_gpu(count: int) -> Pool:
    """Forked workers start, and come back from a crash, in a second. Fresh ones must import torch again."""
    from .device import free_bytes

    (first,), fresh = forked(1), False
    try:
        free = first.call(free_bytes, timeout=CASE_SECONDS)
    except Rejection as rejection:
        log.warning("a forked worker cannot use the GPU (%s), so crashes will cost more", rejection)
        first, fresh = Child(gpu=True), True
        free = first.call(free_bytes, timeout=CASE_SECONDS)
    heavy = max(min((count + 2) // 3, free // WORKER_BYTES), 1)
    return Pool([first, *(Child(gpu=fresh) for _ in range(count - 1))], heavy)
