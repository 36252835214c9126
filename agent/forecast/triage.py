"""Which compiled candidates get the GPU: the best forecasts, the deferred ones, and a few at random."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.samples import cases_of
from justgoal_kernels.gate.stages import Trial
from justgoal_kernels.runtime.files import GENERATED
from justgoal_kernels.runtime.tree import read_sources, read_tree

from .. import ledger
from . import data
from .bins import Forecast
from .forecaster import Forecaster, read_recipe
from .question import Entry, Question, Setting, setting_of
from .source import code_of

FOLDER = Path("workspaces") / "forecaster"
MEASURE = 8
RANDOM_SHARE = 0.05  # of the rest, and at least one
Note = dict[str, Any]  # a verdict's `forecast`


def choose(speedups: Mapping[Any, float], deferred: Sequence[Any], count: int, chance: random.Random) -> dict[Any, str]:
    """Why each of the chosen is."""
    order = sorted(speedups, key=lambda key: -speedups[key])
    sampled = chance.sample(order[count:], math.ceil(RANDOM_SHARE * len(order[count:])))
    return dict.fromkeys(sampled, "random") | dict.fromkeys(deferred, "deferred") | dict.fromkeys(order[:count], "best")


def _mean_speedup(forecasts: Sequence[Forecast]) -> float:
    return statistics.geometric_mean(each.speedup for each in forecasts)


def describe(note: Note) -> str:
    forecast = f"forecast {note['speedup']:.2f}x" if "speedup" in note else "no forecast"
    reason = f", since {note['deferral']}" if "deferral" in note else ""
    return f"{forecast}, " + (f"chosen as {note['chosen']}{reason}" if note["chosen"] else "left unmeasured")


@dataclass(frozen=True)
class Triage:
    """`count` is for each direction and shape class. The `tree` has the incumbents, and the ledger to learn from."""

    folder: Path
    count: int
    tree: Path
    refit: bool = False

    def __post_init__(self) -> None:
        read_recipe(self.folder)  # a wrong folder should fail before the work

    def _incumbent(self, candidate: Candidate, setting: Setting) -> Entry | None:
        for tree in (self.tree, GENERATED):
            for kernel in sorted(read_tree(tree, setting.op), key=lambda kernel: kernel.arch != candidate.arch):
                evidence = kernel.evidence
                functions = evidence.get("compiled", {}).get(f"sm{setting.capability} {setting.case}")
                if functions and evidence["spec"] == setting.spec:
                    times = evidence["times"].get(setting.case, {}) if evidence["machine"]["gpu"] == setting.gpu else {}
                    return Entry(code_of(*read_sources(kernel.path)), functions, times.get("us"))
        return None

    def _forecaster(self) -> Forecaster:
        path = self.tree / ledger.NAME
        return Forecaster.load(self.folder, data.read([path]) if self.refit and path.exists() else ())

    def _questions(self, trials: Sequence[Trial], machine: dict[str, Any]) -> list[tuple[Trial, str, Question]]:
        """With each one's shape class. Where no kernel is in place, the first candidate is the reference."""
        found, incumbents = [], dict[tuple[Setting, str], Entry]()
        for trial in trials:
            candidate = trial.candidate
            code = code_of(candidate.python, candidate.cuda)
            for case, name in cases_of(candidate.definition[0], "timed", candidate.classes, shape=candidate.shape):
                setting = setting_of(machine, candidate.op, candidate.spec, case)
                entry = Entry(code, trial.findings["compiled"].get(f"sm{setting.capability} {case.name}", []))
                if (key := (setting, candidate.arch)) not in incumbents:
                    incumbents[key] = self._incumbent(candidate, setting) or entry
                found.append((trial, name, Question(setting, entry, incumbents[key])))
        return found

    def __call__(self, trials: Sequence[Trial], machine: dict[str, Any]) -> list[Note]:
        """A note for each of these compiled candidates."""
        asked = self._questions(trials, machine)
        forecasts = self._forecaster().forecast([question for *_, question in asked])
        slots: dict[tuple[str, ...], dict[Trial, list[Forecast]]] = defaultdict(lambda: defaultdict(list))
        cases: dict[Trial, dict[str, Forecast]] = defaultdict(dict)
        for (trial, name, question), forecast in zip(asked, forecasts, strict=True):
            slots[trial.candidate.op, trial.candidate.spec, trial.candidate.arch, name][trial].append(forecast)
            cases[trial][question.setting.case] = forecast
        reasons: dict[Trial, list[str]] = defaultdict(list)
        for slot in slots.values():
            deferred = [trial for trial, own in slot.items() if any(each.deferral for each in own)]
            speedups = {trial: _mean_speedup(own) for trial, own in slot.items() if trial not in deferred}
            for trial, reason in choose(speedups, deferred, self.count, random.Random()).items():
                reasons[trial].append(reason)
        return [_note(cases[trial], min(reasons[trial], default=None)) for trial in trials]


def _note(cases: Mapping[str, Forecast], chosen: str | None) -> Note:
    note: Note = {"chosen": chosen}
    if deferral := next((each.deferral for each in cases.values() if each.deferral), None):
        note["deferral"] = deferral
    if cases and all(each.probabilities for each in cases.values()):
        note["speedup"] = round(_mean_speedup(list(cases.values())), 3)
        note["cases"] = {case: [round(share, 3) for share in each.probabilities] for case, each in cases.items()}
    return note
