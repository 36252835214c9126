"""The meaning of gated_delta_rule, against the token-by-token recurrence in float64."""

import pytest
import torch
from support import (
    DEVICE,
    HALF,
    assert_near,
    assert_same_function,
    each_route,
    naive_delta_rule,
    patch_kernel_file,
    strictly,
    wide,
)

import justgoal_kernels as jg
from justgoal_kernels.ops.recurrent.delta_example import example
from justgoal_kernels.runtime.plans import target
from justgoal_kernels.runtime.specs.cases import Case, Draw

each_decay = pytest.mark.parametrize("channels", [False, True], ids=["head", "channel"])
HARD = {
    "strong decay": {"decay": 5.0},
    "no decay": {"decay": 0.0},
    "resets": {"resets": True},
    "beta near 0": {"beta_logit": (-6.0, 1.0)},
    "beta near 1": {"beta_logit": (8.0, 1.0)},
    "parallel keys": {"shared": 10.0, "decay": 0.001, "beta_logit": (5.0, 1.0)},
}


def draw(device, dtype, **params):
    params = {"heads": 1, "key_heads": 1, "dim": 16, "value_dim": 8, "dtype": dtype} | params
    return example(Draw(Case("test", "parity", {}), device, 0), **params)


def call(function, a):
    """The function of the floating inputs that gives its results that are not None."""
    options = {name: getattr(a, name) for name in ("qk_l2norm", "output_final_state", "cu_seqlens")}
    return lambda *t: tuple(r for r in function(*t[:5], initial_state=t[5], **options) if r is not None)


def check(function, a, ulps=1.5):
    leaves = [t if t is None else t.detach().requires_grad_() for t in a[:6]]
    assert_same_function(call(function, a), call(naive_delta_rule, a), *leaves, ulps=ulps)


@each_decay
@pytest.mark.parametrize("hard", HARD)
def test_the_chunks_give_what_the_recurrence_does(hard, channels):
    sizes = {"batch": 2, "length": 70, "heads": 2, "states": True}
    check(jg.gated_delta_rule, draw("cpu", torch.float64, channels=channels, **sizes, **HARD[hard]), ulps=1e-4)


@each_route
@each_decay
def test_documents_with_states_and_shared_heads(route, channels):
    packing = {"sequences": (66, 0), "unused": 3, "states": True}
    check(route.run(jg.gated_delta_rule), draw(route.device, route.dtype, channels=channels, heads=2, **packing))


@each_route
def test_no_state_leaks_between_documents(route):
    a = draw(route.device, route.dtype, sequences=(5, 7), decay=0.0, qk_l2norm=False)
    check(function := route.run(jg.gated_delta_rule), a)
    reset = a.g.index_fill(1, a.cu_seqlens[1].long(), -torch.inf)
    assert_near(function(*a[:3], reset, a.beta)[0], call(naive_delta_rule, a)(*wide(*a[:6]))[0])


@each_route
@each_decay
def test_a_token_at_a_time(route, channels):
    a = draw(route.device, route.dtype, batch=2, length=3, heads=2, channels=channels, states=True)
    step, state, outputs = call(route.run(jg.gated_delta_rule), a), a.initial_state, []
    for token in zip(*(t.split(1, 1) for t in a[:5]), strict=True):
        output, state = step(*token, state)
        outputs.append(output)
    expected = call(naive_delta_rule, a)(*wide(*a[:6]))
    assert_near(torch.cat(outputs, 1), expected[0])
    assert_near(state, expected[1])
    assert state.dtype == torch.promote_types(route.dtype, torch.float32)


@pytest.mark.kernels
def test_few_heads_are_cut_into_segments(monkeypatch, settings):
    patch_kernel_file(
        monkeypatch, "gated_delta_rule/portable/scan.py", LEAST_SEGMENT=1, target=lambda: target.TARGETS["sm86"]
    )
    settings()
    check(strictly(jg.gated_delta_rule), draw(DEVICE, HALF, length=200, decay=0.002, states=True))


@pytest.mark.gpu
@each_decay
@pytest.mark.parametrize("hard", HARD)
def test_kernels_on_hard_values(hard, channels):
    sizes = {"length": 300, "heads": 4, "key_heads": 2, "dim": 128, "value_dim": 128, "states": True}
    ulps = 4 if channels and hard == "parallel keys" else 2  # there the reference in bfloat16 is off by 3
    check(strictly(jg.gated_delta_rule), draw("cuda", HALF, channels=channels, **sizes, **HARD[hard]), ulps)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "decay"), [(False, 0.0), (True, 0.001)])
def test_32k_tokens(channels, decay):
    sizes = {"length": 32768, "heads": 2, "dim": 128, "value_dim": 128, "states": True}
    a = draw("cuda", HALF, channels=channels, decay=decay, **sizes)
    leaves = [t.requires_grad_() for t in a[:6]]
    results, exact = call(strictly(jg.gated_delta_rule), a)(*leaves), wide(*leaves)
    with torch.no_grad():
        for value, truth in zip(results, call(naive_delta_rule, a)(*(t.cpu() for t in exact)), strict=True):
            assert_near(value.cpu(), truth, dtype=HALF)
    # The recurrence's own graph would be too large, so the chunks in float64 stand in for its gradients.
    assert_same_function(*(call(f, a) for f in (strictly(jg.gated_delta_rule), jg.gated_delta_rule)), *leaves)


def test_the_fallback_keeps_float32_inside_and_follows_autocast():
    a = draw("cpu", torch.float32, length=70, states=True)
    with torch.autocast("cpu", torch.bfloat16):
        output, state = call(jg.gated_delta_rule, a)(*a[:6])
    truths = call(naive_delta_rule, a)(*wide(*(t.bfloat16() for t in a[:3]), *a[3:6]))
    assert (output.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert_near(output, truths[0], 0.5)
    assert_near(state, truths[1])


@pytest.mark.parametrize(("batch", "length"), [(2, 0), (0, 5)])
def test_empty_input_keeps_the_state(batch, length):
    a = draw("cpu", torch.float32, batch=batch, length=length, states=True)
    output, state = call(jg.gated_delta_rule, a)(*a[:6])
    assert output.shape == a.v.shape and torch.equal(state, a.initial_state)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": torch.ones(3, 2, 8)}, ValueError, r"q must be \[B, S, H, K\]"),
        ({"q": None}, TypeError, "q must be a tensor"),
        ({"k": torch.ones(1, 3, 1, 8)}, ValueError, "k has shape"),
        ({"v": torch.ones(1, 4, 4, 5)}, ValueError, "v must be"),
        ({"v": torch.ones(1, 3, 3, 5)}, ValueError, "no multiple"),
        ({"v": torch.ones(1, 3, 4, 5).half()}, TypeError, "v is torch.float16"),
        ({"g": torch.ones(1, 3, 2)}, ValueError, "g must be"),
        ({"g": torch.ones(1, 3, 4, 5)}, ValueError, "g must be"),
        ({"beta": 0.5}, TypeError, "beta must be a tensor"),
        ({"beta": torch.ones(1, 3, 4, 1)}, ValueError, "beta must be"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"initial_state": torch.ones(1, 4, 5, 8)}, ValueError, r"initial_state must be .* \[1, 4, 8, 5\]"),
        ({"cu_seqlens": torch.tensor([0, 2, 1])}, RuntimeError, "cu_seqlens must rise"),
    ],
)
def test_invalid_input_names_the_argument(changes, error, words):
    shapes = {"q": (2, 8), "k": (2, 8), "v": (4, 5), "g": (4,), "beta": (4,)}
    with pytest.raises(error, match=words):
        jg.gated_delta_rule(**{name: torch.ones(1, 3, *shape) for name, shape in shapes.items()} | changes)
