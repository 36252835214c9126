"""Takes mutants through the gate's parity stage, one case at a time, since most fail at the first."""

import contextlib
import functools
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from justgoal_kernels.gate import Rejection, static
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import compile_sample
from justgoal_kernels.gate.processes import Child
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.stages import COMPILE_SECONDS, WORKER_BYTES
from justgoal_kernels.runtime.plan import Plan
from justgoal_kernels.runtime.target import Target

from .mutations_edits import Mutant

PROBES = 3  # cases with another seed, and so other sizes, which only the comparison of bits sees
HANG_SECONDS, CASE_SECONDS = 5, 120
HEAVY_LOGITS = 10**8
_FAULTS = "timed out|illegal|misaligned|launch fail|assert|invalid (pc|address)|process crashed"


def _is_heavy(sample: Sample) -> bool:
    args = sample.inputs("meta")
    return "linear_weight" in args._fields and args.target.numel() * len(args.linear_weight) > HEAVY_LOGITS


@functools.cache
def samples_of(candidate: Candidate, seed: int) -> list[Sample]:
    """The gate's parity cases, with the slow ones last, and without those that need the whole card."""
    cases = cases_of(candidate.definition[0], "parity", candidate.classes, seed)
    samples = [Sample(candidate.op, candidate.spec, case, seed) for case, _ in cases if case.pieces == 1]
    return sorted(samples, key=_is_heavy)


class Lab:
    """Compilers and GPU workers, shared by threads. With no `workers`, mutants are only compiled."""

    def __init__(self, target: Target, folder: Path, seed: int, jobs: int, workers: int, seconds: float) -> None:
        self._target, self._folder, self._seed = target, folder, seed
        self._children: list[Child] = []
        self._compilers, self._gpus = self._pool([Child() for _ in range(jobs)]), self._pool(self._workers(workers))
        self.runs, self.deadline = bool(workers), time.monotonic() + seconds
        self._locks: dict[Any, threading.Lock] = {}
        self._known: dict[Any, Any] = {}

    def _pool(self, children: list[Child]) -> queue.Queue[Child]:
        pool: queue.Queue[Child] = queue.Queue()
        self._children += children
        for child in children:
            pool.put(child)
        return pool

    def _workers(self, most: int) -> list[Child]:
        """Forked workers come back from a crash in a second, where fresh ones must import torch again."""
        if not most:
            return []
        from .mutations_device import free_bytes

        first, fresh = Child(), False
        try:
            free = first.call(free_bytes, timeout=CASE_SECONDS)
        except Rejection as rejection:
            print(f"a forked worker cannot use the GPU ({rejection}), so crashes will cost more", flush=True)
            first, fresh = Child(gpu=True), True
            free = first.call(free_bytes, timeout=CASE_SECONDS)
        return [first, *(Child(gpu=fresh) for _ in range(min(most, free // WORKER_BYTES) - 1))]

    def close(self) -> None:
        for child in self._children:
            child.close()

    @contextlib.contextmanager
    def _borrowed(self, pool: queue.Queue[Child]) -> Iterator[Child]:
        child = pool.get()
        try:
            yield child
        finally:
            pool.put(child)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._known:
                self._known[key] = make()
        return self._known[key]

    def _compile(self, candidate: Candidate, sample: Sample) -> Plan:
        path = self._once(candidate, lambda: candidate.write(self._folder / str(id(candidate))))
        with self._borrowed(self._compilers) as child:
            return child.call(compile_sample, path, sample, self._target, timeout=COMPILE_SECONDS)["plan"]

    def _try(self, original: Candidate, plan: Plan, sample: Sample) -> tuple[float | None, str | None]:
        """The change to the original's results, and on the gate's own cases its reason for a rejection."""
        from justgoal_kernels.gate.device import parity

        from .mutations_device import WHOLLY, compare, prepare

        key = (original, sample.case.name, sample.seed)
        before = self._once(key, lambda: self._compile(original, sample))
        with self._borrowed(self._gpus) as child:
            seconds = child.call(prepare, before, sample, timeout=CASE_SECONDS)
            try:
                change = child.call(compare, plan, sample, timeout=HANG_SECONDS + 2 * seconds)
            except Rejection as rejection:  # the gate launches it in the same way, and rejects what fails there
                if not re.search(_FAULTS, str(rejection), re.IGNORECASE):
                    raise
                return WHOLLY, f"crash or hang: {rejection}" if sample.seed == self._seed else None
            if change is None or sample.seed != self._seed:  # the same bits get the same verdict
                return change, None
            try:
                child.call(parity, plan, sample, timeout=CASE_SECONDS)
            except Rejection as rejection:
                if re.search("out of memory|timed out", str(rejection)):  # the others' doing
                    raise
                # A rejection counts only where the original passes.
                self._once((*key, "passes"), lambda: child.call(parity, before, sample, timeout=CASE_SECONDS))
                return change, str(rejection)
        return change, None

    def examine(self, mutant: Mutant) -> dict[str, Any]:
        """The `outcome`, with the largest `change` and the gate's `reason`."""
        candidate, changes = mutant.candidate, []
        probes = samples_of(mutant.original, self._seed + 1)
        for sample in samples_of(mutant.original, self._seed) + probes[:: max(len(probes) // PROBES, 1)][:PROBES]:
            if time.monotonic() > self.deadline:
                return {"outcome": "unfinished"}
            try:
                static.check(candidate)
                plan = self._compile(candidate, sample)
            except Rejection as rejection:
                if sample.seed != self._seed:
                    continue  # the gate would not have seen this
                return {"outcome": "invalid", "reason": str(rejection)[-200:]}
            if not self.runs:
                return {"outcome": "compiled"}
            try:
                change, reason = self._try(mutant.original, plan, sample)
            except Rejection as rejection:
                return {"outcome": "error", "reason": f"{sample.case.name}: {rejection}"[:300]}
            changes += [] if change is None else [change]
            if reason:
                outcome = "crashed" if reason.startswith("crash") else "caught"
                return {"outcome": outcome, "change": max(changes), "reason": f"{sample.case.name}: {reason}"[:300]}
        return {"outcome": "survived", "change": max(changes)} if changes else {"outcome": "unchanged"}
