"""NaN and infinity stay in the document, group or token that holds them, forward and backward.

Each test runs a call twice, clean and with one part of one input spoiled, and compares all that lies outside that part.
"""

import functools
import itertools

import pytest
import torch
from support import DEVICE, HALF, Route, assert_near

import justgoal_kernels as jg

LENGTHS = (21, 30, 17)
OFFSETS = [0, *itertools.accumulate(LENGTHS)]
TOKENS = OFFSETS[-1] + 7
MIDDLE, TAIL = slice(*OFFSETS[1:3]), slice(OFFSETS[-1], None)
each_place = pytest.mark.parametrize("place", [MIDDLE, TAIL], ids=["document", "padding"])


@pytest.fixture(
    params=[
        "fallback",
        pytest.param("kernels", marks=pytest.mark.kernels),
        pytest.param("gpu fallback", marks=pytest.mark.gpu),
    ]
)
def route(request, settings):
    if request.param == "gpu fallback":
        settings(JG_DISABLE=1)
        return Unforced("cuda", HALF)
    return Route("cpu", torch.float64) if request.param == "fallback" else Route(DEVICE, HALF)


class Unforced(Route):
    def run(self, function):
        return function


def results(function, tensors):
    """The output and the inputs' gradients. The last tensor is the incoming gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, tensors[-1])


def check(function, tensors, place, counts=True):
    """All tensors have their tokens on the first axis. If the place `counts`, its own results must show the junk."""
    clean, outside = results(function, tensors), torch.ones(TOKENS, dtype=torch.bool, device=tensors[0].device)
    outside[place] = not counts
    trials = [{index: junk} for index in range(len(tensors)) for junk in (torch.nan, torch.inf)]
    if tensors[0].dtype == torch.float16:  # the interpreter is slow, so there all are spoiled at once
        trials = [dict(zip(range(len(tensors)), itertools.cycle([torch.nan, torch.inf]), strict=False))]
    for junks in trials:
        spoiled = [tensor.detach().clone() for tensor in tensors]
        for index, junk in junks.items():
            spoiled[index][place] = junk
        found = results(function, spoiled)
        for value, truth in zip(found, clean, strict=True):
            assert truth.isfinite().all()
            assert_near(value[outside], truth[outside].double(), ulps=2)
        assert not counts or not all(value[place].isfinite().all() for value in found[1:])
        assert not counts or min(junks) == len(tensors) - 1 or not found[0][place].isfinite().all()


def document_ids(device):
    return torch.tensor([[0] * LENGTHS[0] + [1] * LENGTHS[1] + [0] * LENGTHS[2] + [-1] * 7], device=device)


def on_documents(route, **options):
    def attend(*tensors):
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in tensors)
        output = route.run(jg.attention)(q, k, v, document_ids=document_ids(q.device), enable_gqa=True, **options)
        return output[0].transpose(0, 1)

    return attend


def on_sequences(route, **options):
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=route.device)
    packing = {"cu_seq_q": offsets, "cu_seq_k": offsets, "max_q": max(LENGTHS), "max_k": max(LENGTHS)}
    return functools.partial(route.run(jg.varlen_attention), **packing, enable_gqa=True, **options)


def heads(route, dim=16):
    return [route.leaf(TOKENS, count, dim) for count in (2, 1, 1, 2)]


@each_place
@pytest.mark.parametrize(
    ("packing", "options"),
    [(on_documents, {}), (on_documents, {"softcap": 3.0, "window_size": (9, 4)}), (on_sequences, {"is_causal": True})],
    ids=["documents", "softcap", "sequences"],
)
def test_attention(route, place, packing, options):
    check(packing(route, **options), heads(route), place, counts=place is MIDDLE)


def test_attention_with_a_mask(route):
    mask = torch.rand(TOKENS, TOKENS, device=route.device) > 0.3
    check(on_documents(route, attn_mask=mask), heads(route), MIDDLE)


@pytest.mark.parametrize("packing", [on_documents, on_sequences])
def test_the_gradient_of_padding_does_not_reach_the_sinks(route, packing):
    (*tensors, grad), sinks = heads(route), route.leaf(2)
    output = packing(route, sinks=sinks)(*tensors)
    (clean,) = torch.autograd.grad(output, sinks, grad, retain_graph=True)
    grad.detach()[TAIL] = torch.nan
    assert_near(torch.autograd.grad(output, sinks, grad, retain_graph=True)[0], clean.double())
    grad.detach()[MIDDLE] = torch.nan
    assert torch.autograd.grad(output, sinks, grad)[0].isnan().all()


@pytest.mark.gpu  # for the CPU, Inductor takes a minute
def test_the_fallback_of_attention_under_inductor():
    route, ids = Route("cuda", torch.float32), document_ids("cuda")

    @torch.compile(fullgraph=True)
    def attend(x):
        x = x.transpose(0, 1)[None]
        return jg.attention(x, x, x, document_ids=ids)[0].transpose(0, 1)

    check(attend, [route.leaf(TOKENS, 1, 8) for _ in range(2)], MIDDLE)


def test_attention_under_torch_func():
    route = Route("cpu", torch.float64)
    (q, k, v, grad), attend = (tensor.detach() for tensor in heads(route)), on_documents(route)
    clean = torch.func.vjp(attend, q, k, v)[1](grad)
    v[TAIL] = grad[MIDDLE] = torch.nan
    for value, truth in zip(torch.func.vjp(attend, q, k, v)[1](grad), clean, strict=True):
        assert value[MIDDLE].isnan().all()
        torch.testing.assert_close(value[MIDDLE.stop :], truth[MIDDLE.stop :])


@each_place
@pytest.mark.parametrize("channels", [False, True], ids=["head", "channel"])
def test_the_delta_rule(route, place, channels):
    if channels and route.dtype == torch.float16:
        pytest.skip("slow in the interpreter")
    offsets = torch.tensor(OFFSETS, device=route.device)

    def run(q, k, v, g, beta):
        tensors = (tensor[None] for tensor in (q, k, v, -g.abs(), beta))
        return route.run(jg.gated_delta_rule)(*tensors, qk_l2norm=True, cu_seqlens=offsets)[0][0]

    q, k, v, grad = (route.leaf(TOKENS, 1, 16) for _ in range(4))
    g, beta = route.leaf(*q.shape[: 3 if channels else 2]), route.leaf(TOKENS, 1).sigmoid()
    tensors = [q, k, v, g, beta, grad]
    check(lambda *t: run(*t[:3], t[3] + 0 * t[3], t[4]), tensors, place, counts=place is MIDDLE)  # -inf is a valid g


@pytest.mark.parametrize(("place", "ids"), [(MIDDLE, True), (MIDDLE, False), (TAIL, False)])
def test_the_convolution(route, place, ids):
    offsets, taps = torch.tensor(OFFSETS, device=route.device), route.leaf(8, 4).detach()
    packing = {"document_ids": document_ids(route.device)} if ids else {"cu_seqlens": offsets}

    def convolve(x):
        return route.run(jg.causal_conv1d)(x[None], taps, activation="silu", **packing)[0]

    check(convolve, [route.leaf(TOKENS, 8) for _ in range(2)], place, counts=place is MIDDLE)


@each_place
@pytest.mark.parametrize("spoiled", ["input", "gradient"])
def test_groups(route, place, spoiled):
    """The weights' gradient is the form that sums over each group."""
    multiply = functools.partial(route.run(jg.grouped_mm), offs=torch.tensor(OFFSETS[1:], device=route.device))
    tensors = [route.leaf(TOKENS, 16), route.leaf(3, 16, 24), route.leaf(TOKENS, 24)]
    clean = results(multiply, tensors)
    tensors[0 if spoiled == "input" else 2].detach()[place] = torch.nan
    output, grad_input, grad_weights = results(multiply, tensors)
    if place is MIDDLE:
        for own in ((output if spoiled == "input" else grad_input)[MIDDLE], grad_weights[1]):
            assert own.isnan().all()
            own.zero_()
        clean[0 if spoiled == "input" else 1][MIDDLE] = clean[2][1] = 0
    assert all(map(torch.equal, (output, grad_input, grad_weights), clean))


@pytest.mark.parametrize("expert", [1, 3], ids=["an expert's tokens", "tokens of no expert"])
def test_experts(route, expert):
    """The spoiled tokens have an expert to themselves, or one of another rank."""
    index = torch.tensor([[0, 2]] * TOKENS, device=route.device)
    index[MIDDLE] = expert
    weights = route.weight(3, 32, 16), route.weight(3, 16, 16)
    tensors = [route.leaf(TOKENS, 16), route.leaf(TOKENS, 2), route.leaf(TOKENS, 16)]

    def mix(x, shares, gate_up, down):
        return route.run(jg.moe)(x, gate_up, down, index, shares)

    check(lambda *t: mix(*t, *weights), tensors, MIDDLE, counts=expert == 1)
    clean = results(mix, [*tensors[:2], *weights, tensors[2]])[3:]
    for tensor in tensors:
        tensor.detach()[MIDDLE] = torch.nan
    for value, truth in zip(results(mix, [*tensors[:2], *weights, tensors[2]])[3:], clean, strict=True):
        assert torch.equal(value[::2], truth[::2])
        assert value[1].isnan().all() if expert == 1 else not value[1].any()
