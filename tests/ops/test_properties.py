"""Random calls of every op. `--examples N` sets their number, and a test's name holds its seed."""

import pytest
import torch
from random_calls import CALLS, check, draw
from support import DEVICE, HALF, strictly

from justgoal_kernels.runtime.specs.definition import OPS

each_function = pytest.mark.parametrize("name", CALLS)


def test_every_public_function_is_drawn():
    """Those in FP8 have an oracle that rounds as they do, in test_fp8.py. Dropout has a file of its own too."""
    functions = {name for op in OPS.values() if "fp8" not in op.name for name in op.functions}
    assert CALLS.keys() == functions - {"dropout_attention"}


@pytest.mark.parametrize("fault", [lambda y: y * 1.02, lambda y: y.detach() + 1.02 * (y - y.detach())])
def test_a_result_or_a_gradient_that_is_slightly_off_fails(fault):
    dice, call = draw("swiglu", 0, "cpu", [torch.float16])
    with pytest.raises(AssertionError, match="value"):
        check(dice, call, lambda *args: fault(call.function(*args)))


@each_function
def test_the_default_route(name, example):
    """The fallback, where there is no GPU."""
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
    dice, call = draw(name, example, DEVICE or "cpu", dtypes, large=DEVICE == "cuda")
    check(dice, call, call.function)


@pytest.mark.kernels
@each_function
def test_the_kernels(name, example):
    dice, call = draw(name, example, DEVICE, [HALF, HALF, torch.float16, torch.float32], large=DEVICE == "cuda")
    check(dice, call, strictly(call.function))
