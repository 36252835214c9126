"""The meaning of moe and gated_mlp: on the fallback, and on the kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, Route, assert_near, assert_same_function, each_route, naive_gated_mlp, naive_moe, wide

import justgoal_kernels as jg
from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.runtime.plans.plan import span
from justgoal_kernels.runtime.plans.target import TARGETS
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.tree import installed

NAMES = ("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias")


def experts(route, tokens=(9,), count=3, top=2, hidden=24, inner=20, biases=False):
    tensors = [route.leaf(*tokens, hidden), route.weight(count, 2 * inner, hidden), route.weight(count, hidden, inner)]
    return [
        *tensors,
        route.leaf(*tokens, top),
        *(route.leaf(count, n) if biases else None for n in (2 * inner, hidden)),
    ]


def check(route, tensors, index, run=None, **options):
    def with_index(function):
        return lambda x, a, b, w, c, d: function(x, a, b, index.to(x.device), w, gate_up_bias=c, down_bias=d, **options)

    assert_same_function(with_index(run or route.run(jg.moe)), with_index(naive_moe), *tensors, ulps=2)


@each_route
@pytest.mark.parametrize(
    ("activation", "interleaved"), [("silu", False), ("gelu", True), ("gelu_tanh", False), ("gpt_oss", True)]
)
def test_each_gate_with_biases_and_transposed_weights(route, activation, interleaved):
    tensors = experts(route, (2, 5), biases=True)
    for place, step in ((0, 1 / 2), (1, 1 / 8), (4, 1 / 4)):  # exact projections, which no rounding moves past a clamp
        tensors[place].detach().div_(step).round_().mul_(step)
    tensors[1:3] = (each.detach().mT.contiguous().mT.requires_grad_() for each in tensors[1:3])
    options = {"activation": activation, "interleaved": interleaved, "alpha": 1.3, "limit": 0.8}
    check(route, tensors, torch.randint(3, (2, 5, 2)), **options)


@each_route
@pytest.mark.parametrize("ids", [[0, 2], [1], [0, 1, 2, 3], [3], [-1, 2, 2**40]], ids=str)
def test_empty_experts_one_expert_and_other_ranks(route, ids):
    check(route, experts(route, biases=True), torch.tensor(ids)[torch.randint(len(ids), (9, 2))])


@each_route
def test_several_tiles_each_way(route):
    check(route, experts(route, (150,), count=2, hidden=264, inner=136), torch.randint(2, (150, 2), dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["torch's kernel", "blocks"])
def test_the_fallback_takes_batched_gradients_and_compiles_once_for_all_lengths(dtype):
    route, index = Route("cpu", dtype), torch.randint(4, (9, 2))
    check(route, tensors := experts(route, inner=16, biases=True), index, jg.moe)
    output, grads = jg.moe(*tensors[:3], index, tensors[3]), route.leaf(2, 9, 24).detach()
    batched = torch.autograd.grad(output, tensors[:4], grads, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close([each[1] for each in batched], list(torch.autograd.grad(output, tensors[:4], grads[1])))
    torch._dynamo.reset()
    compiled = torch.compile(jg.moe, backend="aot_eager", fullgraph=True)
    for tokens, stance in ((9, "default"), (13, "default"), (28, "fail_on_recompile"), (7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(route, experts(route, (tokens,), inner=16), torch.randint(4, (tokens, 2)), compiled)


@each_route
def test_the_weight_of_another_ranks_expert_may_be_anything(route):
    (x, gate_up, down, weights, *_), index = experts(route), torch.tensor([[0, 3]] * 9, device=route.device)
    weights.detach()[:, 1] = torch.nan
    output = route.run(jg.moe)(x, gate_up, down, index, weights)
    grads = torch.autograd.grad(output.sum(), (x, gate_up, down, weights))
    assert all(each.isfinite().all() for each in (output, *grads))
    assert not grads[3][:, 1].any() and not grads[1][1:].any() and not grads[2][1:].any()


@each_route
@pytest.mark.parametrize("trained", NAMES)
def test_one_gradient_alone(route, trained):
    tensors = [t.requires_grad_(name == trained) for name, t in zip(NAMES, experts(route, biases=True), strict=True)]
    check(route, tensors, torch.randint(4, (9, 2)))


@pytest.mark.parametrize("sizes", [{"tokens": (0,)}, {"top": 0}, {"count": 0}, {"inner": 0}], ids=str)
def test_empty_inputs(sizes):
    route = Route("cpu", torch.float64)
    tensors = experts(route, **sizes, biases=True)
    check(route, tensors, torch.zeros(tensors[3].shape, dtype=torch.int64))


@pytest.mark.parametrize("generated", [False, pytest.param(True, marks=pytest.mark.kernels)])
def test_float32_weights_beside_half_tokens_and_under_autocast(generated):
    half = Route(DEVICE, HALF) if generated else Route("cpu", torch.bfloat16)
    x, gate_up, down, weights, *_ = experts(half._replace(dtype=torch.float32))
    index, run = torch.randint(3, (9, 2), device=x.device), half.run if generated else lambda function: function
    for function, naive, rest in (
        (jg.moe, naive_moe, (gate_up, down, index, weights)),
        (jg.gated_mlp, naive_gated_mlp, (*gate_up[0].chunk(2), down[0])),
    ):
        truth = naive(*wide(x), *(t.double() if t.is_floating_point() else t for t in rest))
        with torch.autocast(x.device.type, half.dtype):
            cast = run(function)(x, *rest)
        assert torch.equal(cast, run(function)(x.to(half.dtype), *rest)) and cast.dtype == half.dtype
        assert_near(cast, truth, 3)
        assert torch.autograd.grad(cast.sum(), down)[0].dtype == torch.float32


@each_route
@pytest.mark.parametrize(
    ("activation", "function"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_gated_mlp_on_two_halves_of_one_weight(route, activation, function):
    pair = (
        functools.partial(route.run(jg.gated_mlp), activation=activation),
        functools.partial(naive_gated_mlp, activation=function),
    )
    inputs = route.leaf(2, 5, 12), route.weight(40, 12), route.weight(7, 20)
    assert_same_function(*(lambda x, both, down, f=f: f(x, *both.chunk(2), down) for f in pair), *inputs)


@each_route
@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
def test_gated_mlp_on_many_tokens_with_any_input_frozen(route, trained):
    inputs = route.leaf(8200, 8), route.weight(4, 8), route.weight(4, 8), route.weight(8, 4)
    inputs = [tensor.requires_grad_(place in trained) for place, tensor in enumerate(inputs)]
    assert_same_function(route.run(jg.gated_mlp), naive_gated_mlp, *inputs)


@pytest.mark.parametrize(
    ("op", "case", "mib"),
    [
        ("moe", "t16384 h2048 i768 e128 k8", 1740),
        ("gated_mlp", "t16384 h1024 i3072", 420),
        ("gated_mlp", "t16384 h4096 i14336", 2000),
    ],
)
def test_the_plans_of_a_step_stay_within_their_memory(op, case, mib):
    """The forward's outputs, and all that the backward allocates."""
    sizes, case = {}, next(each for each in OPS[op].cases if each.name == case)
    for kernel in reversed(installed(op, "sm90")):
        sample = Sample(op, kernel.evidence["spec"], case, 0)
        if kernel.serves(sample.spec, OPS[op].classify(sample.inputs("meta"))):
            plan = traced(kernel.module, sample, TARGETS["sm90"]).outline()
            views = plan["buffers"][: plan["outputs"] if sample.spec == "forward" else None]
            sizes[sample.spec] = sum(span(view.shape, view.stride) * view.itemsize for view in views if view)
    assert sizes["forward"] + sizes["backward"] <= mib * 2**20


_MOE = {"input": torch.ones(5, 4), "gate_up_proj": torch.ones(2, 6, 4), "down_proj": torch.ones(2, 4, 3)}
_MOE |= {"top_k_index": torch.zeros(5, 2, dtype=torch.int64), "top_k_weights": torch.ones(5, 2)}
_MLP = {"input": torch.ones(5, 4), "gate_weight": torch.ones(3, 4), "up_weight": torch.ones(3, 4)}
_MLP |= {"down_weight": torch.ones(4, 3)}


@pytest.mark.parametrize(
    ("valid", "name", "value", "error"),
    [
        (_MOE, "input", torch.ones(6, 4), ValueError),
        (_MOE, "input", torch.ones(()), ValueError),
        (_MOE, "gate_up_proj", torch.ones(2, 4, 6), ValueError),
        (_MOE, "gate_up_proj", torch.ones(2, 7, 4), ValueError),
        (_MOE, "gate_up_proj", None, TypeError),
        (_MOE, "down_proj", torch.ones(2, 3, 4), ValueError),
        (_MOE, "down_proj", torch.ones(2, 4, 3).long(), TypeError),
        (_MOE, "top_k_index", torch.ones(5, 2), TypeError),
        (_MOE, "top_k_weights", torch.ones(5, 3), ValueError),
        (_MOE, "gate_up_bias", torch.ones(2, 3), ValueError),
        (_MOE, "down_bias", torch.ones(4), ValueError),
        (_MOE, "activation", "relu", ValueError),
        (_MOE, "limit", -1.0, ValueError),
        (_MOE, "alpha", "1", TypeError),
        (_MLP, "input", torch.ones(5, 3), ValueError),
        (_MLP, "gate_weight", torch.ones(4), ValueError),
        (_MLP, "up_weight", torch.ones(2, 4), ValueError),
        (_MLP, "down_weight", torch.ones(3, 4), ValueError),
        (_MLP, "activation", F.silu, ValueError),
    ],
)
def test_invalid_input_names_the_argument(valid, name, value, error):
    with pytest.raises(error, match=name):
        (jg.moe if valid is _MOE else jg.gated_mlp)(**valid | {name: value})
