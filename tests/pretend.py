"""The gate with its GPU taken out. A kernel's source says how it fares: `SPEED = 2.0` or `WRONG = True`.

`LATER = 'reason'` fails it on a case that is added after its admission.
`HELD = 1.5` is its slowdown while some SMs are held.

As a program, this is what the judge starts in its sandbox.
"""

import math
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

from justgoal_kernels.agent.admission import evaluate, examine
from justgoal_kernels.agent.admission.judge import Judge

from justgoal_kernels.gate.stages import Gate, alive
from justgoal_kernels.runtime.plans.target import TARGETS

CARD = TARGETS["sm90"]._replace(name="Pretend H100")
TORCH_US = 200.0
NO_BEHAVIOUR = {"toolchain": {}, "card": CARD[:3], "seed": 0, "reference": "", "cases": "", "bounds": ""}


def _microseconds(trial):
    texts = [trial.candidate.python, *trial.candidate.files.values()]
    speeds = [found[1] for text in texts if (found := re.search(r"^SPEED = (.+)", text, re.MULTILINE))]
    return 100 / math.prod(map(float, speeds))


def _held(trial):
    found = re.findall(
        r"^HELD = (.+)", "".join([trial.candidate.python, *trial.candidate.files.values()]), re.MULTILINE
    )
    return {"held": float(found[-1])} if found else {}


class PretendGate(Gate):
    def __init__(self, card, *args, **options):
        super().__init__(None, *args, **options)

    def machine(self):
        return {"gpu": CARD.name, "capability": CARD.capability}

    def compile(self, trials, *args, **options):
        for trial in trials:
            trial.findings["compiled"] = {}

    def screen(self, trials):
        for trial in alive(trials):
            trial.findings["screen"] = {case.name: _microseconds(trial) for case, _ in self._cases(trial, "timed")}

    def admit(self, trials):
        for trial in alive(trials):
            if "WRONG = True" in trial.candidate.python:
                trial.failure = "parity", f"{self._cases(trial, 'parity')[1][0].name}: output has an error of 0.5"
                continue
            trial.findings |= {"compiled": {}, "errors": {}, "sanitizer": {}}
            trial.findings["behaviour"] = NO_BEHAVIOUR | {"classes": {name: {} for name in trial.candidate.classes}}
            for case, name in self._cases(trial, "timed"):
                times = {"class": name, "us": _microseconds(trial), "torch": TORCH_US, "noise": 0.01}
                incumbent = {"incumbent": _microseconds(trial.incumbents[name])} if name in trial.incumbents else {}
                trial.note("times", case.name, times | incumbent | _held(trial))

    measure = admit

    def time(self, trials, baselines, held):
        self.admit(trials)

    def check_new_cases(self, passed):
        for trial in passed:
            if found := re.search(r"^LATER = '(.+)'", trial.candidate.python, re.MULTILINE):
                trial.failure = "parity", f"a new case: {found[1]}"


def examine_without_gpu(folder):
    fakes = {"Gate": PretendGate, "require_gpu": lambda: CARD}
    with mock.patch.multiple(examine, **fakes), mock.patch.multiple(evaluate, **fakes):
        examine.main(folder)


class PretendJudge(Judge):
    """Examines in this process, which saves importing torch again."""

    def card(self):
        return CARD

    def _start(self, folder, home, label):
        examine_without_gpu(folder)


class SandboxedJudge(PretendJudge):
    """Examines submissions in the real sandbox."""

    def _command(self, folder):
        return [sys.executable, shutil.copy(__file__, folder), str(folder)]

    def _start(self, folder, home, label):
        (Judge if (folder / "candidates").exists() else PretendJudge)._start(self, folder, home, label)


if __name__ == "__main__":
    examine_without_gpu(Path(sys.argv[1]))
