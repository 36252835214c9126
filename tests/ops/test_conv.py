"""The meaning of causal_conv1d: on the fallback, and on the kernels."""

import functools
import itertools

import pytest
import torch
from support import assert_same_function, each_route, leaf, naive_conv, strictly

import justgoal_kernels as jg


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device)


@each_route
@pytest.mark.parametrize(("width", "activation", "bias"), [(4, "silu", False), (2, None, True)])
def test_rows_of_a_fused_projection(route, width, activation, bias):
    functions = (functools.partial(f, activation=activation) for f in (route.run(jg.causal_conv1d), naive_conv))
    inputs = (route.leaf(2, 37, 24), route.leaf(16, width), route.leaf(16) if bias else None)
    assert_same_function(*(lambda x, *rest, f=f: f(x[..., 8:], *rest) for f in functions), *inputs)


@each_route
def test_documents_have_states_of_their_own_and_the_tail_is_zero(route):
    options = {"activation": "silu", "cu_seqlens": offsets([5, 7, 0, 2], route.device), "return_state": True}
    x = route.leaf(1, 17, 8)
    x.detach()[:, 14:] = torch.nan
    functions = (route.run(jg.causal_conv1d), naive_conv)
    pair = (lambda x, w, state, f=f: f(x, w, initial_state=state, **options) for f in functions)
    assert_same_function(*pair, x, route.leaf(8, 4), route.leaf(4, 8, 3))


@each_route
def test_each_run_of_ids_is_a_document(route):
    ids = torch.tensor([[3] * 5 + [0] * 7 + [3] + [1] * 21, [1] * 31 + [0] * 3], device=route.device)
    bounds = offsets([5, 7, 1, 21, 31, 3], route.device)
    assert_same_function(
        lambda x, w: route.run(jg.causal_conv1d)(x, w, activation="silu", document_ids=ids),
        lambda x, w: naive_conv(x.view(1, 68, 8), w, activation="silu", cu_seqlens=bounds).view(x.shape),
        route.leaf(2, 34, 8),
        route.leaf(8, 4),
    )


@each_route
def test_a_token_at_a_time_gives_what_one_call_does(route):
    x, weight, state, outputs = route.leaf(2, 4, 8), route.leaf(8, 3), None, []
    function = route.run(jg.causal_conv1d)
    for token in x.split(1, 1):
        output, state = function(token, weight, initial_state=state, return_state=True)
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs, 1), function(x, weight))
    assert torch.equal(state, x[:, -2:].mT)


@pytest.mark.kernels
def test_a_gradient_of_the_state_alone():
    functions = (strictly(jg.causal_conv1d), naive_conv)
    weight = leaf(8, 4).detach()
    pair = (lambda x, s, f=f: f(x, weight.to(x.dtype), initial_state=s, return_state=True)[1] for f in functions)
    assert_same_function(*pair, leaf(2, 2, 8), leaf(2, 8, 3))


@pytest.mark.parametrize(("shape", "width"), [((2, 9, 3), 1), ((2, 9, 3), 7), ((0, 9, 3), 4), ((2, 0, 3), 4)])
def test_the_fallback_takes_any_width_and_empty_input(shape, width):
    x, weight = torch.randn(shape, dtype=torch.float64), torch.randn(3, width, dtype=torch.float64)
    output, state = jg.causal_conv1d(x, weight, return_state=True)
    expected = torch.nn.functional.pad(x, (0, 0, width - 1, 0))
    assert torch.equal(state, expected[:, shape[1] :].mT)
    torch.testing.assert_close(output, sum(expected[:, n : n + shape[1]] * weight[:, n] for n in range(width)))
    torch.testing.assert_close(jg.causal_conv1d(x, weight), output)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"input": torch.ones(6, 4)}, ValueError, r"input must be \[B, S, C\]"),
        ({"input": torch.ones(1, 6, 4).long()}, TypeError, "input must be a floating"),
        ({"weight": torch.ones(4, 1, 3)}, ValueError, "weight must be"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"bias": torch.ones(3)}, ValueError, "bias has shape"),
        ({"activation": "gelu"}, ValueError, "activation must be"),
        ({"initial_state": torch.ones(1, 4, 3)}, ValueError, r"initial_state must be .* \[1, 4, 2\]"),
        ({"cu_seqlens": [0, 6]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": torch.tensor([0.0, 6.0])}, TypeError, "cu_seqlens must be int32"),
        ({"cu_seqlens": torch.tensor([6])}, ValueError, "two or more"),
        ({"cu_seqlens": torch.tensor([0, 4, 2, 6])}, RuntimeError, "cu_seqlens must rise"),
        ({"cu_seqlens": torch.tensor([0, 7])}, RuntimeError, "cu_seqlens must rise"),
        ({"cu_seqlens": torch.tensor([0, 6]), "input": torch.ones(2, 6, 4)}, ValueError, "one packed row"),
        ({"document_ids": torch.ones(6).long()}, ValueError, "document_ids must be"),
        ({"document_ids": torch.ones(1, 6).long(), "return_state": True}, ValueError, "no state"),
    ],
)
def test_invalid_input_names_the_argument(changes, error, words):
    with pytest.raises(error, match=words):
        jg.causal_conv1d(**{"input": torch.ones(1, 6, 4).double(), "weight": torch.ones(4, 3)} | changes)
