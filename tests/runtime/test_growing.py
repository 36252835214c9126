"""Plans that a range of a cache's lengths share."""

from unittest import mock

import pytest
import torch
from support import INTERPRETING

import justgoal_kernels as jg
from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.compiling import check_growth
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.ops.attention.reference import Forward
from justgoal_kernels.runtime.plans import growing
from justgoal_kernels.runtime.plans.plan import launches
from justgoal_kernels.runtime.plans.target import TARGETS
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.tree import installed

pytestmark = pytest.mark.skipif(INTERPRETING, reason="needs Triton's compiler")
OP, TARGET = OPS["attention"], TARGETS["sm90"]


@pytest.fixture(scope="module")
def kernel():
    return next(each for each in installed("attention", "sm90") if each.serves("forward", "decode-extras")).module


def inputs(length, window=-1, device="meta"):
    q, k = (torch.empty(3, *sizes, 64, dtype=torch.bfloat16, device=device) for sizes in ((8, 1), (2, length)))
    v = torch.empty(3, 5000, 2, 64, dtype=torch.bfloat16, device=device)[:, :length].transpose(1, 2)
    mask = torch.empty(3, 1, 1, length, dtype=torch.bool, device=device)
    return Forward(q, k, v, mask, None, None, None, None, 0, 0, 0.125, window, 0, True, 0.0, 0.0, False)


def own_plan(kernel, args):
    length = args.key.shape[2]
    return growing.Family(OP, args, length).plan(kernel, TARGET, length)


@pytest.mark.parametrize("window", [-1, 700])
def test_one_plan_serves_a_growing_cache(kernel, window):
    family = growing.Family(OP, inputs(1111, window), 1111)
    shared = family.shared_plan(kernel, TARGET, range(1024, 2048))
    assert all(growing.plan_for(shared, n) == own_plan(kernel, inputs(n, window)) for n in range(1024, 2048, 31))
    # The window's edge bends the integers, and the grid grows.
    assert (family.shared_plan(kernel, TARGET, range(512, 1024)) is None) == (window > 0)
    assert family.shared_plan(kernel, TARGET, range(256, 1024)) is None


def test_the_gate_rejects_a_kernel_that_is_linear_only_at_the_ends(kernel, monkeypatch):
    case = next(case for case, _ in cases_of(OP, "parity", ["decode"]) if case.name == "decode one query")
    sample, plan = Sample("attention", "forward", case, 0), growing.Family.plan
    check_growth(kernel, sample, TARGET)

    def bent(family, kernel, target, length):
        found = plan(family, kernel, target, length)
        launches(found)[0]["params"].append(("i", int(1 < length % 16 < 15)))
        return found

    monkeypatch.setattr(growing.Family, "plan", bent)
    with pytest.raises(Rejection, match="linear in the cache's length at"):
        check_growth(kernel, sample, TARGET)


def test_each_call_launches_with_the_integers_of_its_own_length(kernel, pretend_driver, settings, monkeypatch):
    for module in ("plans.growing", "dispatch.routing", "dispatch.selection"):
        monkeypatch.setattr(f"justgoal_kernels.runtime.{module}.target_of", lambda device: TARGET)
    monkeypatch.setattr("justgoal_kernels.runtime.dispatch.self_check.has_evidence", lambda *_: True)
    monkeypatch.setattr(growing, "runners_of", mock.Mock(wraps=growing.runners_of))
    settings()
    for length in (1100, 1101, 2047, 1101, 1024):
        args = inputs(length, device="cpu")
        steps = launches(own_plan(kernel, args))
        pretend_driver.expect(steps)
        with jg.strict():
            jg.attention(*args[:4], is_causal=True, scale=0.125, enable_gqa=True, align="bottom_right")
        for step, launched in zip(steps, pretend_driver.launched, strict=True):
            pairs = zip(step["params"], launched, strict=True)
            assert all(value == param[1] for param, value in pairs if param[0] in ("i", "q"))
    assert growing.runners_of.call_count == 1
