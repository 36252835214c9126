"""The gate's search for rare races."""

import collections
import contextlib
import dataclasses
import types
from unittest import mock

import pytest
import torch

from justgoal_kernels.gate import Rejection, guards, stages, stress
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.stages import Gate, Trial, require_gpu
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.plans.target import TARGETS
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import installed, read_kernel

NORM = Sample("rms_norm", "forward", Case("", "parity", {"rows": 3, "width": 8}), 0)
ADAMW = Sample("adamw", "forward", Case("", "parity", {"shapes": [(5,), (2, 3)]}), 0)
LAUNCHES = 1 + stress.BURSTS * stress.BURST


@pytest.fixture
def run_with(monkeypatch):
    """Makes a guarded run on the CPU, whose kernel is `launch(inputs, outputs, its number)`."""
    full = torch.full
    monkeypatch.setattr(torch, "full", lambda *args, device, **options: full(*args, **options))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(stress, "MOST_SECONDS", 1000)

    def make(sample, launch):
        kernel, count = read_kernel(GENERATED / sample.op / "portable/forward.py"), iter(range(LAUNCHES))
        plan = traced(kernel.module, sample, TARGETS["sm90"]).outline()

        def on_buffers(buffers, numbers):
            launch(buffers[: plan["inputs"]], buffers[plan["inputs"] :], next(count))

        monkeypatch.setattr(guards, "Executable", lambda *_: types.SimpleNamespace(launch=on_buffers))
        return guards.GuardedRun(plan, sample.definition[1], sample.inputs("cpu"))

    return make


def steady(inputs, outputs, number):
    outputs[0].fill_(torch.nan)
    outputs[1].fill_(1)


def test_a_steady_kernel_passes_with_nan_and_with_updates(run_with):
    assert stress.repeat(run_with(NORM, steady)) == LAUNCHES
    assert stress.repeat(run_with(ADAMW, lambda inputs, *_: inputs[0].add_(1))) == LAUNCHES


@pytest.mark.parametrize("bad", [1, 177, LAUNCHES - 1])
def test_one_launch_that_skips_a_store_is_caught(run_with, bad):
    with pytest.raises(Rejection, match="results differ"):
        stress.repeat(run_with(NORM, lambda *args: args[-1] == bad or steady(*args)))


def test_one_wrong_update_is_caught(run_with):
    with pytest.raises(Rejection, match="results differ"):
        stress.repeat(run_with(ADAMW, lambda inputs, _, number: inputs[1].add_(2 if number == 200 else 1)))


def test_a_slow_case_stops_after_its_first_burst(run_with, monkeypatch):
    monkeypatch.setattr(stress, "MOST_SECONDS", 0)
    assert stress.repeat(run_with(NORM, steady)) == 1 + stress.BURST


def trial_of(arch, name):
    candidate = Candidate.of(read_kernel(GENERATED / "rms_norm" / arch / "forward.py"))
    return Trial(dataclasses.replace(candidate, classes=("medium",)), plans=collections.defaultdict(lambda: name))


def test_cuda_kernels_are_repeated_while_a_neighbour_runs(monkeypatch):
    events = []

    def call(function, *args, timeout):
        events.append(args[0] if args else function.__name__)
        if args and args[0] == "hangs":
            raise Rejection("timed out")
        return 7

    child = mock.Mock(call=call, close=lambda: events.append("close"))
    monkeypatch.setattr(stages, "Child", lambda gpu: child)
    hangs, works, triton = trials = [trial_of("sm90", "hangs"), trial_of("sm90", "works"), trial_of("portable", "")]
    (gate := Gate(TARGETS["sm90"])).stress(trials)
    cases = gate._small_cases(works)
    assert events == ["release_memory", "keep_card_busy", "hangs", *["works"] * len(cases), "close"]
    assert hangs.failure == ("stress", f"{cases[0].name}: timed out")
    assert works.findings["sanitizer"]["stress"] == f"the same bits in {7 * len(cases)} launches of {len(cases)} cases"
    assert not (works.failure or hangs.findings or triton.findings)
    gate.close()


def test_a_neighbour_that_cannot_start_rejects_no_kernel(monkeypatch):
    call = mock.Mock(side_effect=[0, Rejection("all devices are busy")])
    monkeypatch.setattr(stages, "Child", lambda gpu: mock.Mock(call=call))
    trial = trial_of("sm90", "")
    with contextlib.closing(Gate(TARGETS["sm90"])) as gate, pytest.raises(UsageError, match=r"second process.*busy"):
        gate.stress([trial])
    assert trial.failure is None


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("op", OPS)
def test_the_shipped_cuda_kernels_pass(op):
    candidates = map(Candidate.of, installed(op, require_gpu().arch))
    if not (trials := [Trial(candidate) for candidate in candidates if candidate.has_cuda]):
        pytest.skip("it has no CUDA kernel for this card")
    with contextlib.closing(Gate(require_gpu())) as gate:
        gate.compile(trials, ("parity",))
        gate.stress(trials)
    assert [(trial.candidate.name, trial.failure) for trial in trials if trial.failure] == []
    assert all("stress" in trial.findings["sanitizer"] for trial in trials)
