"""What another library puts in a patched model's path, before or after the patch, runs; and the report says so."""

import copy
import functools
import sys

import auto_models
import pytest
import torch
import torch.nn.functional as F
from families import assert_same_step, batch, build, ops_of, step, transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch import dispatcher
from justgoal_kernels.runtime.dispatch.modes import observed

REGISTRY = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
LLAMA = sys.modules[transformers.LlamaModel.__module__]


class _Doubled(torch.autograd.Function):
    """As a collective may, it changes the gradient alone."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def wrapped(function, calls):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(args)
        result = function(*args, **kwargs)
        return (_Doubled.apply(result[0]), *result[1:]) if isinstance(result, tuple) else _Doubled.apply(result)

    return wrapper


# Where a library puts its function, and the part of the report that it affects.
PLACES = {
    "registered sdpa": (REGISTRY._global_mapping, "sdpa", "attention"),
    "local sdpa": (REGISTRY, "sdpa", "attention"),
    "torch's sdpa": (F, "scaled_dot_product_attention", "attention"),
    "eager": (LLAMA, "eager_attention_forward", "attention"),
    "rotary": (LLAMA, "rotate_half", "rotary"),
    "linear": (F, "linear", "linears"),
    "linear's forward": (nn.Linear, "forward", "head"),
    "silu": (F, "silu", "mlp"),
    "rsqrt": (torch, "rsqrt", "norms"),
    "norm's forward": (LLAMA.LlamaRMSNorm, "forward", "norms"),
    "cross_entropy": (F, "cross_entropy", "loss"),
    "transformers' cross_entropy": (transformers.loss.loss_utils, "fixed_cross_entropy", "loss"),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("place", PLACES)
def test_a_replaced_function_runs(place, when, monkeypatch):
    (owner, name, part), calls = PLACES[place], []
    patched = copy.deepcopy(model := build("llama", "eager" if place == "eager" else "sdpa", num_hidden_layers=1))
    report = jg.patch(patched) if when == "after" else None
    if hasattr(owner, "keys"):
        monkeypatch.setitem(getattr(owner, "_local_mapping", owner), name, wrapped(owner[name], calls))
    else:
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name), calls))
    report = report or jg.patch(patched)
    counts, results = [], []
    for each in (patched, model):
        calls.clear()
        results.append(step(each, batch("packed")))
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0
    assert_same_step(*results)
    listed = report.bypassed if when == "after" else report.left
    assert any(entry.what in (part, "head") and "another library" in entry.reason for entry in listed), report


@pytest.mark.parametrize("when", ["before", "after"])
def test_eager_attention_never_calls_a_replaced_sdpa_and_no_verdict_outlasts_it(when, monkeypatch):
    dispatcher.reload()  # which forgets earlier verdicts
    model = build("llama", "eager", num_hidden_layers=1)
    patched, later = copy.deepcopy(model), copy.deepcopy(model)
    report, calls = jg.patch(patched) if when == "after" else None, []
    with monkeypatch.context() as context:
        context.setattr(F, "scaled_dot_product_attention", wrapped(F.scaled_dot_product_attention, calls))
        report = report or jg.patch(patched)
        assert_same_step(step(patched, batch("packed")), step(model, batch("packed")))
        assert not calls and "has replaced scaled_dot_product_attention" in str(report)
    assert "attention" in jg.patch(later).swapped


def test_a_refusal_does_not_outlast_the_replaced_function_that_only_our_op_calls(monkeypatch):
    dispatcher.reload()
    with monkeypatch.context() as context:
        context.setattr(F, "rms_norm", wrapped(F.rms_norm, []))
        assert "rms_norm" not in jg.patch(build("llama")).swapped
    assert "rms_norm" in jg.patch(build("llama")).swapped


def test_the_fast_path_returns_with_torchs_function(monkeypatch):
    report = jg.patch(model := build("llama", "sdpa"))
    with monkeypatch.context() as context:
        context.setattr(F, "scaled_dot_product_attention", wrapped(F.scaled_dot_product_attention, []))
        assert "attention" not in ops_of(model, batch())
    assert "attention" in ops_of(model, batch()) and not report.bypassed


def test_another_librarys_attention_gets_an_ordinary_mask(monkeypatch):
    jg.patch(model := build("mistral", "sdpa"))
    monkeypatch.setitem(REGISTRY._local_mapping, "sdpa", wrapped(REGISTRY["sdpa"], calls := []))
    model(**batch("left"))
    assert [type(args[4]) for args in calls] == [torch.Tensor] * 2


class Intercepting(TorchFunctionMode):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return self.change(result) if func in (F.scaled_dot_product_attention, F.silu, torch.rsqrt) else result


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_torch_function_mode_sees_the_models_calls(checkpointed):
    jg.patch(patched := copy.deepcopy(model := build("llama", "sdpa")))
    for each in (patched, model) if checkpointed else ():
        each.gradient_checkpointing_enable()
    with Intercepting(_Doubled.apply):
        assert_same_step(step(patched, batch()), step(model, batch()))
    assert "attention" in ops_of(patched, batch())


@pytest.mark.parametrize("cls", ["LlamaRMSNorm", "LlamaMLP", "LlamaAttention", "LlamaDecoderLayer"])
def test_a_classs_new_forward_runs_in_old_and_newly_patched_models(cls, monkeypatch):
    model, forward = build("llama"), getattr(LLAMA, cls).forward
    report = jg.patch(old := copy.deepcopy(model))

    def replacement(self, *args, **kwargs):
        result = forward(self, *args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    monkeypatch.setattr(getattr(LLAMA, cls), "forward", replacement)
    jg.patch(new := copy.deepcopy(model))
    for each in (old, new):
        assert_same_step(step(each, batch()), step(model, batch()))
    assert cls in {entry.cls for entry in report.bypassed}


def test_hooks_see_the_mask_and_the_attention_weights():
    jg.patch(patched := copy.deepcopy(model := build("mistral")))
    seen = []

    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][:, :, 13:, 12] = torch.finfo(torch.float32).min
        seen.append(kwargs["attention_mask"].clone())

    for each in (patched, model):
        each.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        each.model.layers[1].self_attn.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    assert_same_step(step(patched, batch("right")), step(model, batch("right")))
    torch.testing.assert_close(seen[:2], seen[2:])


def test_global_backward_hooks_fire_for_every_module():
    jg.patch(patched := copy.deepcopy(model := build("llama", num_hidden_layers=1)))
    fired = []
    with nn.modules.module.register_module_full_backward_hook(lambda module, *_: fired.append(type(module).__name__)):
        for each in (patched, model):
            each.model.layers[0].mlp(torch.randn(2, 64, requires_grad=True)).sum().backward()
    nn.modules.module._global_is_full_backward_hook = None
    assert len(fired) == 10 and sorted(fired[:5]) == sorted(fired[5:])


def test_accelerates_hooks_still_run_and_reach_our_ops():
    hooks = pytest.importorskip("accelerate.hooks")

    class Scaling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 1.1 * output if isinstance(output, torch.Tensor) and output.is_floating_point() else output

    patched = copy.deepcopy(model := build("llama"))
    for module in (*patched.model.layers.modules(), *model.model.layers.modules()):
        hooks.add_hook_to_module(module, Scaling())
    jg.patch(patched)
    assert {"attention", "rms_norm", "rope"} <= set(ops_of(patched, batch()))
    assert_same_step(step(patched, batch("left")), step(model, batch("left")))
    jg.unpatch(patched)
    assert not ops_of(patched, batch())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_unknown_argument_sends_the_call_to_the_models_attention(attention):
    report = jg.patch(model := build("llama", attention))
    assert "attention" not in ops_of(model, batch() | {"block_indices": torch.zeros(1)})
    assert all("block_indices" in entry.reason for entry in report.bypassed) and len(report.bypassed) == 2
    assert "attention" in ops_of(model, batch() | {"block_indices": None}) and not report.bypassed


def test_attention_dropout_is_drawn_by_the_models_own_function_and_reported():
    report = jg.patch(patched := copy.deepcopy(model := build("llama", attention_dropout=0.5)))
    results = []
    for each in (patched, model):
        torch.manual_seed(0)
        results.append(step(each, batch("right")))
    assert_same_step(*results)
    assert ["dropout" in entry.reason for entry in report.bypassed] == [True] * 2


def test_attention_by_name_refuses_an_argument_that_it_would_drop():
    with pytest.raises(ValueError, match="given block_indices"):
        build("llama", jg.register_attention())(**batch(), block_indices=torch.zeros(1))


@pytest.mark.parametrize("by_name", [False, True])
def test_an_image_in_a_packed_row_sees_itself(by_name):
    patched = copy.deepcopy(model := auto_models.build("gemma3", vision=True))
    patched.set_attn_implementation(jg.register_attention()) if by_name else jg.patch(patched)
    inputs = auto_models.batch_for(model, "packed")
    assert "attention" in ops_of(patched, inputs)
    torch.testing.assert_close(patched(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("layout", ["left", "right", "holes"])
def test_padding_that_is_scored_or_unlabelled_gets_sdpas_values(family, layout):
    jg.patch(patched := copy.deepcopy(model := build(family, "sdpa")))
    inputs, masks = batch(layout), []
    inputs["labels"] = inputs["input_ids"]
    with observed(lambda op, args: op.name == "attention" and masks.append(args.attn_mask)):
        assert_same_step(step(patched, inputs), step(model, inputs))
    assert len(masks) == 2 and all(mask is None or mask.shape[2] == 1 for mask in masks)
    del inputs["labels"]
    torch.testing.assert_close(patched(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)


def test_shifted_labels_may_score_the_padding_too():
    jg.patch(patched := copy.deepcopy(model := build("llama", "sdpa")))
    inputs = batch("right") | {"shift_labels": batch()["input_ids"]}
    assert_same_step(step(patched, inputs), step(model, inputs))


def test_the_report_drops_the_linears_that_have_a_variant_of_lora():
    peft = pytest.importorskip("peft")
    report = jg.patch(model := build("llama"))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", use_dora=True))
    assert "linears" not in report.swapped and {"rope", "glu", "attention"} <= set(report.swapped)
    assert "Bypassed since:\n  linears" in str(report) and "q_proj: its adapter is a variant" in str(report)
    adapted.merge_and_unload()
    assert len(report.swapped["linears"]) == 4


@pytest.mark.parametrize("calls_ours", [False, True])
def test_the_report_drops_the_head_under_a_forward_that_goes_around_it(calls_ours):
    report = jg.patch(model := build("llama"))
    model.forward = functools.partial(model.forward if calls_ours else model.model)
    model(**batch())
    assert ("linear_cross_entropy" in report.swapped) == calls_ours
    assert [entry.what for entry in report.bypassed] == ["head"] * (not calls_ours)


@pytest.mark.parametrize(
    ("model_type", "part", "cls"),
    [
        ("mamba2", "recurrent", "Mamba2Mixer"),
        ("deepseek_v4", "experts", "DeepseekV4Experts"),
        ("olmo2", "norms", "Olmo2DecoderLayer"),
    ],
)
def test_the_report_lists_what_has_no_fast_path(model_type, part, cls):
    report = jg.patch(auto_models.build(model_type, vision=False))
    assert (part, cls) in {(entry.what, entry.cls) for entry in report.left}
