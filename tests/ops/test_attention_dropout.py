"""Attention's dropout on the kernels: its mask, and how that follows torch's generator."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, assert_near, assert_same_function, leaf, naive_attention, strictly
from torch.utils.checkpoint import checkpoint

import justgoal_kernels as jg
from justgoal_kernels.ops.attention import dropout
from justgoal_kernels.ops.attention.dropout_reference import kept
from justgoal_kernels.runtime.dispatch.explain import call_of
from justgoal_kernels.runtime.specs.cases import Draw
from justgoal_kernels.runtime.specs.definition import OPS

attention = strictly(jg.attention)


def mask_for(q, k, p):
    """The weights that the next call keeps."""
    with torch.random.fork_rng([0] if q.is_cuda else []):
        op, args = call_of(jg.attention, q, k, k, dropout_p=p, enable_gqa=True)
    assert op.name == "dropout_attention"
    return kept(args, slice(None))


def check(*tensors, p=0.3, ulps=1.5, **options):
    def function(q, k, v, sinks=None):
        return attention(q, k, v, dropout_p=p, sinks=sinks, enable_gqa=True, **options)

    oracle = functools.partial(naive_attention, dropout=mask_for(*tensors[:2], p) / (1 - p), **options)
    assert_same_function(function, oracle, *tensors, ulps=ulps)


def step(function, x):
    output = function(x)
    return output.detach(), *torch.autograd.grad(output, x, torch.ones_like(output))


def dropping(x):
    return jg.attention(x, x, x, dropout_p=0.4)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["causal", "documents", "padding", "bias", "wide bias", "extras"])
def test_results_and_gradients_are_those_of_one_mask(kind):
    keys, dim = 70 if kind == "documents" else 88, 72 if kind == "wide bias" else 16
    options = {
        "causal": {"is_causal": True},
        "documents": {"document_ids": (torch.arange(140, device=DEVICE) // 25 - 1).view(2, 70)},
        "padding": {"attn_mask": torch.rand(2, 1, 1, keys, device=DEVICE) > 0.3},
        "bias": {"attn_mask": leaf(4, 70, keys).detach()},
        "wide bias": {"attn_mask": leaf(2, 1, 70, keys).detach(), "is_causal": True},
        "extras": {"window_size": (30, 3), "align": "bottom_right", "softcap": 2.0, "return_lse": True},
    }[kind]
    sinks = [leaf(4)] if kind == "extras" else []
    check(leaf(2, 4, 70, dim), leaf(2, 2, keys, dim), leaf(2, 2, keys, 24), *sinks, ulps=1.5 + len(sinks), **options)


def test_the_reference_is_attention_with_its_mask():
    op = OPS["dropout_attention"]
    a = op.example(Draw(op.cases[0], "cpu", 0), length=30, dim=8, dtype=torch.float64, sinks=torch.float64)
    mask = kept(a, slice(None)) / (1 - a.dropout_p)
    truths = naive_attention(*a[:3], a.sinks, is_causal=True, return_lse=True, dropout=mask)
    torch.testing.assert_close(op.forward.reference(a), truths)


@pytest.mark.parametrize("p", [0.02, 0.1, 0.5])
def test_the_mask_passes_for_independent_draws(p, monkeypatch):
    """Each statistic is a standard normal if it is. The last ones would show structure among pairs of rows or keys."""
    monkeypatch.setattr(dropout, "INTERPRETING", True)
    q, size = torch.empty(2, 2, 512, 8, dtype=torch.float16), 512
    x = (mask_for(q, q[:, :1], p).float() - (1 - p)) / math.sqrt(p * (1 - p))
    corners = x[..., ::2, ::2] * x[..., 1::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, 1::2]
    neighbours = [(x * x.roll(1, axis)).narrow(axis, 1, x.size(axis) - 1) for axis in range(4)]
    for terms in (x, x * x.mT.triu(1) * 2**0.5, corners, *neighbours):
        assert abs(terms.sum()) < 4.5 * terms.numel() ** 0.5
    for lines in (x, x.mT):
        assert (lines.sum(-1).square().mean() / size).item() == pytest.approx(1, abs=0.15)
        overlaps = (lines @ lines.mT).triu(1) / size
        assert (overlaps.square().sum() / (4 * (size - 1) / 2)).item() == pytest.approx(1, abs=0.05)
        assert overlaps.abs().max() < 0.6


@pytest.mark.kernels
def test_a_seed_repeats_the_mask_and_each_call_has_a_new_one():
    x = leaf(1, 2, 20, 16)
    runs = [(torch.manual_seed(3), strictly(dropping)(x), strictly(dropping)(x))[1:] for _ in range(2)]
    assert all(map(torch.equal, *runs)) and not torch.equal(*runs[0])


@pytest.mark.kernels
@pytest.mark.parametrize("way", ["reentrant", "checkpoint", "compile", "override"])
def test_other_ways_to_call_it_draw_the_same_mask(way):
    def overridden(x):
        with jg.override("attention"):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.4)

    function = {
        "reentrant": functools.partial(checkpoint, dropping, use_reentrant=True),
        "checkpoint": functools.partial(checkpoint, dropping, use_reentrant=False),
        "compile": torch.compile(dropping, backend="aot_eager", fullgraph=True),
        "override": overridden,
    }[way]
    x = leaf(1, 2, 20, 16)
    with jg.strict():
        torch.manual_seed(3)
        expected = step(dropping, x)
        torch.manual_seed(3)
        (output := function(x)).backward(torch.ones_like(output))
    assert all(map(torch.equal, (output, x.grad), expected))


@pytest.mark.kernels
def test_the_second_derivative_keeps_the_mask():
    def penalty(function, x):
        (grad,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x = leaf(1, 1, 20, 16)
    mask = mask_for(x, x, 0.4) / 0.6
    truth = penalty(lambda x: naive_attention(x, x, x, dropout=mask), x.detach().double().requires_grad_())
    assert_near(penalty(strictly(dropping), x), truth, ulps=6)


@pytest.mark.kernels
def test_calls_that_no_kernel_takes_get_torchs_dropout(settings):
    x = leaf(1, 2, 20, 16, dtype=torch.float32)
    torch.manual_seed(3)
    expected = F.scaled_dot_product_attention(x, x, x, dropout_p=0.4)
    torch.manual_seed(3)
    assert torch.equal(dropping(x), expected)
    half = x.to(HALF)
    assert "only below 1" in jg.explain(jg.attention, half, half, half, dropout_p=1.0).reason
    settings(JG_DISABLE="attention")
    assert jg.explain(jg.attention, half, half, half, dropout_p=0.4).reason == "JG_DISABLE is set"


@pytest.mark.kernels
def test_an_overridden_call_that_stays_with_torch_draws_as_torch_does():
    x, bias = leaf(1, 2, 16, 16), leaf(16, 16)  # no kernel gives a mask's gradient
    torch.manual_seed(3)
    expected = F.scaled_dot_product_attention(x, x, x, bias, 0.4)
    torch.manual_seed(3)
    with jg.override("attention"):
        assert torch.equal(F.scaled_dot_product_attention(x, x, x, bias, 0.4), expected)


def masks_seen(function, calls):
    """With equal scores and the identity for values, the output is the mask, and the values' gradient its transpose."""
    q, masks = torch.zeros(2, 4, 64, 64, dtype=HALF, device=DEVICE), []
    eye = torch.eye(64, dtype=HALF, device=DEVICE).expand_as(q).contiguous()
    for _ in range(calls):
        output, grad = function(q, eye.clone().requires_grad_(), eye)
        assert torch.equal(output != 0, grad.mT != 0)
        assert (output == 0).float().mean().item() == pytest.approx(0.25, abs=0.015)
        assert not any(torch.equal(output != 0, earlier) for earlier in masks)
        masks.append(output != 0)
    return masks


def on_values(q, v):
    return jg.attention(q, q, v, dropout_p=0.25)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gives_each_call_one_new_mask(mode, checkpointed):
    torch.compiler.reset()
    function = functools.partial(checkpoint, on_values, use_reentrant=False) if checkpointed else on_values
    compiled = torch.compile(lambda q, v: function(q, v), mode=mode, fullgraph=True)

    def run(q, v, grad):
        with jg.strict():
            output = compiled(q, v)
        return output.detach().clone(), torch.autograd.grad(output, v, grad)[0].clone()

    def seeded():
        torch.manual_seed(1)
        # On a crowded card torch may replay a new graph from the seed's first numbers, since the capture resets the
        # generator's offset on another stream. So no mask is drawn from those.
        torch.rand(1, device=DEVICE)
        return masks_seen(run, 5)

    assert torch.equal(seeded()[0], seeded()[0])


def test_a_dropout_of_one_gives_zeros():
    x = leaf(1, 2, 128, 64)
    assert not any(each.any() for each in step(lambda x: jg.attention(x, x, x, dropout_p=1.0, is_causal=True), x))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_has_a_new_mask():
    graph, results = torch.cuda.CUDAGraph(), []

    def run(q, v, grad):
        output = strictly(on_values)(q, v)
        return output.detach(), *torch.autograd.grad(output, v, grad)

    def replay(q, v, grad):
        if not results:
            with torch.cuda.graph(graph):
                results.extend([run(q, v, grad), v])
        graph.replay()
        return results[0]

    masks_seen(run, 1)
    masks_seen(replay, 4)
