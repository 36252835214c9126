"""Takes candidates through the stages, many at a time. A rejected one drops out, and the rest go on."""

import contextlib
import logging
import random
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..console import log
from ..runtime.errors import UsageError, lacks_memory
from ..runtime.plans.plan import Plan
from ..runtime.plans.target import PORTABLE_ARCHS, TARGETS, Target, current_target
from ..runtime.specs.cases import Case
from . import Rejection, behaviour, float16, static
from .candidate import Candidate
from .compiling import compile_sample
from .processes import Child, cpu_count, in_parallel
from .samples import Sample, cases_of

COMPILE_SECONDS = 300
BEHAVIOUR_SECONDS = 900  # for all cases of a class
WORKER_BYTES = 12 * 2**30  # of GPU memory, for any parity case that is not in pieces
CASES_PER_WORKER = 40  # fewer do not pay for starting one
MOST_ASSERTING = 4  # processes at once, each with a CUDA context of its own
_ADMITTED = ("timed", "parity")  # the kinds of case that give results
NEEDS_80_GB = "skipped: it needs a card of 80 GB"
BASELINE_SECONDS = 300  # on top of the timeout, where torch.compile may have to run


@dataclass(eq=False)
class Trial:
    """A candidate, and all that the gate has found out about it."""

    candidate: Candidate
    failure: tuple[str, str] | None = None  # the stage and the reason
    findings: dict[str, Any] = field(default_factory=dict)  # compiled, screen, errors, sanitizer, times, behaviour
    plans: dict[str, Plan] = field(default_factory=dict)  # for this card, by case
    incumbents: dict[str, "Trial"] = field(default_factory=dict)  # by shape class
    dependents: dict[str, "Trial"] = field(default_factory=dict)  # other kernels that its files change, by entry point

    def note(self, section: str, key: str, value: Any) -> None:
        self.findings.setdefault(section, {})[key] = value

    @contextlib.contextmanager
    def stage(self, name: str, where: str = "") -> Iterator[None]:
        try:
            yield
        except Rejection as rejection:
            self.failure = self.failure or (name, f"{where}: {rejection}" if where else str(rejection))


Job = tuple[Trial, Case]
Results = dict[tuple[Trial, str], Any]  # by the case's name


def alive(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.failure is None]


def require_gpu() -> Target:
    if (target := current_target()) is None:
        raise UsageError("this needs an NVIDIA GPU of sm_80 or later, and torch sees none")
    return target


class Gate:
    """`card` is the GPU to run on, or None to compile only. `timeout` bounds each piece of GPU work, in seconds."""

    log_level = logging.INFO  # of each stage's start

    def __init__(self, card: Target | None, jobs: int | None = None, timeout: float = 60) -> None:
        self.card, self._jobs, self._timeout = card, jobs or cpu_count(), timeout
        self.seed = secrets.randbelow(2**31)
        self._folder = tempfile.TemporaryDirectory(prefix="jg-gate-")
        self._worker = Child(gpu=True) if card else None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._folder.cleanup()

    def _announce(self, stage: str, trials: Sequence[Trial]) -> list[Trial]:
        if remaining := alive(trials):
            log.log(self.log_level, "%s: %d kernels", stage, len(remaining))
        return remaining

    def _on_gpu(self, function: str, *args: Any, extra_seconds: float = 0, worker: Child | None = None) -> Any:
        from . import device  # loads the CUDA bindings

        worker = worker or self._worker
        assert worker is not None
        return worker.call(getattr(device, function), *args, timeout=self._timeout + extra_seconds)

    def machine(self) -> dict[str, Any] | None:
        return dict(self._on_gpu("machine", extra_seconds=60)) | {"seed": self.seed} if self.card else None

    def _cases(self, trial: Trial, kind: str) -> list[tuple[Case, str]]:
        candidate = trial.candidate
        return cases_of(candidate.definition[0], kind, candidate.classes, self.seed, candidate.shape)

    def _one_per_class(self, trial: Trial, kind: str) -> list[Case]:
        return list({name: case for case, name in reversed(self._cases(trial, kind))}.values())

    def _small_cases(self, trial: Trial) -> list[Case]:
        return [case for case, _ in self._cases(trial, "parity") if case.pieces == 1]

    def _sample(self, trial: Trial, case: Case) -> Sample:
        return Sample(trial.candidate.op, trial.candidate.spec, case, self.seed)

    def _home(self, trial: Trial) -> Target:
        return self.card or TARGETS.get(trial.candidate.arch, TARGETS["sm90"])

    def _write(self, trial: Trial) -> Path:
        return trial.candidate.write(Path(tempfile.mkdtemp(dir=self._folder.name)))

    def static(self, trials: Sequence[Trial]) -> None:
        for trial in alive(trials):
            with trial.stage("static"):
                static.check(trial.candidate)
                if self.card and trial.candidate.arch not in ("portable", self.card.arch):
                    raise Rejection(f"it is written for {trial.candidate.arch}, and this card is {self.card.arch}")

    def compile(self, trials: Sequence[Trial], kinds: Sequence[str] = (), every_arch: bool = False) -> None:
        """Compiles these kinds of case for the card, and with `every_arch` one case per class for each claimed GPU."""
        jobs: list[tuple[Trial, Path, Case, Target]] = []
        for trial in self._announce("compile", trials):
            path, home = self._write(trial), self._home(trial)
            done = {*trial.plans, *trial.findings.get("errors", ())}
            cases = [case for kind in kinds for case, _ in self._cases(trial, kind) if case.name not in done]
            jobs += [(trial, path, case, home) for case in cases]
            if every_arch:
                archs = PORTABLE_ARCHS if trial.candidate.arch == "portable" else (home.arch,)
                targets = [home if arch == home.arch else TARGETS[arch] for arch in archs]
                jobs += [(trial, path, case, each) for case in self._one_per_class(trial, "timed") for each in targets]
        random.shuffle(jobs)  # neighbours share variants, and would wait for one another
        arguments = [(path, self._sample(trial, case), target) for trial, path, case, target in jobs]
        results = in_parallel(compile_sample, arguments, self._jobs, COMPILE_SECONDS)
        for (trial, _, case, target), result in sorted(zip(jobs, results, strict=True), key=_job_order):
            with trial.stage("compile", f"{case.name} for {target.arch}"):
                if isinstance(result, Rejection):
                    raise result
                if target == self._home(trial):
                    trial.plans[case.name] = result["plan"]
                if case.kind == "timed":
                    usage = [list(each.values()) for each in result["resources"]]
                    trial.note("compiled", f"{target.arch} {case.name}", usage)

    def ranges(self, trials: Sequence[Trial]) -> None:
        """Looks for float16 intermediates in the compiled plans."""
        cases = [(trial, case) for trial in alive(trials) for kind in _ADMITTED for case, _ in self._cases(trial, kind)]
        samples = [(trial, self._sample(trial, case)) for trial, case in cases]

        def check(trial: Trial, sample: Sample) -> None:
            with trial.stage("compile", sample.case.name):
                float16.check(trial.plans[sample.case.name])

        with ThreadPoolExecutor(self._jobs) as pool:
            list(pool.map(lambda job: check(*job), [job for job in samples if float16.is_forbidden(job[1])]))

    def screen(self, trials: Sequence[Trial]) -> None:
        work = [(trial, case) for trial in self._announce("screen", trials) for case, _ in self._cases(trial, "timed")]
        # One case at a time, so that the worker computes each truth once.
        for trial, case in sorted(work, key=lambda job: (job[0].candidate.op, job[0].candidate.spec, job[1].name)):
            if trial.failure is None:
                with trial.stage("parity", case.name):
                    us = self._on_gpu("screen", trial.plans[case.name], self._sample(trial, case))
                    trial.note("screen", case.name, us)

    def _unchecked(self, trials: Sequence[Trial], kind: str) -> list[Job]:
        cases = [(trial, case) for trial in alive(trials) for case, _ in self._cases(trial, kind)]
        return [(trial, case) for trial, case in cases if case.name not in trial.findings.get("errors", {})]

    def _run_cases(self, stage: str, work: Iterable[Job], worker: Child | None = None, waits: float = 0) -> Results:
        """Each through the function in device.py that has the stage's name."""
        results = {}
        for trial, case in work:
            if trial.failure is None:
                with trial.stage(stage, case.name):
                    job = trial.plans[case.name], self._sample(trial, case)
                    results[trial, case.name] = self._on_gpu(stage, *job, extra_seconds=waits, worker=worker)
        return results

    def _share_card(self, stage: str, work: Sequence[Job]) -> Results:
        """Small cases run in several workers, since the host sets the pace. One that lacks memory runs again alone."""
        count = min(self._jobs, len(work) // CASES_PER_WORKER)
        if count > 1:
            count = min(count, self._on_gpu("release_memory") // WORKER_BYTES)
        waits = self._timeout * max(count - 1, 0)  # the card takes the workers in turn
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(max(count, 1)) as pool:
            workers = [None, *(stack.enter_context(contextlib.closing(Child(gpu=True))) for _ in range(count - 1))]
            queue = iter(work)
            shares = list(pool.map(lambda worker: self._run_cases(stage, queue, worker, waits), workers))
        results = {key: value for share in shares for key, value in share.items()}
        for trial, _ in work:
            if trial.failure and lacks_memory(trial.failure[1]):
                trial.failure = None  # the others held it
        return results | self._run_cases(stage, [job for job in work if (job[0], job[1].name) not in results])

    def parity(self, trials: Sequence[Trial]) -> None:
        work = self._unchecked(self._announce("parity", trials), "parity")
        results = self._share_card("parity", [(trial, case) for trial, case in work if case.pieces == 1])
        results |= self._run_cases("parity", [(trial, case) for trial, case in work if case.pieces > 1])
        for (trial, name), errors in results.items():
            trial.note("errors", name, NEEDS_80_GB if errors is None else errors)
        if self._unchecked(trials, "invalid"):
            self._assertions(trials)

    def _assertions(self, trials: Sequence[Trial]) -> None:
        """A failed assertion ends a CUDA context, so each invalid case gets a process of its own."""
        from . import device

        self.compile(trials, ("invalid",))
        work = self._unchecked(trials, "invalid")
        jobs = [(trial.plans[case.name], self._sample(trial, case)) for trial, case in work]
        results = in_parallel(device.assertion, jobs, min(self._jobs, MOST_ASSERTING), self._timeout)
        for (trial, case), result in zip(work, results, strict=True):
            with trial.stage("parity", case.name):
                if isinstance(result, Rejection):
                    raise result
                trial.note("errors", case.name, {})

    def streams(self, trials: Sequence[Trial]) -> None:
        for trial in self._announce("streams", trials):
            for case in self._one_per_class(trial, "parity"):
                with trial.stage("streams", case.name):
                    self._on_gpu("streams", trial.plans[case.name], self._sample(trial, case))

    def stress(self, trials: Sequence[Trial]) -> None:
        """For CUDA kernels, whose barriers no compiler placed: each small case many times, beside another process."""
        from .stress import keep_card_busy

        if not (remaining := self._announce("stress", [trial for trial in trials if trial.candidate.has_cuda])):
            return
        with contextlib.closing(Child(gpu=True)) as neighbour:
            self._on_gpu("release_memory")
            try:
                neighbour.call(keep_card_busy, timeout=self._timeout)
            except Rejection as rejection:
                raise UsageError(f"cannot start a second process on the GPU: {rejection}") from None
            work = [(trial, case) for trial in remaining for case in self._small_cases(trial)]
            results = self._share_card("stress", work)
        for trial in alive(remaining):
            launches = [results[trial, case.name] for case in self._small_cases(trial)]
            trial.note("sanitizer", "stress", f"the same bits in {sum(launches)} launches of {len(launches)} cases")

    def sanitize(self, trials: Sequence[Trial]) -> None:
        """memcheck for every kernel, and racecheck for CUDA ones, whose barriers no compiler placed."""
        from . import sanitizer

        def run(trial: Trial, tool: str) -> None:
            cases = self._small_cases(trial) if tool == "memcheck" else self._one_per_class(trial, "parity")
            with trial.stage("sanitizer"):
                sanitizer.check(tool, [(trial.plans[case.name], self._sample(trial, case)) for case in cases])
                trial.note("sanitizer", tool, f"clean on {len(cases)} cases")

        remaining = self._announce("sanitizer", trials)
        self._on_gpu("release_memory")
        with ThreadPoolExecutor(self._jobs) as pool:
            checks = [pool.submit(run, trial, "memcheck") for trial in remaining]
            checks += [pool.submit(run, trial, "racecheck") for trial in remaining if trial.candidate.has_cuda]
            self._warm_up(remaining)
            for check in checks:
                check.result()

    def _warm_up(self, trials: Sequence[Trial]) -> None:
        """Has the idle worker compile torch's baselines. A failure shows again when they are timed."""
        samples = [self._sample(trial, case) for trial in trials for case, _ in self._cases(trial, "timed")]
        for sample in {(each.op, each.spec, each.case.name): each for each in samples}.values():
            with contextlib.suppress(Rejection):
                self._on_gpu("warm_up", sample, extra_seconds=BASELINE_SECONDS)

    def time(
        self, trials: Sequence[Trial], baselines: Sequence[str] = ("torch", "compile"), held: bool = False
    ) -> None:
        """With `held`, the cases that are bound by arithmetic are also timed while some SMs are held."""
        for trial in self._announce("timing", trials):
            for case, shape_class in self._cases(trial, "timed"):
                incumbent = trial.incumbents.get(shape_class)
                plans = trial.plans[case.name], incumbent and incumbent.plans.get(case.name)
                if trial.failure is None:
                    with trial.stage("timing", case.name):
                        sample = self._sample(trial, case)
                        times = self._on_gpu("measure", *plans, sample, baselines, held, extra_seconds=BASELINE_SECONDS)
                        trial.note("times", case.name, {"class": shape_class} | times)

    def observe(self, settings: Mapping[Trial, tuple[Target, int]]) -> None:
        """Hashes each kernel's behaviour on a card and a seed, with no GPU."""
        trials = self._announce("behaviour", list(settings))
        paths = {trial: self._write(trial) for trial in trials}
        jobs = [(trial, name) for trial in trials for name in trial.candidate.classes]
        arguments = [(paths[trial], trial.candidate, name, *settings[trial]) for trial, name in jobs]
        results = in_parallel(behaviour.class_hashes, arguments, self._jobs, BEHAVIOUR_SECONDS)
        hashes = dict(zip(jobs, results, strict=True))
        for trial in trials:
            classes = {name: hashes[trial, name] for name in trial.candidate.classes}
            if failed := [each for each in classes.values() if isinstance(each, Rejection)]:
                trial.failure = "compile", str(failed[0])
            else:
                trial.findings["behaviour"] = behaviour.behaviour_of(trial.candidate, *settings[trial], classes)

    def measure(self, trials: Sequence[Trial]) -> None:
        """The timed cases alone, checked and timed beside eager torch."""
        self.static(trials)
        self.compile(trials, ("timed",))
        self.time(trials, baselines=("torch",))

    def check_new_cases(self, passed: Mapping[Trial, Mapping[str, Any]]) -> None:
        """Parity for admitted kernels, on the cases that are not among the errors that their evidence holds."""
        for trial, errors in passed.items():
            trial.findings["errors"] = dict(errors)
        self.compile(list(passed), ("parity",))
        self.parity(list(passed))

    def admit(self, trials: Sequence[Trial]) -> None:
        """All five stages."""
        self.static(trials)
        self.compile(trials, _ADMITTED, every_arch=True)
        self.ranges(trials)
        self.parity(trials)
        self.streams(trials)
        self.stress(trials)
        self.sanitize(trials)
        self.compile(list({each: None for trial in alive(trials) for each in trial.incumbents.values()}), ("timed",))
        self.time(trials, held=True)
        self.observe({trial: (self._home(trial), self.seed) for trial in trials})


def _job_order(pair: tuple[tuple[Trial, Path, Case, Target], Any]) -> tuple[int, str]:
    return pair[0][3].capability, pair[0][2].name
