"""Runs the shipped kernels' parity on many seeds. They are trusted, so each worker traces them in its own process."""

import collections
import contextlib
import functools
import random
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.stages import COMPILE_SECONDS
from justgoal_kernels.runtime.plans.target import Target
from justgoal_kernels.runtime.stored.sources import import_kernel

from .workers import Pool, forked, on_the_gpu, samples_of

Answers = list[tuple[str, bool | str]]  # for each kernel's name: whether a case ran, or why it failed
_module = functools.cache(import_kernel)


def check(paths: Sequence[Path], sample: Sample, target: Target, runs: bool) -> bool:
    """In a worker. Whether the case ran."""
    first, *others = (traced(_module(path), sample, target).compile() for path in paths)
    if not runs:
        return False
    from justgoal_kernels.gate.device import parity

    return parity(first, sample, *others) is not None


def _jobs(candidates: Sequence[Candidate], seed: int, large: bool) -> list[tuple[list[Candidate], Sample, bool]]:
    """Each sample with all the kernels that serve it, so that its reference is computed once."""
    jobs: dict[tuple[str, ...], tuple[list[Candidate], Sample, bool]] = {}
    for candidate in candidates:
        for sample, heavy in samples_of(candidate, seed, large):
            jobs.setdefault((sample.op, sample.spec, sample.case.name), ([], sample, heavy))[0].append(candidate)
    return random.sample(list(jobs.values()), len(jobs))  # neighbours share variants, and would wait for one another


def _result(seed: int, futures: Sequence[Future[Answers]]) -> dict[str, Any]:
    answers = [pair for future in futures for pair in future.result()]
    rejected = {name: answer for name, answer in answers if isinstance(answer, str)}
    return {"seed": seed, "cases": sum(answer is True for _, answer in answers), "rejected": rejected}


def parity_results(
    candidates: Sequence[Candidate], seeds: Sequence[int], large: bool, target: Target, workers: int, runs: bool
) -> Iterator[dict[str, Any]]:
    """For each seed, the number of `cases` that passed and the kernels `rejected`."""
    workers = 1 if large and runs else workers
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jg-seeds-")))
        paths = {each: each.write(folder / str(index)) for index, each in enumerate(candidates)}
        pool = on_the_gpu(workers) if runs else Pool(forked(workers), workers)
        stack.callback(pool.close)
        threads = ThreadPoolExecutor(workers)  # any more would wait for a worker while later cases overtake them
        stack.callback(threads.shutdown, cancel_futures=True)

        def run(some: Sequence[Candidate], sample: Sample, heavy: bool) -> Answers:
            job = check, [paths[each] for each in some], sample, target, runs
            try:
                answer = pool.run(lambda child: child.call(*job, timeout=COMPILE_SECONDS), heavy)
            except Rejection as rejection:
                answer = f"{sample.case.name}: {rejection}"
                singly = [pair for each in some if len(some) > 1 for pair in run([each], sample, heavy)]
                if any(isinstance(each, str) for _, each in singly):  # or the fault comes and goes, and counts for all
                    return singly
            return [(each.name, answer) for each in some]

        pending: collections.deque[tuple[int, list[Future[Answers]]]] = collections.deque()
        for seed in seeds:
            pending.append((seed, [threads.submit(run, *job) for job in _jobs(candidates, seed, large)]))
            if len(pending) > 1:
                yield _result(*pending.popleft())
        yield from (_result(*each) for each in pending)
