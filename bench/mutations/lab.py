"""Takes mutants through the gate's parity stage, one case at a time, since most fail at the first."""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from justgoal_kernels.gate import Rejection, float16, static
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import compile_sample
from justgoal_kernels.gate.processes import Child
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.stages import COMPILE_SECONDS
from justgoal_kernels.runtime.compilers import cache
from justgoal_kernels.runtime.compilers.cubin import function_sections
from justgoal_kernels.runtime.errors import lacks_memory
from justgoal_kernels.runtime.plans.plan import Plan, Step, launches
from justgoal_kernels.runtime.plans.target import Target

from .edits import Mutant
from .workers import CASE_SECONDS, Pool, forked, on_the_gpu, samples_of

PROBES = 3  # cases with another seed, and so other sizes, which only the comparison of bits sees
HANG_SECONDS = 5
Effect = tuple[float | None, str | None]
_FAULTS = "timed out|illegal|misaligned|launch fail|assert|invalid (pc|address)|process crashed"


def _with_code(step: Step) -> dict[str, Any]:
    binary = cache.load(step["binary"])
    assert binary is not None
    sections = function_sections(binary.cubin, step["name"])
    return {**step, "binary": [each for each in sections if ".nv_debug" not in each]}  # those name source files


def same_code(before: Plan, plan: Plan) -> bool:
    """Whether the fault is in code that this case compiles out. It then needs no GPU."""
    return list(map(_with_code, launches(before))) == list(map(_with_code, launches(plan)))


def _check_range(plan: Plan, sample: Sample) -> None:
    if float16.is_forbidden(sample):
        float16.check(plan)


class Lab:
    """Compilers and GPU workers, shared by threads. With no `workers`, mutants are only compiled."""

    def __init__(self, target: Target, folder: Path, seed: int, jobs: int, workers: int, seconds: float) -> None:
        self._target, self._folder, self._seed = target, folder, seed
        self._compilers, self._gpus = Pool(forked(jobs)), on_the_gpu(workers) if workers else Pool([])
        self.runs, self.deadline = bool(workers), time.monotonic() + seconds
        self._locks: dict[Any, threading.Lock] = {}
        self._known: dict[Any, Any] = {}

    def close(self) -> None:
        self._compilers.close()
        self._gpus.close()

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._known:
                self._known[key] = make()
        return self._known[key]

    def _compile(self, candidate: Candidate, sample: Sample) -> Plan:
        path = self._once(candidate, lambda: candidate.write(self._folder / str(id(candidate))))
        job = compile_sample, path, sample, self._target
        return self._compilers.run(lambda child: child.call(*job, timeout=COMPILE_SECONDS)["plan"])

    def _same_code(self, before: Plan, plan: Plan) -> bool:
        return bool(self._compilers.run(lambda child: child.call(same_code, before, plan, timeout=CASE_SECONDS)))

    def _try(self, original: Candidate, before: Plan, plan: Plan, sample: Sample, child: Child) -> Effect:
        """The change to the original's results, and on the gate's own cases its reason for a rejection."""
        from justgoal_kernels.gate.device import parity

        from .device import WHOLLY, compare, prepare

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
            if lacks_memory(rejection) or "timed out" in str(rejection):  # the others' doing
                raise
            # A rejection counts only where the original passes.
            self._once((original, sample.case.name), lambda: child.call(parity, before, sample, timeout=CASE_SECONDS))
            return change, str(rejection)
        return change, None

    def _float16(self, mutant: Mutant, samples: Sequence[Sample]) -> str | None:
        """The compile stage's reason for a rejection. It is asked last, so that the log shows where it alone helps."""

        def check(candidate: Candidate, sample: Sample) -> None:
            plan = self._compile(candidate, sample)
            self._compilers.run(lambda child: child.call(_check_range, plan, sample, timeout=COMPILE_SECONDS))

        for sample in samples:
            try:
                check(mutant.candidate, sample)
            except Rejection as rejection:
                check(mutant.original, sample)
                return f"{sample.case.name}: {rejection}"[:300]
        return None

    def _unasserted(self, mutant: Mutant) -> str | None:
        """The gate's reason for a rejection on an invalid case, on which the original's assertion fails as it must."""
        from justgoal_kernels.gate.device import assertion

        def check(candidate: Candidate, sample: Sample, _: Child) -> None:
            with contextlib.closing(Child()) as child:
                child.call(assertion, self._compile(candidate, sample), sample, timeout=CASE_SECONDS)

        original, candidate = mutant.original, mutant.candidate
        for case, _ in cases_of(original.definition[0], "invalid", original.classes, self._seed) if self.runs else ():
            sample = Sample(original.op, original.spec, case, self._seed)
            try:
                self._gpus.run(functools.partial(check, candidate, sample))
            except Rejection as rejection:
                self._gpus.run(functools.partial(check, original, sample))
                return f"{case.name}: {rejection}"[:300]
        return None

    def examine(self, mutant: Mutant) -> dict[str, Any]:
        """The `outcome`, with the largest `change` and the gate's `reason`."""
        original, candidate, changes = mutant.original, mutant.candidate, {}
        try:
            static.check(candidate)
        except Rejection as rejection:
            return {"outcome": "invalid", "reason": str(rejection)}
        probes = samples_of(original, self._seed + 1)
        probes = probes[:: max(len(probes) // PROBES, 1)][:PROBES]
        for sample, heavy in samples_of(original, self._seed) + probes:
            if time.monotonic() > self.deadline:
                return {"outcome": "unfinished"}
            try:
                plan = self._compile(candidate, sample)
            except Rejection as rejection:
                if sample.seed != self._seed:
                    continue  # the gate would not have seen this
                return {"outcome": "invalid", "reason": str(rejection)[-200:]}
            try:
                key = original, sample.case.name, sample.seed
                before = self._once(key, functools.partial(self._compile, original, sample))
                if self._same_code(before, plan):
                    continue
                if not self.runs:
                    return {"outcome": "compiled"}
                change, reason = self._gpus.run(functools.partial(self._try, original, before, plan, sample), heavy)
            except Rejection as rejection:
                return {"outcome": "error", "reason": f"{sample.case.name}: {rejection}"[:300]}
            if change is not None:
                changes[sample.case.name + ("" if sample.seed == self._seed else ", other sizes")] = change
            if reason:
                outcome = "crashed" if reason.startswith("crash") else "caught"
                return {"outcome": outcome, "change": change, "reason": f"{sample.case.name}: {reason}"[:300]}
        changed = [sample for sample, _ in samples_of(original, self._seed) if sample.case.name in changes]
        try:
            if reason := self._float16(mutant, changed) or self._unasserted(mutant):
                return {"outcome": "caught", "reason": reason}
        except Rejection as rejection:
            return {"outcome": "error", "reason": str(rejection)[:300]}
        if not changes:
            return {"outcome": "unchanged"}
        return {"outcome": "survived", "change": max(changes.values()), "changes": changes}
