"""The gate's bounds and peak rates for 8-bit floats."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from justgoal_kernels.gate import Rejection, timing
from justgoal_kernels.gate.parity import Oracle
from justgoal_kernels.runtime.specs.cases import Case, Draw
from justgoal_kernels.runtime.specs.definition import Spec

E4M3 = torch.float8_e4m3fn
each_format = pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])


class Operands(NamedTuple):
    input: Tensor
    weight: Tensor


def oracle(reference, dtype, **options):
    draw = Draw(Case("case", "parity", {}), "cpu", 0)
    args = Operands(draw.data((128, 128), dtype), draw.data((128, 128), dtype))
    return Oracle(Spec("forward", Operands, ("output",), None, reference, None, **options), args), args


def stepped(tensor, every):
    """Every so many values move to their neighbour."""
    codes = tensor.view(torch.uint8).flatten().clone()
    codes[::every] ^= 1
    return codes.view(tensor.dtype).view(tensor.shape)


@each_format
def test_a_draw_saturates(dtype):
    values = Draw(Case("case", "parity", {}, "transposed"), "cpu", 0, scale=1e6).data((64, 32), dtype)
    assert values.dtype == dtype and values.stride() == (1, 64)
    assert values.float().abs().max() == torch.finfo(dtype).max


@each_format
def test_quantised_values_are_compared_almost_bit_for_bit(dtype):
    judged, args = oracle(lambda a: [a.input.to(dtype)], torch.bfloat16)
    right = args.input.to(dtype)
    judged.judge([stepped(right, 8000)])  # few enough for any draw: the bound allows for typical values
    for wrong in (stepped(right, 20), (args.input.float() * 0.97).to(dtype)):
        with pytest.raises(Rejection, match="above the bound"):
            judged.judge([wrong])
    with pytest.raises(Rejection, match="NaN"):
        judged.judge([torch.full((128, 128), 255, dtype=torch.uint8).view(dtype)])


def test_a_product_is_judged_against_the_exact_product_of_its_operands():
    def product(a):
        return [a.input @ a.weight if a.input.dtype != E4M3 else a.input.float() @ a.weight.float()]

    judged, args = oracle(product, E4M3, operands=lambda a: E4M3)
    (exact,) = product(args)
    judged.judge([exact * 1.0006])  # as sums that are promoted to float32 leave it
    with pytest.raises(Rejection):
        judged.judge([exact * 1.003])
    with pytest.raises(Rejection):
        oracle(product, E4M3)[0].judge([exact * 1.0006])


def test_a_chain_may_be_little_worse_than_the_reference():
    def chain(a, quantise=lambda t: t):
        return [(quantise(quantise(a.input.double()) @ a.weight.double()) @ a.weight.double()).to(a.input.dtype)]

    def reference(a, scale=1.0):
        return chain(a, lambda t: (t * scale).to(E4M3).double() / scale)

    judged, args = oracle(reference, torch.bfloat16, operands=lambda a: E4M3, unquantised=chain)
    (truth,), (own,) = chain(args), reference(args)
    judged.judge(reference(args, scale=1.3))  # other roundings of the same size
    with pytest.raises(Rejection, match="L2"):
        judged.judge([truth + 1.3 * (own - truth)])


@pytest.mark.parametrize(("card", "rates"), [("NVIDIA H100", [1980, 990, 495]), ("NVIDIA A100", [312, 312, 156])])
def test_the_peak_rate_follows_the_operands(monkeypatch, card, rates):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(name=card, L2_cache_size=0))
    times = [timing.fastest_possible_us(10**6, 0, dtype) for dtype in (E4M3, torch.bfloat16, torch.float32)]
    assert [1 / us for us in times] == pytest.approx(rates)
