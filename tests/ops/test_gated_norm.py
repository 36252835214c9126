"""The meaning of gated_rms_norm: on the fallback, and on the kernels."""

import functools

import pytest
import torch
from support import assert_same_function, each_route, naive_gated_rms_norm

import justgoal_kernels as jg


@each_route
@pytest.mark.parametrize(("activation", "width", "spread"), [("silu", 128, 1), ("sigmoid", 77, 1), ("silu", 16, 200)])
def test_on_two_halves_of_one_tensor(route, activation, width, spread):
    functions = (route.run(jg.gated_rms_norm), naive_gated_rms_norm)
    x = route.leaf(2, 9, 2 * width)
    x.detach()[..., width:] *= spread
    pair = (lambda x, w, f=f: f(*x.chunk(2, -1), w, 1e-6, activation=activation) for f in functions)
    assert_same_function(*pair, x, route.leaf(width))


@each_route
def test_with_no_weight_and_a_frozen_input(route):
    pair = (functools.partial(f, eps=1e-3) for f in (route.run(jg.gated_rms_norm), naive_gated_rms_norm))
    assert_same_function(*pair, route.leaf(3, 8).detach(), route.leaf(3, 8))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"gate": torch.ones(4)}, ValueError, "gate has shape"),
        ({"gate": None}, TypeError, "gate must be a tensor"),
        ({"gate": torch.ones(2, 4).long()}, TypeError, "gate must be a floating"),
        ({"weight": torch.ones(2)}, ValueError, "weight has shape"),
        ({"activation": "relu"}, ValueError, "activation must be"),
    ],
)
def test_invalid_input_names_the_argument(changes, error, words):
    with pytest.raises(error, match=words):
        jg.gated_rms_norm(**{"input": torch.ones(2, 4), "gate": torch.ones(2, 4)} | changes)
