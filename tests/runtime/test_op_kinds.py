"""Ops that are forward-only, that return and update, that take varying integers, and that use 8-bit floats."""

from unittest import mock

import pytest
import torch
from support import DEVICE, INTERPRETING, leaf, pretend_admitted
from toy_ops import APPEND, E4M3, KERNELS, ROLL, TOY_DISPATCHERS, WIDTH, append, roll

import justgoal_kernels as jg
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import compile_sample
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.spot_check import spot_check
from justgoal_kernels.runtime.dispatch import selection
from justgoal_kernels.runtime.dispatch.dispatcher import DISPATCHERS
from justgoal_kernels.runtime.plans.target import TARGETS, target_of
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.tree import installed

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="Triton has no e4m3 on this card"
)


@pytest.fixture(autouse=True)
def toys(settings, monkeypatch, tmp_path):
    for op in (APPEND, ROLL):
        monkeypatch.setitem(OPS, op.name, op)
        monkeypatch.setitem(DISPATCHERS, op.name, TOY_DISPATCHERS[op.name])
    for (op, spec), source in KERNELS.items():
        pretend_admitted(tmp_path, Candidate(spec, op, spec, "portable", ("any",), source))
    settings(JG_KERNEL_PATH=tmp_path)


@pytest.fixture
def loads(monkeypatch):
    monkeypatch.setattr(selection, "load", mock.Mock(wraps=selection.load))
    return selection.load


def rows_and_cache(device):
    return torch.randn(8, WIDTH, device=device).to(E4M3).half(), torch.zeros(8, WIDTH, device=device).to(E4M3)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


each_way = pytest.mark.parametrize("way", [lambda function: function, compiled], ids=["eager", "compiled"])


@each_way
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_an_op_returns_and_updates_at_any_position_with_one_plan(device, loads, way, layout):
    (rows, cache), function = rows_and_cache(device), way(append)
    cache = cache if layout == "dense" else cache.T.contiguous().T
    for position in range(8):
        version = cache._version
        assert torch.equal(function(rows[position].clone(), cache, position), rows[: position + 1].float().sum(0))
        assert cache._version > version
    assert torch.equal(cache.half(), rows)
    assert loads.call_count == (jg.explain(append, rows[0], cache, 0).forward is not None)


def test_a_varying_integer_is_checked_in_every_call(device):
    rows, cache = rows_and_cache(device)
    append(rows[0], cache, 7)
    with pytest.raises(ValueError, match="position 8 is outside"):
        append(rows[0], cache, 8)


def test_a_forward_only_op_refuses_a_gradient_before_it_changes_anything(device):
    rows, cache = rows_and_cache(device)
    row = rows[0].requires_grad_()
    with pytest.raises(RuntimeError, match="toy_append has no backward, but row requires a gradient"):
        append(row, cache, 0)
    assert not cache.float().any()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(append(row, cache, 0), row.float())


@each_way
def test_each_backward_gets_the_numbers_of_its_own_forward(device, loads, way):
    x, grad = leaf(WIDTH, dtype=torch.float32, device=device), torch.randn(WIDTH, device=device)
    calls, function = [(0.5, 3), (2.0, 2**40 + 5), (0.25, -2)], way(roll)
    outputs = [function(x, *numbers) for numbers in calls]
    for output, (scale, shift) in zip(outputs, calls, strict=True):
        assert torch.equal(output, scale * x.roll(shift % WIDTH))
        for _ in range(2):
            assert torch.equal(
                torch.autograd.grad(output, x, grad, retain_graph=True)[0], scale * grad.roll(-shift % WIDTH)
            )
    assert loads.call_count == 2 * (jg.explain(roll, x, 1.0, 0).forward is not None)


@pytest.mark.kernels
def test_the_reference_stands_in_for_an_updating_kernel(monkeypatch):
    monkeypatch.setattr(selection, "load", lambda *_: "no kernel")
    rows, cache = rows_and_cache(DEVICE)
    for position in range(8):
        (total,) = TOY_DISPATCHERS["toy_append"].forward((rows[position], cache), (position,), False)
    assert torch.equal(cache.half(), rows) and torch.equal(total, rows.float().sum(0))


@pytest.mark.kernels
@pytest.mark.parametrize(("row", "right"), [("position", True), ("7", False)])
def test_the_gate_judges_the_result_and_the_update(tmp_path, row, right):
    source = KERNELS["toy_append", "forward"].replace("position * 16", f"{row} * 16")
    pretend_admitted(tmp_path, Candidate("forward", "toy_append", "forward", "portable", ("any",), source))
    device = leaf(1).device
    found = spot_check(APPEND, installed("toy_append")[0], "any", device, target_of(device))
    assert found is None if right else "cache has worst-element error" in found


@pytest.mark.kernels
def test_the_gate_draws_varying_numbers_for_both_directions():
    device = leaf(1).device
    assert [spot_check(ROLL, kernel, "any", device, target_of(device)) for kernel in installed("toy_roll")] == [
        None
    ] * 2


@pytest.mark.skipif(INTERPRETING, reason="needs Triton's compiler")
def test_the_launcher_packs_integers_in_64_bits_beside_floats(pretend_driver):
    sample, x = Sample("toy_roll", "forward", ROLL.cases[0], 0), torch.ones(WIDTH)
    plan = compile_sample(installed("toy_roll")[1].path, sample, TARGETS["sm90"])["plan"]
    pretend_driver.expect(plan["steps"])
    (output,) = selection.load_plan(plan, x.device)([x], (0.5, -(2**40)))
    assert pretend_driver.launched == [[x.data_ptr(), output.data_ptr(), 0.5, -(2**40), 0, 0]]


@pytest.mark.gpu
def test_the_gates_stages_run_such_an_op():
    from justgoal_kernels.gate import device
    from justgoal_kernels.runtime.plans.target import current_target

    sample = Sample("toy_append", "forward", APPEND.cases[1], 0)
    plan = compile_sample(installed("toy_append")[0].path, sample, current_target())["plan"]
    assert set(device.parity(plan, sample)) == {"total", "cache"}
    device.streams(plan, sample)
