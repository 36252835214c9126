"""The gate on a card that cannot hold every case. Running out of memory says nothing about a kernel."""

import dataclasses
from collections.abc import Sequence

from ..runtime.errors import lacks_memory
from ..runtime.specs.cases import Case
from ..runtime.specs.definition import Op
from .samples import Sample
from .stages import Gate, Trial, alive

MOST_SKIPPED = 8  # parity cases of one kernel. Each costs a new worker, and with more the card is as good as full.
MOST_HALVINGS = 3
_COUNTS = ("batch", "tokens", "rows", "experts", "groups")  # of a case: these do not change the work per token


def halved(op: Op, case: Case) -> Case | None:
    """The case at half its size, if that is in the same shape class."""
    counts = {name: case.params[name] // 2 for name in _COUNTS if case.params.get(name, 0) > 1}
    if len(shapes := case.params.get("shapes", ())) > 1:
        counts["shapes"] = shapes[: len(shapes) // 2]
    smaller = dataclasses.replace(case, name=f"{case.name}, halved", params={**case.params, **counts})
    before, after = (op.classify(Sample(op.name, "forward", each, 0).inputs("meta")) for each in (case, smaller))
    return smaller if counts and before == after else None


def ran_out_of_memory(trial: Trial) -> bool:
    """On the GPU, or on the host, where Linux then kills a process."""
    return bool(trial.failure and (lacks_memory(trial.failure[1]) or trial.failure[1].endswith("exit code -9")))


class FittingGate(Gate):
    """Skips a parity case that runs out of memory, and halves a timed one. Both are noted under `too large`."""

    def _cases(self, trial: Trial, kind: str) -> list[tuple[Case, str]]:
        """Those that are still to do."""
        done = {*trial.findings.get("too large", ()), *trial.findings.get("times", ())}
        cases = super()._cases(trial, kind)
        if kind == "timed":
            classes = trial.candidate.classes
            cases += [pair for pair in trial.findings.get("halved", {}).values() if pair[1] in classes]
        return [(case, name) for case, name in cases if case.name not in done]

    def _excuse(self, trials: Sequence[Trial], stage: str) -> list[tuple[Trial, Case, str]]:
        """Takes back the failures of this stage that were for lack of memory, and returns their cases."""
        excused = []
        for trial in filter(ran_out_of_memory, trials):
            for case, name in self._cases(trial, "timed" if stage == "timing" else stage):
                if trial.failure and trial.failure[0] == stage and trial.failure[1].startswith(f"{case.name}: "):
                    trial.failure = None
                    trial.note("too large", case.name, stage)
                    excused.append((trial, case, name))
        return excused

    def parity(self, trials: Sequence[Trial]) -> None:
        super().parity(trials)
        for _ in range(MOST_SKIPPED):
            if excused := self._excuse(trials, "parity"):
                super().parity([trial for trial, _, _ in excused])

    def time(self, trials: Sequence[Trial], baselines: Sequence[str] = ("torch",), held: bool = False) -> None:
        """All of an op's kernels get a halved case, since dispatch adds forward and backward times of one case."""
        super().time(trials, baselines, held)
        while excused := self._excuse(trials, "timing"):
            for trial, case, name in excused:
                op = trial.candidate.definition[0]
                if case.name.count(", halved") < MOST_HALVINGS and (smaller := halved(op, case)):
                    for peer in trials:
                        if peer.candidate.op == op.name and not peer.candidate.shape:
                            peer.note("halved", smaller.name, (smaller, name))
            pending = [trial for trial in alive(trials) if self._cases(trial, "timed")]
            self.compile(pending, ("timed",))
            super().time(pending, baselines, held)
