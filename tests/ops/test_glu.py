"""The meaning of swiglu and geglu: on the fallback, and on the kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import HALF, assert_same_function, leaf, strictly

import justgoal_kernels as jg

each_activation = pytest.mark.parametrize(
    ("function", "activation"),
    [
        (jg.swiglu, F.silu),
        (jg.geglu, functools.partial(F.gelu, approximate="tanh")),
        (functools.partial(jg.geglu, approximate="none"), F.gelu),
    ],
)


@each_activation
def test_the_fallback_broadcasts_and_promotes(function, activation):
    gate, up = torch.randn(3, 8).half(), torch.randn(8)
    assert torch.equal(function(gate, up), activation(gate) * up)


@pytest.mark.parametrize(
    ("up", "options", "error", "words"),
    [
        (torch.ones(5), {}, ValueError, "up has shape"),
        (2.0, {}, TypeError, "up must be a tensor"),
        (torch.ones(4).long(), {}, TypeError, "up must be a floating"),
        (torch.ones(4), {"approximate": "erf"}, ValueError, "approximate must be"),
    ],
)
def test_invalid_input_names_the_argument(up, options, error, words):
    with pytest.raises(error, match=words):
        jg.geglu(torch.ones(2, 4), up, **options)


@pytest.mark.kernels
@each_activation
@pytest.mark.parametrize(("dtype", "spread"), [(HALF, 1), (torch.float32, 1), (HALF, 200)])
def test_kernels_on_two_halves_of_one_tensor(function, activation, dtype, spread):
    pair = (strictly(function), lambda gate, up: activation(gate) * up)
    spreads = torch.tensor([[spread], [1]]).to(leaf(1, dtype=dtype).detach())
    x = (leaf(2, 3, 2, 300, dtype=dtype) * spreads).flatten(-2).detach().requires_grad_()
    assert_same_function(*(lambda x, f=f: f(*x.chunk(2, -1)) for f in pair), x)
