"""Runs the shipped kernels' parity on many seeds. They are trusted, so each worker traces them in its own process."""

import contextlib
import functools
import random
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.stages import COMPILE_SECONDS
from justgoal_kernels.runtime.target import Target
from justgoal_kernels.runtime.trace import Trace, stand_ins
from justgoal_kernels.runtime.tree import import_kernel

from .mutations_workers import Pool, forked, on_the_gpu, samples_of

_module = functools.cache(import_kernel)


def check(path: Path, sample: Sample, target: Target, runs: bool) -> bool:
    """In a worker. Whether the case ran."""
    trace = Trace(*sample.definition, stand_ins(sample.inputs("meta")), target)
    if reason := trace.refusal(_module(path)):
        raise Rejection(f"supports() refuses a case of its class: {reason}")
    trace.record(_module(path))
    plan = trace.compile()
    if not runs:
        return False
    from justgoal_kernels.gate.device import parity

    return parity(plan, sample) is not None


def results(
    candidates: Sequence[Candidate], seeds: Sequence[int], large: bool, target: Target, workers: int, runs: bool
) -> Iterator[dict[str, Any]]:
    """For each seed, the number of `cases` that passed and the kernels `rejected`."""
    workers = 1 if large and runs else workers
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jg-seeds-")))
        paths = {each: each.write(folder / str(index)) for index, each in enumerate(candidates)}
        pool = on_the_gpu(workers) if runs else Pool(forked(workers), workers)
        stack.callback(pool.close)
        threads = ThreadPoolExecutor(4 * workers)  # those that wait with a heavy case must leave no worker idle
        stack.callback(threads.shutdown, cancel_futures=True)

        def run(candidate: Candidate, sample: Sample, heavy: bool) -> bool | str:
            job = check, paths[candidate], sample, target, runs
            try:
                return bool(pool.run(lambda child: child.call(*job, timeout=COMPILE_SECONDS), heavy))
            except Rejection as rejection:
                return f"{sample.case.name}: {rejection}"

        pending = []
        for seed in seeds:
            jobs = [(each, *pair) for each in candidates for pair in samples_of(each, seed, large)]
            random.shuffle(jobs)  # neighbours share variants, and would wait for one another
            pending.append([(job[0].name, threads.submit(run, *job)) for job in jobs])
        for seed, futures in zip(seeds, pending, strict=True):
            answers = [(name, future.result()) for name, future in futures]
            rejected = {name: answer for name, answer in answers if isinstance(answer, str)}
            yield {"seed": seed, "cases": sum(answer is True for _, answer in answers), "rejected": rejected}
