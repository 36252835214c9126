"""The gate's timing while some SMs are held: its rule, what admission makes of it, and the measurement on a GPU."""

import contextlib
import dataclasses
import time

import pytest
import torch

from justgoal_kernels.gate import held, holding, timing
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.stages import Gate, Trial
from justgoal_kernels.runtime.plans.target import TARGETS, current_target
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import read_kernel


@pytest.mark.parametrize(
    ("times", "breaks"),
    [
        ({"us": 900}, False),
        ({"us": 900, "held": 1.25}, False),
        ({"us": 900, "held": 1.26}, True),
        ({"us": 150, "held": 1.9}, False),
        ({"us": 900, "held": 1.6, "own_us": 500, "own_held": 1.15}, False),
        ({"us": 900, "held": 1.6, "own_us": 50, "own_held": 1.5}, False),
        ({"us": 900, "held": 1.6, "own_us": 500, "own_held": 1.7}, True),
    ],
    ids=["not timed", "at the limit", "above it", "short", "cuBLAS's doing", "nearly all cuBLAS", "its own doing"],
)
def test_the_rule(times, breaks):
    assert (held.fault(times) is not None) == breaks


@pytest.mark.parametrize("card", TARGETS.values(), ids=TARGETS)
def test_no_card_loses_a_larger_share_than_an_h100(card):
    (step,) = holding.holding_plan(card, 1.0)["steps"]
    assert 1.1 < card.sm_count / (card.sm_count - step["grid"][0]) <= 132 / 116
    assert step["shared"] == card.shared_memory and step["grid"][0] % 2 == 0


@pytest.mark.parametrize(("op", "bound"), [("gated_mlp", True), ("fp8_linear", True), ("rms_norm", False)])
def test_which_calls_are_bound_by_arithmetic(op, bound):
    spec, case = OPS[op].forward, cases_of(OPS[op], "timed", OPS[op].classes)[0][0]
    args = Sample(op, "forward", case, 0).inputs("meta")
    assert timing.is_bound_by_arithmetic(*spec.work(args), spec.operands(args)) == bound


@pytest.mark.parametrize(("ratios", "found"), [([1.2, 1.1], 1.2), ([1.4, 1.2, 1.1], 1.2), ([1.6, 1.5, 1.7, 1.1], 1.5)])
def test_a_slowdown_above_the_limit_is_timed_again(ratios, found, monkeypatch):
    monkeypatch.setattr(holding, "Holder", lambda seconds: None)
    monkeypatch.setattr(holding, "_once", lambda *_: holding.Slowdown(900.0, ratios.pop(0)))
    assert (holding.slowdown(timing.Contender(print), 900.0).ratio, ratios) == (found, [1.1])


@pytest.mark.gpu
def test_the_hold_ends_by_itself_or_when_it_is_released():
    def seconds(holder, inside):
        with holder.holding():
            began = time.perf_counter()
            inside()
        return time.perf_counter() - began

    assert 0.2 < seconds(holding.Holder(0.5), torch.cuda.synchronize) < 30  # which waits for the held SMs too
    assert seconds(holding.Holder(60), lambda: None) < 30


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
def test_a_fixed_share_for_each_sm_breaks_the_limit():
    """Without its spare blocks, MLA's prefill is such a kernel. Only its longest case is judged."""
    shipped = Candidate.of(read_kernel(GENERATED / "mla_attention/sm90/forward_prefill.py"))
    without_spares = dataclasses.replace(shipped, python=f"{shipped.python}SPANS_THAT_REPAY_SPARES = 2**62\n")
    trials = [Trial(shipped), Trial(without_spares)]
    with contextlib.closing(Gate(current_target())) as gate:
        gate.compile(trials, ("timed",))
        gate.time(trials, baselines=(), held=True)
    assert [trial.failure for trial in trials] == [None, None]
    sound, fixed = (max(trial.findings["times"].values(), key=lambda times: times["us"]) for trial in trials)
    assert sound["held"] > 1 and not held.fault(sound), sound
    assert "while some SMs are held" in held.fault(fixed)
