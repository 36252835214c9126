"""`lora_linear`: its values, what it launches and what it keeps."""

import functools
import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from counting import Launches, kept_bytes
from support import DEVICE, HALF, assert_near, assert_same_function, leaf, weight
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import justgoal_kernels as jg
from justgoal_kernels.ops.lora import gemms
from justgoal_kernels.ops.lora.node import project
from justgoal_kernels.ops.lora.operands import Adapter, Projection

WHERE = DEVICE or "cpu"


def operands(rank=8, dtype=torch.bfloat16, adapters=torch.float32, leading=(3, 11), depth=40, width=56):
    """x, a frozen weight, A and B."""
    x, frozen = leaf(*leading, depth, dtype=dtype, device=WHERE), weight(width, depth, dtype=dtype, device=WHERE)
    factors = (weight(*shape, dtype=adapters, device=WHERE) for shape in ((rank, depth), (width, rank)))
    return x, frozen.detach(), *factors


def small():
    return operands(2, torch.float64, torch.float64, (2, 2), 3, 4)


def ours(x, w, a, b, bias=None):
    return jg.lora_linear(x, w, a, b, scale=0.7, bias=bias)


def naive(x, w, a, b, bias=None):
    return F.linear(x, w + 0.7 * b @ a, bias)


@pytest.mark.parametrize("rank", [1, 4, 13, 16, 256])
@pytest.mark.parametrize(("dtype", "adapters"), [(torch.bfloat16, torch.float32), (HALF, HALF), (torch.float32,) * 2])
def test_values_and_gradients(rank, dtype, adapters):
    assert_same_function(ours, naive, *operands(rank, dtype, adapters), leaf(56, dtype=dtype, device=WHERE), ulps=2)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=5))[1:])
def test_any_operands_may_be_frozen_and_have_second_derivatives(needs):
    inputs = [*small(), leaf(4, dtype=torch.float64, device=WHERE)]
    inputs = [tensor.detach().requires_grad_(need) for tensor, need in zip(inputs, needs, strict=True)]
    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


def test_several_projections_with_stacked_masked_and_missing_adapters():
    x, w, a, b = small()
    keep = torch.rand_like(x) < 0.6
    factors = [torch.randn_like(each).requires_grad_() for each in (a, b) * 4]

    def run(x, *f):
        first = [Adapter(*f[:2], 0.5), Adapter(*f[2:4], 2.0, keep)]
        adapters = (first, [], [Adapter(*f[4:6], 0.5)], [Adapter(*f[6:], 3.0, ~keep)])
        return project(x, [Projection(w, None, each) for each in adapters], (2, 2, 2, 2))

    masked = F.linear(x, w + 0.5 * factors[1] @ factors[0]) + 2 * F.linear(x * keep, factors[3] @ factors[2])
    torch.testing.assert_close(run(x, *factors)[0], masked.view(2, 2, 2, 2).transpose(1, 2))
    assert torch.autograd.gradcheck(run, [x, *factors])
    assert torch.autograd.gradgradcheck(run, [x, *factors], fast_mode=True)
    unused = torch.autograd.grad(run(x, *factors)[2].sum(), factors, allow_unused=True)
    assert [grad is not None for grad in unused] == [False] * 4 + [True] * 2 + [False] * 2


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (1,)])
def test_any_leading_axes(leading):
    assert_same_function(ours, naive, *operands(leading=leading), ulps=2)


def test_strided_operands_an_expanded_gradient_and_a_result_changed_in_place():
    def strided(function, x, w, a, b):
        result = function(x.transpose(0, 1)[..., 1:], w[:, 1:], a.T.contiguous().T[:, 1:], b.T.contiguous().T)
        return result.mul_(2).sum().expand(3)

    inputs = operands(dtype=torch.float32)
    assert_same_function(functools.partial(strided, ours), functools.partial(strided, naive), *inputs, ulps=50)


def test_nothing_is_read_from_unwritten_memory():
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills it with NaN
    try:
        assert_same_function(ours, naive, *operands(), ulps=2)
    finally:
        torch.use_deterministic_algorithms(False)


def test_autocast_decides_the_dtype_in_the_forward_alone():
    inputs = operands(dtype=torch.float32)
    with torch.autocast(WHERE, torch.bfloat16):
        result = ours(*inputs)
    assert result.dtype == torch.bfloat16
    assert_near(result, naive(*inputs), 2)
    loss, truth = ours(*inputs).sum(), torch.autograd.grad(naive(*inputs).sum(), inputs[2])
    with torch.autocast(WHERE, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs[2]), truth, rtol=1e-4, atol=1e-4)


def test_small_float32_adapters_do_not_underflow_beside_float16():
    x, w, a, b = operands(dtype=torch.float16)
    (found,) = torch.autograd.grad(ours(x, w, a, 1e-9 * b).sum(), a)
    assert_near(found, torch.autograd.grad(naive(x.float(), w.float(), a, 1e-9 * b).sum(), a)[0], dtype=torch.float16)


def _saving_gemms(context, op, *args, **kwargs):
    saved = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


_SELECTIVE = functools.partial(create_selective_checkpoint_contexts, _saving_gemms)


@pytest.mark.parametrize("p", [0.3, 1.0])
@pytest.mark.parametrize("options", [None, {"use_reentrant": True}, {}, {"context_fn": _SELECTIVE}])
def test_dropout_is_torchs_and_repeats_under_checkpointing(p, options):
    x, w, a, b = operands(dtype=torch.float32)

    def step(function):
        torch.manual_seed(1)
        x.grad = a.grad = b.grad = None
        result = function(x) if options is None else checkpoint(function, x, **{"use_reentrant": False} | options)
        result.sin().sum().backward()
        return result, x.grad, a.grad, b.grad

    expected = step(lambda x: F.linear(x, w) + 2 * F.dropout(x, p) @ a.T @ b.T)
    found = step(lambda x: jg.lora_linear(x, w, a, b, scale=2, dropout_p=p))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_only_gemms_touch_wide_tensors_and_x_is_the_only_one_kept():
    x, w, a, b = operands(leading=(128,))
    grad = torch.ones(128, 56, dtype=x.dtype, device=WHERE)
    with Launches() as launches:
        torch.autograd.grad(ours(x, w, a, b), (x, a, b), grad)
    assert [each.is_gemm for each in launches.seen if max(each.sizes) >= w.numel()] == [True] * 8
    assert len(launches.seen) == (10 if WHERE == "cuda" else 12)
    narrow = 2 * (128 * 8 + a.numel() + b.numel())
    assert kept_bytes(lambda: ours(x, w, a, b), (w, a, b)) == x.nbytes + narrow
    assert kept_bytes(lambda: ours(x, w, a.detach(), b), (w, a, b)) == narrow


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_are_those_of_the_forwards_adapters(create_graph):
    x, w, a, b = operands()
    first, second = (ours(x, w, a, b).sum() for _ in range(2))
    expected = torch.autograd.grad(first, (x, a, b), create_graph=create_graph)
    with torch.no_grad():
        a.zero_()
        b.zero_()
    torch.testing.assert_close(torch.autograd.grad(second, (x, a, b), create_graph=create_graph), expected)


checkpointed = functools.partial(checkpoint, use_reentrant=False)


@pytest.mark.parametrize(("depth", "repeated"), [(63, 1), (64, 0)])
def test_a_recomputation_stops_before_the_wide_gemms_and_is_given_narrow_hidden_values(depth, repeated):
    loss = checkpointed(ours, *operands(2, depth=depth)).sum()
    with Launches() as launches:
        loss.backward()
    assert sum(each.is_gemm for each in launches.seen) == repeated + 5


def _gradient_inside(layer, x):
    return layer(torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)[0])


def _unrecorded_first(layer, x):
    with torch.no_grad():
        other = layer(x.cos())
    return layer(x * other)


@pytest.mark.parametrize("depth", [8, 64])
@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: checkpointed(lambda x: layer(layer(x).sin()), x),
        lambda layer, x: checkpointed(lambda x: layer(checkpointed(layer, layer(x))), x),
        lambda layer, x: checkpointed(lambda x: layer(layer(x)), x, early_stop=False),
        lambda layer, x: checkpointed(_gradient_inside, layer, x),
        lambda layer, x: checkpointed(_unrecorded_first, layer, x),
    ],
    ids=["twice", "nested", "no early stop", "gradient inside", "unrecorded first"],
)
def test_each_call_in_a_checkpoint_gets_its_own_values_in_every_backward(call, depth):
    (x, w, a, b), found = operands(2, torch.float64, torch.float64, (3,), depth, depth), []
    for function in (ours, naive):
        loss = call(functools.partial(function, w=w / depth, a=a, b=b), x).square().sum()
        first = torch.autograd.grad(loss, (x, a, b), retain_graph=True)
        again = torch.autograd.grad(loss, (x, a, b), create_graph=True)
        found.append([first, again, torch.autograd.grad(sum(each.norm() for each in again), (x, a, b))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_kept_for_a_recomputation_outlives_the_saved_tensors(backward, monkeypatch):
    made, down = [], gemms.down

    def watched(x, stack):
        hidden, a, (b,) = result = down(x, stack)
        made.extend(StorageWeakRef(each.untyped_storage()) for each in (hidden, a, b))
        return result

    monkeypatch.setattr(gemms, "down", watched)
    gc.disable()
    try:
        loss = checkpointed(ours, *operands(2, depth=64)).sum()
        assert [each.expired() for each in made] == [False] * 3
        if backward:
            loss.backward()
        else:
            del loss
        assert [each.expired() for each in made] == [True] * 3
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("adapters", [torch.float32, torch.bfloat16])
def test_the_last_tokens_of_a_long_batch_reach_the_adapters(adapters):
    x, w, a, b = operands(64, adapters=adapters, leading=(15873,), depth=4096, width=4096)
    found = torch.autograd.grad(ours(x, w, a, b)[-1].sum(), (a, b))
    expected = torch.autograd.grad(ours(x[-1], w, a, b).sum(), (a, b))
    for each, alone in zip(found, expected, strict=True):
        assert_near(each, alone.double(), 3, torch.bfloat16)


@pytest.mark.slow
def test_it_compiles_to_one_graph_and_runs_under_vmap_and_inference_mode():
    inputs = operands()
    assert_same_function(torch.compile(ours, fullgraph=True, backend="aot_eager"), naive, *inputs, ulps=2)
    assert_near(torch.vmap(ours, (0, None, None, None))(*inputs), ours(*inputs).double(), 2)
    with torch.inference_mode():
        found = ours(*inputs)
    assert torch.equal(found, ours(*inputs))


def _freed(tensor):
    (copy := tensor.clone()).untyped_storage().resize_(0)
    return copy


@pytest.mark.parametrize(
    ("name", "spoil", "error", "words"),
    [
        ("input", lambda x: x.long(), TypeError, "input must be a floating-point"),
        ("input", lambda x: x.sum(), ValueError, "at least one axis"),
        ("weight", lambda w: w.T, ValueError, r"weight must be \[N, K\] with K = 40"),
        ("weight", _freed, RuntimeError, "weight.*has been freed"),
        ("lora_a", lambda a: None, TypeError, "lora_a must be a tensor"),
        ("lora_a", lambda a: a.to("meta"), ValueError, "lora_a is on meta"),
        ("lora_b", lambda b: b.T, ValueError, r"lora_b must be \[N, R\]"),
        ("lora_b", lambda b: b.double(), TypeError, "lora_a's dtype"),
        ("bias", lambda _: torch.ones(3, device=WHERE), ValueError, r"bias must be \[N\]"),
        ("scale", lambda _: "2", TypeError, "scale must be a number"),
        ("scale", lambda _: torch.ones((), requires_grad=True), TypeError, "scale gets no gradient"),
        ("dropout_p", lambda _: 1.5, ValueError, "dropout_p must be between"),
    ],
)
def test_bad_input_is_named(name, spoil, error, words):
    arguments = dict(zip(("input", "weight", "lora_a", "lora_b"), operands(), strict=True))
    with pytest.raises(error, match=words):
        jg.lora_linear(**arguments | {name: spoil(arguments.get(name))})


def test_a_weight_that_is_freed_before_the_backward_is_not_read():
    x, w, a, b = operands()
    loss = ours(x, w := w.clone(), a, b).sum()
    w.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        loss.backward()


def over_fp8(x, w, a, b, bias):
    return jg.linear(x, w, bias, precision="fp8") + 0.7 * F.linear(F.linear(x, a.to(x.dtype)), b.to(x.dtype))


@pytest.mark.parametrize("form", ["stored", "frozen", "trained"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_base_runs_in_fp8_and_the_adapter_stays_wide(form, checkpointed):
    dtype, tolerance = (torch.bfloat16, 1e-2) if WHERE == "cuda" else (torch.float32, 1e-5)
    x, w, a, b = operands(dtype=dtype, depth=144, width=272)
    bias, grad = leaf(272, dtype=dtype, device=WHERE), torch.randn(3, 11, 272, device=WHERE).to(dtype)
    leaves = [x, a, b, bias, *[w.requires_grad_(form == "trained")] * (form == "trained")]
    w, precision = (jg.quantize_fp8(w), None) if form == "stored" else (w, "fp8")
    function = functools.partial(jg.lora_linear, scale=0.7, bias=bias, precision=precision)
    found = checkpoint(function, x, w, a, b, use_reentrant=False) if checkpointed else function(x, w, a, b)
    assert checkpointed or (type(found.grad_fn).__name__ == "_ProjectionsBackward") == (form != "trained")
    results = [[y, *torch.autograd.grad(y, leaves, grad)] for y in (found, over_fp8(x, w, a, b, bias))]
    for mine, truth in zip(*results, strict=True):
        assert mine.dtype == truth.dtype and (mine - truth).norm() <= tolerance * truth.norm()


def test_an_fp8_weight_is_checked_and_has_no_second_derivative():
    x, w, a, b = operands(depth=32, width=48)
    stored = jg.quantize_fp8(w)
    with pytest.raises(ValueError, match=r"weight\.scale must be"):
        jg.lora_linear(x, stored._replace(scale=stored.scale[0]), a, b)
    with pytest.raises(ValueError, match=r"weight must be \[N, K\] with K = 32"):
        jg.lora_linear(x, stored.mT, a, b)
    with pytest.raises(TypeError, match="weight must be a wide floating-point tensor or an Fp8Weight"):
        jg.lora_linear(x, stored.data, a, b, precision="fp8")
    with pytest.raises(ValueError, match="precision must be None or 'fp8'"):
        jg.lora_linear(x, w, a, b, precision="int8")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(jg.lora_linear(x, stored, a, b).sum(), x, create_graph=True)
    assert jg.lora_linear(x[:0], stored, a, b).shape == (0, 11, 48)
