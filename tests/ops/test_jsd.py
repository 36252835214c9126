"""`linear_jsd` against its definition in float64."""

import functools

import pytest
import torch
from support import DEVICE, assert_near, assert_same_function, each_route, leaf, naive_jsd, weight, wide
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import justgoal_kernels as jg
from justgoal_kernels.ops.losses import head, scored
from justgoal_kernels.runtime.dispatch.modes import observed

CLASSES = 523


@pytest.fixture(autouse=True)
def kernels_only_where_marked(request, settings):
    """The interpreter is slow, and has no right bfloat16 arithmetic."""
    settings(JG_DISABLE=int(not any(map(request.node.get_closest_marker, ("kernels", "gpu")))))


@pytest.fixture
def small_blocks(monkeypatch):
    """Several blocks of tokens, with a shorter last one."""
    monkeypatch.setattr(head, "BLOCK_BYTES", 5 * CLASSES * 8)


def operands(device="cpu", dtype=torch.float64, tokens=(2, 11), hidden=(16, 24), classes=CLASSES):
    place = {"device": device, "dtype": dtype}
    return [each for size in hidden for each in (leaf(*tokens, size, **place), weight(classes, size, **place))]


def some_tokens(x):
    return (torch.arange(x.shape[:-1].numel(), device=x.device) % 3 != 1).view(x.shape[:-1])


def assert_right(function, tensors, ulps=1.5, **options):
    """`function` takes the four operands and the options."""
    teacher = [each.detach() for each in tensors[2:]]
    assert_same_function(
        lambda x, w: function(x, w, *teacher, **options),
        lambda x, w: naive_jsd(x, w, *wide(*teacher), **options),
        *tensors[:2],
        ulps=ulps,
    )


@each_route
@pytest.mark.parametrize(("beta", "reduction"), [(0, "mean"), (0.3, "none"), (0.5, "mean"), (1, "sum")])
def test_the_loss_and_gradients_are_the_definitions(route, beta, reduction, small_blocks):
    tensors = operands(*route)
    mask = None if beta == 0.5 else some_tokens(tensors[0])
    assert_right(route.run(jg.linear_jsd), tensors, beta=beta, temperature=0.7, mask=mask, reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [0, 1])
def test_either_of_the_students_operands_may_be_frozen(frozen, reduction, small_blocks):
    tensors = operands(dtype=torch.bfloat16)
    tensors[frozen].requires_grad_(False)
    assert_right(jg.linear_jsd, tensors, reduction=reduction)


def test_the_teacher_gets_no_gradient_and_may_have_another_dtype():
    x, w, *teacher = operands(dtype=torch.float32)
    teacher = [each.detach().bfloat16().requires_grad_() for each in teacher]
    (loss := jg.linear_jsd(x, w, *teacher)).backward()
    assert x.grad.any() and all(each.grad is None for each in teacher)
    assert_near(loss, naive_jsd(*wide(x, w, *teacher)), dtype=torch.bfloat16)


@pytest.mark.parametrize(("skip_ignored", "rows"), [(True, 15), (False, 22)])
def test_ignored_tokens_get_no_logits_and_what_they_hold_is_not_read(skip_ignored, rows):
    def poisoned(x, w, teacher_x, teacher_w, mask):
        x, teacher_x = (each + torch.where(mask, 0, torch.nan)[..., None] for each in (x, teacher_x))
        return jg.linear_jsd(x, w, teacher_x, teacher_w, mask=mask.long(), skip_ignored=skip_ignored)

    tensors, seen = operands(), []
    with observed(lambda op, args: seen.append(len(args.input))):
        assert_right(poisoned, tensors, mask=some_tokens(tensors[0]))
    assert seen == [rows]


@pytest.mark.parametrize("tokens", [0, 4])
def test_with_no_token_the_mean_is_nan_and_the_gradients_are_zero(tokens):
    tensors = operands(tokens=(tokens,))
    loss = jg.linear_jsd(*tensors, mask=torch.zeros(tokens, dtype=torch.bool) if tokens else None)
    assert loss.isnan() and not any(grad.any() for grad in torch.autograd.grad(loss, tensors[:2]))


@pytest.mark.parametrize("beta", [0, 1e-4, 0.5, 1])
def test_a_student_near_its_teacher_keeps_the_digits_of_its_loss(beta):
    x, w, *_ = operands(dtype=torch.float32)
    assert jg.linear_jsd(x, w, x, w, beta=beta, reduction="none").abs().max() < 2e-6
    assert_right(jg.linear_jsd, [x, w, x + 0.1 * torch.randn_like(x), w], ulps=500, beta=beta)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_probabilities_that_underflow_do_no_harm(beta):
    x, w, *_ = operands(dtype=torch.float32)
    tensors = [x, w, x + torch.randn_like(x), w]
    assert_right(jg.linear_jsd, tensors, ulps=200, beta=beta, temperature=0.05)  # logits of up to 100


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.kernels
def test_float16_keeps_small_gradients_and_takes_a_large_loss_scale(reduction):
    x, w, *teacher = operands(DEVICE, torch.float16, tokens=(3,), classes=100_000)
    with jg.strict():
        found = torch.autograd.grad(2.0**17 * jg.linear_jsd(x, w, *teacher, reduction=reduction).sum(), (x, w))
    exact = wide(x, w, *teacher)
    truths = torch.autograd.grad(2.0**17 * naive_jsd(*exact, reduction="sum"), exact[:2])
    for value, truth in zip(found, truths, strict=True):
        assert_near(value, truth)


def test_autocast_chooses_the_dtype_of_the_gemms():
    tensors, seen = operands(dtype=torch.float32), []
    with torch.autocast("cpu", torch.bfloat16), observed(lambda op, args: seen.append(args.input.dtype)):
        (loss := jg.linear_jsd(*tensors, reduction="none")).sum().backward()
    assert set(seen) == {torch.bfloat16} and loss.dtype == tensors[1].grad.dtype == torch.float32
    (truth,) = torch.autograd.grad(naive_jsd(*tensors, reduction="sum"), tensors[1])
    assert_near(tensors[1].grad, truth, dtype=torch.bfloat16)


def test_second_derivatives_and_torch_func():
    x, w, *teacher = operands(tokens=(3,), hidden=(2, 3), classes=5)

    def loss(x, w):
        return jg.linear_jsd(x, w, *teacher, beta=0.2, mask=some_tokens(x))

    assert torch.autograd.gradcheck(loss, (x, w), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, (x, w))
    assert_near(torch.func.grad(loss)(x, w), torch.autograd.grad(loss(x, w), x)[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_and_checkpointed_calls(reduction):
    compiled = torch.compile(jg.linear_jsd, fullgraph=True, backend="aot_eager")
    for function in (compiled, functools.partial(checkpoint, jg.linear_jsd, use_reentrant=False)):
        tensors = operands(dtype=torch.bfloat16)
        assert_right(function, tensors, mask=some_tokens(tensors[0]), reduction=reduction)


def test_a_graph_that_was_traced_without_gradients_can_be_differentiated():
    tensors = operands()
    graph = make_fx(lambda *given: jg.linear_jsd(*given))(*[each.detach() for each in tensors])
    assert_right(graph, tensors)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"beta": 1.5}, ValueError, "beta must lie in"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
        ({"teacher_input": None}, TypeError, "teacher_input must be a tensor"),
        ({"teacher_input": torch.ones(4, 6)}, ValueError, "teacher_input must be input's tokens"),
        ({"teacher_weight": torch.ones(9, 6)}, ValueError, "teacher_weight must be .the student's V"),
        ({"linear_weight": torch.ones(7, 6)}, ValueError, r"linear_weight must be \[V, H\]"),
        ({"linear_weight": torch.ones(7, 2).double()}, TypeError, "linear_weight is torch.float64"),
        ({"mask": torch.ones(3)}, TypeError, "mask must hold booleans or integers"),
        ({"mask": torch.ones(4).bool()}, ValueError, "mask must be shaped as"),
        ({"mask": torch.ones(3, device="meta").bool()}, ValueError, "mask is on meta"),
    ],
)
def test_bad_input_is_named(change, error, words):
    shapes = {"input": (3, 2), "linear_weight": (7, 2), "teacher_input": (3, 6), "teacher_weight": (7, 6)}
    with pytest.raises(error, match=words):
        jg.linear_jsd(**{name: torch.ones(shape) for name, shape in shapes.items()} | change)


@pytest.mark.gpu
@pytest.mark.parametrize(("beta", "reduction"), [(0, "sum"), (0.5, "mean"), (0.9, "none"), (1, "mean")])
def test_a_real_vocabulary_in_bfloat16(beta, reduction, monkeypatch):
    monkeypatch.setattr(scored, "LEAST_WORK", 0)
    tensors = operands("cuda", torch.bfloat16, (2, 700), (128, 256), 151_936)
    with jg.strict():
        assert_right(
            jg.linear_jsd, tensors, beta=beta, temperature=2.0, mask=some_tokens(tensors[0]), reduction=reduction
        )


@pytest.mark.gpu
def test_a_step_never_waits_and_takes_about_half_of_one_models_logits():
    tensors = operands("cuda", torch.bfloat16, (8192,), (1024, 2560), 151_936)
    torch.autograd.grad(jg.linear_jsd(*tensors), tensors[:2])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.autograd.grad(jg.linear_jsd(*tensors), tensors[:2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 0.6 * 8192 * 151_936 * 2
