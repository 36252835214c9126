"""`jg.override`: torch's calls reach our kernels by every way in, and all else stays as torch has it."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, ROOT, assert_near, leaf, python, wide
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import justgoal_kernels as jg
from justgoal_kernels.integrations.aten import REPLACEMENTS
from justgoal_kernels.integrations.override import override
from justgoal_kernels.runtime.dispatch.modes import observed

sdpa = F.scaled_dot_product_attention
kernels = pytest.mark.kernels


def norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight)


def labels():
    return torch.tensor([3, -100, 511], device=DEVICE)


CALLS = {
    "rms_norm": (norm, lambda: (leaf(3, 64), leaf(64))),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (64,), w, b), lambda: (leaf(3, 64), leaf(64), leaf(64))),
    "cross_entropy": (lambda x: F.cross_entropy(x, labels()), lambda: (leaf(3, 512),)),
    "attention": (
        lambda q, k, v: sdpa(q, k, v, enable_gqa=True),
        lambda: (leaf(1, 2, 9, 16), leaf(1, 1, 9, 16), leaf(1, 1, 9, 16)),
    ),
}
each_op = pytest.mark.parametrize("name", CALLS)


@contextlib.contextmanager
def reached():
    """The names of the ops whose kernels run."""
    names = []
    with observed(lambda op, args: names.append(op.name)):
        yield names


def tables():
    return [torch._C._dispatch_dump_table(f"aten::{each.aten}") for each in REPLACEMENTS.values()]


def with_gradients(function, inputs):
    output = function(*inputs)
    grad = (torch.arange(output.numel(), device=DEVICE) % 5 - 1.5).view(output.shape)
    return output, *torch.autograd.grad(output, inputs, grad.to(output.dtype))


def assert_right(values, function, inputs):
    for value, truth in zip(values, with_gradients(function, wide(*inputs)), strict=False):
        assert_near(value, truth, 2, HALF)


def test_it_nests_and_is_reversible_in_any_order():
    before, tag = tables(), torch.compiler.config.cache_key_tag
    outer = override("rms_norm", F.cross_entropy)
    some = tables()
    assert [a != b for a, b in zip(before, some, strict=True)] == [True, False, True, False]
    with override():
        assert all(a != b for a, b in zip(before, tables(), strict=True))
    assert tables() == some
    inner = override(jg.rms_norm, "cross_entropy", "rms_norm")
    outer.remove()
    outer.remove()
    assert tables() == some
    with pytest.raises(KeyError), inner:
        raise KeyError
    assert (tables(), torch.compiler.config.cache_key_tag) == (before, tag)
    with pytest.raises(RuntimeError, match="has been removed"), inner:
        pass


def test_every_thread_compiles_under_a_tag_that_keeps_the_users():
    with torch.compiler.config.patch(cache_key_tag="mine"), ThreadPoolExecutor(1) as pool:
        with override("rms_norm"):
            tag = pool.submit(lambda: torch.compiler.config.cache_key_tag).result()
        assert tag.startswith("mine") and "rms_norm" in tag and torch.compiler.config.cache_key_tag == "mine"


def test_a_wrong_name_or_setting_changes_nothing(settings):
    before = tables()
    with pytest.raises(ValueError, match="cannot override 'swiglu'; the ops are rms_norm, layer_norm"):
        override("rms_norm", jg.swiglu)
    settings(JG_DISABLE="nothing")
    with pytest.raises(ValueError, match="JG_DISABLE"):
        override()
    assert tables() == before


@kernels
@each_op
def test_training_and_inference_reach_the_kernels(name):
    function, inputs = CALLS[name][0], CALLS[name][1]()
    with override(name), jg.strict(), reached() as names:
        values = with_gradients(function, inputs)
        with torch.inference_mode():
            assert torch.equal(function(*(tensor.clone() for tensor in inputs)), values[0])
    assert names == [name, name] and values[0].dtype == HALF
    with reached() as names:
        assert_right(values, function, inputs)
        function(*inputs)
    assert names == []


@kernels
def test_modules_and_options_arrive():
    x, logits, weight = leaf(3, 4, 16), leaf(2, 2, 512), leaf(512).detach().abs()
    target = torch.tensor([[1, 7], [9, 2]], device=DEVICE)
    loss = torch.nn.CrossEntropyLoss(weight, ignore_index=7, reduction="none", label_smoothing=0.1)
    for module, inputs in (
        (torch.nn.RMSNorm((4, 16), 0.5), (x,)),
        (torch.nn.RMSNorm(16, elementwise_affine=False), (x * 1e-3,)),
        (torch.nn.LayerNorm((4, 16), 0.5), (x,)),
        (loss, (logits.transpose(1, 2), target)),
    ):
        with override(), jg.strict(), reached() as names:
            value = module.to(DEVICE, HALF)(*inputs)
        assert len(names) == 1 and value.dtype == HALF
        assert_near(value, module.float()(inputs[0].float(), *inputs[1:]))
    q, k, v = CALLS["attention"][1]()
    options = {"is_causal": True, "scale": 0.1, "enable_gqa": True}
    with override(), jg.strict():
        value = sdpa(q[:, :, :5], k, v, **options)
    assert_near(value, sdpa(*wide(q[:, :, :5], k, v), **options))


@kernels
@each_op
def test_autocast_gives_torchs_dtypes(name):
    function, (first, *rest) = CALLS[name][0], CALLS[name][1]()
    inputs = [first, *(tensor.detach().float().requires_grad_() for tensor in rest)]
    with torch.autocast(DEVICE, HALF), reached() as names:
        own = with_gradients(function, inputs)
        with override():
            values = with_gradients(function, inputs)
    assert [value.dtype for value in values] == [each.dtype for each in own]
    assert_right(values, function, inputs)
    assert names == [name] or (name, DEVICE) == ("layer_norm", "cpu")  # there, autocast leaves the dtypes mixed


def in_math(*tensors):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*tensors, enable_gqa=True)


@kernels
def test_uncovered_calls_get_torchs_own_bits():
    x, logits, (q, k, v) = leaf(3, 64), leaf(3, 512), CALLS["attention"][1]()
    mask = leaf(9, 9)
    for call, reason in (
        (lambda: norm(x.double()), "float64"),
        (lambda: norm(leaf(1, 16400)), "wider"),
        (lambda: F.cross_entropy(logits, logits.detach().softmax(-1)), "probabilities"),
        (lambda: F.cross_entropy(leaf(1, 512, 3), labels()[None]), "not adjacent"),
        (lambda: sdpa(q, q, q, mask), "gradient of attn_mask"),
        (lambda: sdpa(*[q.float()] * 3, dropout_p=0.5), "float32"),
        (lambda: sdpa(q[0], q[0], q[0]), r"\[B, H, S, D\]"),
        (lambda: in_math(q, k, v), "sdpa_kernel"),
        (lambda: torch.func.jvp(norm, (x,), (x * x,))[1], "torch.func"),
        (lambda: torch.func.grad(lambda x: norm(x)[0, 0])(x), "torch.func"),
    ):
        torch.manual_seed(0)
        own = call()
        with override(), reached() as names:
            torch.manual_seed(0)
            assert torch.equal(call(), own) and names == []
            with jg.strict(), pytest.raises(jg.FallbackError, match=reason):
                call()
    with override(), jg.strict():
        assert norm(x[:0]).shape == (0, 64)


@kernels
def test_a_class_that_torch_wins_stays_with_torch():
    q = leaf(1, 1, 8, 128)
    if jg.explain(jg.attention, q, q, q, is_causal=True).forward:
        pytest.skip("our kernel is the faster one on this card")
    own = sdpa(q, q, q, is_causal=True)
    with override(), reached() as names:
        assert torch.equal(sdpa(q, q, q, is_causal=True), own) and names == []


@kernels
def test_errors_are_torchs_own():
    x, logits, (q, k, _) = leaf(3, 64), leaf(3, 512), CALLS["attention"][1]()
    four = torch.cat([q, q], 1)
    for call in (
        lambda: F.rms_norm(x, (63,)),
        lambda: F.rms_norm(x, (64,), leaf(1, 64)),
        lambda: F.layer_norm(x, (3, 64), leaf(192)),
        lambda: F.layer_norm(x, ()),
        lambda: F.layer_norm(x.float(), (64,), leaf(64)),
        lambda: F.cross_entropy(logits, labels().int()),
        lambda: F.cross_entropy(logits, labels()[:2]),
        lambda: F.cross_entropy(logits, labels(), torch.ones(512, device=DEVICE)),
        lambda: F.cross_entropy(logits, labels(), leaf(512)),
        lambda: F.cross_entropy(logits, labels(), label_smoothing=1.5),
        lambda: sdpa(four, q, q),
        lambda: sdpa(q, k.float(), k),
        # Beside cuDNN, repeating this call has crashed inside torch 2.11's own kernel.
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])(lambda: sdpa(q, q[..., :8], q)),
    ):
        with pytest.raises((RuntimeError, ValueError)) as own:
            call()
        with override(), jg.strict(), pytest.raises(own.type) as ours:
            call()
        assert (ours.type, str(ours.value)) == (own.type, str(own.value))


@kernels
def test_our_own_fallback_ends_in_torch(settings):
    x = leaf(3, 64)
    own = norm(x), sdpa(*[x[None, None]] * 3, is_causal=True)
    settings(JG_DISABLE=1)
    with override(), reached() as names:
        assert all(map(torch.equal, (jg.rms_norm(x), jg.attention(*[x[None, None]] * 3, is_causal=True)), own))
    assert names == ["rms_norm", "attention"]


@kernels
def test_a_gradient_penalty_checkpointing_and_another_thread():
    def penalty(x, weight, bias):
        output = checkpoint(F.layer_norm, x, (64,), weight, bias, use_reentrant=False)
        (grad,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, weight, bias))

    def work():
        with jg.strict(), reached() as names:
            return penalty(*inputs), names

    inputs = [leaf(*shape, dtype=torch.float32) for shape in ((3, 64), (64,), (64,))]
    with override(), ThreadPoolExecutor(1) as pool:
        values, names = pool.submit(work).result()
    assert "layer_norm" in names
    for value, truth in zip(values, penalty(*wide(*inputs)), strict=True):
        assert_near(value, truth, 10)


@contextlib.contextmanager
def library_ops():
    """The names of our `torch.library` ops that a compiled graph runs."""
    names = set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names.update(event.name.removeprefix("justgoal::") for event in profile.events() if "justgoal::" in event.name)


def everything(x, weight, logits, target, q, k):
    normed = F.layer_norm(norm(x, weight), (64,), weight)
    return normed, F.cross_entropy(logits, target), sdpa(q, k, k, enable_gqa=True)


def operands():
    return leaf(3, 64), leaf(64), leaf(3, 512), labels(), leaf(1, 2, 9, 16), leaf(1, 1, 9, 16)


@kernels
@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_graph_runs_the_kernels(training):
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled, inputs = torch.compile(everything, fullgraph=True, backend=backend, dynamic=training), operands()
    with torch.inference_mode(not training), override():
        compiled(*inputs)
        with library_ops() as names:
            values = compiled(*inputs)
            if training:
                torch.autograd.backward(values, [torch.ones_like(value) for value in values])
    assert names == {f"{name}_{spec}" for name in CALLS for spec in ("forward", "backward")[: 1 + training]}
    for value, truth in zip(values, everything(*(t.double() if t.requires_grad else t for t in inputs)), strict=True):
        assert_near(value, truth, 2)


@kernels
def test_inductors_caches_follow_the_override():
    """One function is compiled before, during and after. A stale cache of any kind would give the wrong graph."""
    function, inputs = CALLS["attention"][0], [tensor.detach() for tensor in CALLS["attention"][1]()]
    # Attention leaves Inductor no code to build, and this option spares it probing the C++ compiler.
    compiled, graphs = torch.compile(function, fullgraph=True, options={"cpp.vec_isa_ok": False}), []

    def run():
        compiled(*inputs)
        with library_ops() as names:
            output = compiled(*inputs)
        assert_near(output, function(*wide(*inputs)))
        graphs.append(names)

    run()
    with override():
        run()
        with torch.inference_mode():
            run()
    run()
    assert graphs == [set(), {"attention_forward"}, {"attention_forward"}, set()]


@kernels
def test_dynamo_does_not_compile_the_override_itself():
    graphs, x = [], leaf(3, 64)
    skipped = torch.compiler.disable(lambda x: torch.rms_norm(x, (64,)), recursive=False)
    with override(), reached() as names:
        torch.compile(lambda x: skipped(x), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert (names, graphs) == (["rms_norm"], [])


@kernels
def test_an_exported_program_holds_only_torchs_ops():
    module, x = torch.nn.RMSNorm(64).to(DEVICE, HALF), leaf(3, 64)
    with override():
        program = torch.export.export(module, (x,))
    assert "justgoal" not in str(program.graph)
    assert torch.equal(program.module()(x), module(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "cross_entropy", "scaled_dot_product_attention"])
def test_torchs_own_samples_and_error_inputs(name):
    counts = json.loads(python(ROOT / "tests/opinfo.py", name).stdout.splitlines()[-1])
    print(counts)
    assert counts[name]["kernels when strict"] > 0
