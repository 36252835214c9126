"""`refresh_fp8` and its fingerprints: on torch, and on its kernel, which a CPU runs in the emulator."""

import functools

import emulator
import pytest
import torch
from support import DEVICE
from test_emulated import EmulatedCard
from test_fp8 import ON_HOPPER
from test_fp8_kernels import small

import justgoal_kernels as jg
from justgoal_kernels import launch
from justgoal_kernels.gate.parity import Oracle
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.ops.fp8.fingerprint import fingerprints
from justgoal_kernels.ops.fp8.refresh import Copies, Forward, refresh_fp8
from justgoal_kernels.runtime.dispatch.dispatcher import DISPATCHERS
from justgoal_kernels.runtime.plans.interpreter import interpret
from justgoal_kernels.runtime.plans.target import INTERPRETER, INTERPRETING
from justgoal_kernels.runtime.plans.trace import Trace, meta_inputs
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.tree import installed

OP = OPS["refresh_fp8"]
EMULATED = pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")


def _emulated(card, weight, copies):
    (kernel,), args = installed(OP.name, "sm90"), Forward(weight, *copies)
    trace = Trace(OP, OP.forward, meta_inputs(args), card)
    trace.record(kernel.module)
    interpret(trace, args)


@pytest.fixture(params=["torch", pytest.param("emulator", marks=EMULATED), pytest.param("kernel", marks=ON_HOPPER)])
def refresh(request, monkeypatch):
    if request.param == "torch":
        return lambda weight, copies: OP.fallback(Forward(weight, *copies))
    if request.param == "kernel":
        return jg.strict()(refresh_fp8)
    card = EmulatedCard(*INTERPRETER._replace(sm_count=2))
    monkeypatch.setattr(launch, "CudaProgram", emulator.emulated)
    monkeypatch.setattr(launch, "target", lambda: card)
    return functools.partial(_emulated, card)


def quantised(weight):
    return DISPATCHERS["quantize_fp8"]((weight,), (True,))


def same_bits(first, second):
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(first, second, strict=True))


def fresh(refresh, weight):
    refresh(weight, copies := Copies.empty(weight.shape, weight.device))
    return copies


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("spread", [0, 1])
def test_empty_copies_get_what_quantising_gives(refresh, dtype, spread):
    weight = spread * torch.randn(2, 144, 272, device=DEVICE, dtype=dtype).abs()
    assert same_bits(fresh(refresh, weight), [*quantised(weight), fingerprints(weight)])


@pytest.mark.parametrize(
    "case", [each for each in OP.cases if each.kind == "parity" and not each.underflowing], ids=lambda case: case.name
)
def test_the_gates_cases(refresh, case):
    args = Sample(OP.name, "forward", case if DEVICE == "cuda" else small(case), 0).inputs(DEVICE or "cpu")
    if DEVICE != "cuda" and args.weight.numel() > 2**20:
        pytest.skip("is slow with no GPU")
    oracle = Oracle(OP.forward, args)
    refresh(args.weight, copies := Copies(*args[1:]))
    assert not any(map(any, oracle.judge([each.flatten() for each in copies]).values()))


def _swap(block, first, second):
    block[first], block[second] = block[second].clone(), block[first].clone()


def _both_ways(block):
    """The sum of the bits stays, and so does their parity."""
    block.view(torch.int16)[3, 4] += 1
    block.view(torch.int16)[11, 4] -= 1


CHANGES = {
    "one ulp": lambda block: block.view(torch.int16)[127, 127].add_(1),
    "one sign": lambda block: block[0, 0].neg_(),
    "two signs": lambda block: block[5, :2].neg_(),
    "two signs in other patches": lambda block: block[5, 0:16:8].neg_(),
    "all signs": lambda block: block.neg_(),
    "the sign of a zero": lambda block: block[1, 1].neg_(),
    "doubled": lambda block: block.mul_(2),
    "up and down": _both_ways,
    "neighbours swapped": lambda block: _swap(block, (0, 0), (0, 1)),
    "rows swapped": lambda block: _swap(block, 2, 3),
    "columns swapped": lambda block: _swap(block.T, 2, 10),
    "patches swapped": lambda block: _swap(block, slice(0, 8), slice(64, 72)),
    "transposed": lambda block: block.copy_(block.T.clone()),
    "zeroed": lambda block: block.zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_is_written_and_no_other(refresh, change):
    weight = torch.randn(256, 144, device=DEVICE, dtype=torch.float16)
    weight[129, 1] = 0
    copies = fresh(refresh, weight)
    for each in copies[:3]:
        each.view(torch.uint8).fill_(7)
    expected = [each.clone() for each in copies[:3]]
    refresh(weight, copies)
    assert same_bits(copies[:3], expected)
    CHANGES[change](weight[128:, :128])
    refresh(weight, copies)
    data, scale, transposed = quantised(weight)
    expected[0][128:, :128], expected[2][:128, 128:] = data[128:, :128], transposed[:128, 128:]
    expected[1][1, 0] = scale[1, 0]
    assert same_bits(copies, [*expected, fingerprints(weight)])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_come_and_go(refresh, value):
    weight = torch.randn(128, 128, device=DEVICE, dtype=torch.float16)
    copies, spoilt = fresh(refresh, weight), weight.clone()
    spoilt[7, 9] = value
    refresh(spoilt, copies)
    assert not copies.scale.isfinite().any()
    refresh(weight, copies)
    assert same_bits(copies[:3], quantised(weight))


def test_each_half_of_a_fingerprint_alone_tells_small_changes_apart():
    """From a block of zeros, the least random start: every bit of a value, and pairs of signs."""
    blocks, places = torch.zeros(1 + 32 + 512, 128 * 128, dtype=torch.int32), torch.arange(512)
    blocks[1:33, 77] = (1 << torch.arange(32)).int()
    blocks[33 + places, 0] = blocks[33 + places, 1 + places] = -(2**31)
    found = fingerprints(blocks.view(torch.float32).view(-1, 128, 128)).view(len(blocks), 2, 2)
    assert all(len(half.unique(dim=0)) == len(blocks) for half in found.unbind(1))
    shares = ((found.flatten(1)[..., None] >> torch.arange(32)) & 1).float().mean(0).flatten()
    assert shares[0] == 1 and ((shares[1:] - 0.5).abs() < 0.1).all()


def test_the_library_op_runs_though_it_returns_nothing():
    weight = torch.randn(16, 32, device=DEVICE)
    copies = Copies.empty(weight.shape, weight.device)
    assert torch.ops.justgoal.refresh_fp8_forward(weight, *copies, False) is None
    assert same_bits(copies[:3], quantised(weight))


def test_copies_of_another_shape_are_refused():
    weight = torch.randn(16, 144, device=DEVICE)
    copies = Copies.empty(weight.shape, weight.device)
    with pytest.raises(ValueError, match=r"weight\.data"):
        refresh_fp8(weight.T, copies)
    with pytest.raises(ValueError, match="fingerprint"):
        refresh_fp8(weight, copies._replace(fingerprint=copies.fingerprint[:, :1]))
