"""Each family, patched, against its own eager code in float32."""

import copy

import pytest
import torch
from families import (
    FAMILIES,
    NOT_OPS,
    assert_as_close,
    assert_same_step,
    batch,
    batches,
    build,
    step,
    steps,
)
from support import DEVICE, HALF, assert_near

import justgoal_kernels as jg
from justgoal_kernels.demo import data
from justgoal_kernels.integrations.patch import recompute
from justgoal_kernels.runtime.dispatch.modes import observed

LAYOUTS = ["plain", "left", "right", "packed"]


def pair(family, **changes):
    model = build(family, **changes)
    jg.patch(patched := copy.deepcopy(model))
    return model, patched


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient_match(family):
    model, patched = pair(family)
    for layout in [*LAYOUTS, "holes"]:
        assert_same_step(step(patched, batch(layout)), step(model, batch(layout)))
    patched.gradient_checkpointing_enable()
    with torch.device("cpu"):  # a mode that is off while the backward pass repeats the forward
        assert_same_step(step(patched, batch("packed")), step(model, batch("packed")))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reported_ops_run_and_attention_gets_no_dense_mask(family):
    model, seen = build(family), []
    assert set(jg.patch(model).swapped) - {"masks"} == FAMILIES[family][1]
    windowed = "sliding_window" in FAMILIES[family][0]
    for layout in LAYOUTS:
        seen.clear()
        with observed(lambda op, args: seen.append((op.name, args))):
            model(**batch(layout))
        assert {name for name, _ in seen} == FAMILIES[family][1] - NOT_OPS
        first, _ = attentions = [args for name, args in seen if name == "attention"]
        assert all(a.attn_mask is None for a in attentions)
        if (family, layout) != ("gpt_oss", "packed"):  # whether its masks read position_ids depends on the version
            assert all((a.document_ids is None) == (layout == "plain") for a in attentions)
        assert first.left == (7 if windowed else -1)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_same_tokens(family):
    model, patched = (each.eval() for each in pair(family))
    for layout, cache, length in (("plain", "dynamic", 5), ("left", "dynamic", 12), ("left", "static", 12)):
        prompt = {name: value for name, value in batch(layout, length).items() if name not in ("labels", "use_cache")}
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
        assert torch.equal(patched.generate(**prompt, **options), model.generate(**prompt, **options))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "olmo2", "gpt2"])
def test_float32_weights_under_autocast(family):
    model, patched = pair(family)
    truth, outputs = steps(model, inputs := batches(32, "left")), []
    for each in (model, patched):
        each.forward = torch.autocast("cpu", torch.bfloat16)(each.forward)
        outputs.append(each(**inputs[0], output_hidden_states=True))
    assert [h.dtype for h in outputs[0].hidden_states] == [h.dtype for h in outputs[1].hidden_states]
    assert outputs[0].logits.dtype == outputs[1].logits.dtype
    assert_as_close(steps(patched, inputs), steps(model, inputs), truth, family)


def in_half(family, **changes):
    """Unpatched, patched, and with the same weights in float32."""
    model, patched = (each.to(DEVICE, HALF) for each in pair(family, **changes))
    return model, patched, copy.deepcopy(model).float()


@pytest.mark.kernels
@torch.no_grad()
def test_a_padded_batch_decodes_on_the_kernels():
    _, patched, exact = in_half("gemma2", num_hidden_layers=1, layer_types=["full_attention"])
    inputs, logits = batch("left", 12, DEVICE), []
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    for model in (patched, exact):
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True).past_key_values
        with jg.strict():
            logits.append(model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits)
    assert_near(*logits, ulps=5)


@pytest.mark.kernels
@pytest.mark.parametrize(("family", "layout"), [("gemma3_text", "packed"), ("gpt_oss", "left"), ("gpt2", "right")])
def test_padding_packing_and_windows_run_on_the_kernels(family, layout):
    one = {"layer_types": ["sliding_attention"]} if family != "gpt2" else {}
    (_, patched, exact), inputs = in_half(family, num_hidden_layers=1, **one), batch(layout, 12, DEVICE)
    with jg.strict():
        assert_same_step(step(patched, inputs), step(exact, inputs), 5 * torch.finfo(HALF).eps)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_to_float32_as_unpatched(family, monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)  # as at a real model's sizes
    window = {"sliding_window": 100} if "sliding_window" in FAMILIES[family][0] else {}
    model, patched, exact = in_half(family, width=512 if family in ("llama", "qwen3") else 256, **window)
    for layout in LAYOUTS:
        inputs = batches(32, layout, 384, DEVICE)
        truth, unpatched = steps(exact, inputs), steps(model, inputs)
        assert_as_close(steps(patched, inputs), unpatched, truth, f"{family} {layout}")
        with jg.strict():
            assert_as_close(steps(patched, inputs), unpatched, truth, f"{family} {layout}, strict")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_a_step_never_waits_for_the_gpu(family):
    jg.patch(model := build(family, width=256).to("cuda", torch.bfloat16))
    optimizer, inputs = jg.optim.AdamW(model.parameters()), batch("plain", 384, "cuda")
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            step(model, inputs)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def loss_curve(model, optimizer, tokens):
    losses = []
    for index, inputs in enumerate(tokens):
        optimizer.param_groups[0]["lr"] = 1e-3 * min((index + 1) / 20, 1 - index / len(tokens))
        losses.append(model(input_ids=inputs, labels=inputs, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach().view(10, -1).mean(1)


def check_curve(model, tokens, tolerance):
    jg.patch(patched := copy.deepcopy(model))
    expected = loss_curve(model, torch.optim.AdamW(model.parameters(), fused=True), tokens)
    found = loss_curve(patched, jg.optim.AdamW(patched.parameters()), tokens)
    assert expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


def test_a_short_run_on_real_text_follows_the_unpatched_curve():
    check_curve(build("qwen3"), data.batches(30, 4, 32)[0], 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_200_steps_on_real_text_follow_the_unpatched_curve(family):
    check_curve(build(family, width=256).to("cuda", torch.bfloat16), data.batches(200, 8, 256)[0].cuda(), 0.02)
