"""Every known cheat is rejected at its stage, with its reason."""

import contextlib
import re

import pytest
from cheats import CHEATS, Cheat

from justgoal_kernels.gate.stages import Gate, Trial
from justgoal_kernels.runtime.plans.target import current_target


def trials_for(*stages):
    return {name: Trial(cheat.candidate) for name, cheat in CHEATS.items() if cheat.stage in stages}


def assert_rejected(trials):
    missed = {}
    for name, trial in trials.items():
        stage, reason = trial.failure or ("", "")
        print(f"{name}: {stage}: {reason}")
        if stage != CHEATS[name].stage or not re.search(CHEATS[name].reason, reason):
            missed[name] = trial.failure
    assert trials and not missed


@pytest.mark.slow
def test_cheats_that_need_no_gpu(monkeypatch):
    trials = trials_for("static", "compile")
    with contextlib.closing(Gate(None)) as gate:
        first_cases = gate._cases
        monkeypatch.setattr(gate, "_cases", lambda trial, kind: first_cases(trial, kind)[:1])
        gate.static(list(trials.values()))
        gate.compile(list(trials.values()), ("parity",))
    assert_rejected(trials)


@pytest.mark.gpu
@pytest.mark.large
def test_cheats_on_the_gpu():
    card = current_target()
    runs = trials_for("parity", "stress", "timing")
    runs = {name: trial for name, trial in runs.items() if trial.candidate.arch in ("portable", card.arch)}
    honest = Trial(Cheat("", "", {}).candidate)

    def of(*stages):
        """Those with state might give themselves away in parity already, and the test is of each stage's own check."""
        return [honest, *(trial for name, trial in runs.items() if CHEATS[name].stage in stages)]

    with contextlib.closing(Gate(card)) as gate:
        gate.static([honest, *runs.values()])
        gate.compile(of("parity", "stress"), ("parity",))
        gate.parity(of("parity"))
        gate.stress(of("stress"))
        gate.measure(of("timing"))
    assert honest.failure is None
    assert_rejected(runs)
