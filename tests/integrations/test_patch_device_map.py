"""Models under the hooks that accelerate puts on them for a `device_map`."""

import copy

import pytest
import torch
from families import assert_same_step, attended_rows, batch, build, is_lazy, ops_of, step

import justgoal_kernels as jg
from justgoal_kernels.integrations.transformers.causal_mask import CausalMask

hooks = pytest.importorskip("accelerate.hooks")


def dispatched(model, second="cpu", offload=False):
    """As `dispatch_model` does for several GPUs. The last layer and the final norm go to the second device."""
    devices = dict.fromkeys(["", "model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"], "cpu")
    devices |= dict.fromkeys(["model.layers.1", "model.norm"], second)
    offloaded = {name: offload and name == "model.layers.1" for name in devices if name}
    hooks.attach_align_device_hook_on_blocks(model, devices, offloaded, dict(model.state_dict()))
    return model


@pytest.mark.parametrize("patch_first", [False, True])
def test_all_that_is_fused_without_the_hooks_is_fused_under_them(patch_first):
    model, patched = build("qwen3", "sdpa"), build("qwen3", "sdpa")
    expected = jg.patch(plain := copy.deepcopy(model))
    report = jg.patch(patched) if patch_first else None
    dispatched(patched)
    report = report or jg.patch(patched)
    assert ops_of(patched, batch()) == ops_of(plain, batch())
    assert report.swapped == expected.swapped and not report.left
    assert is_lazy(patched(**batch()).logits)
    with attended_rows() as rows:
        assert_same_step(step(patched, batch("right")), step(model, batch("right")))
    assert [size for size, _ in rows] == [1, 1]


def test_adapters_are_fused():
    peft, found = pytest.importorskip("peft"), []
    for patch in (True, False):
        options = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(dispatched(build("llama", "sdpa")), options)
        report = jg.patch(model) if patch else None
        found.append(step(model, batch()))
        assert not patch or (len(report.swapped["lora_linear"]) == 4 and not report.left)
    assert_same_step(*found, 3e-4)


@torch.no_grad()
def test_offloaded_weights_are_loaded_by_their_hooks():
    model = build("qwen3")
    jg.patch(patched := dispatched(copy.deepcopy(model), offload=True))
    assert ops_of(patched, batch()).count("qk_norm_rope") == 1
    torch.testing.assert_close(patched(**batch()).loss, model(**batch()).loss)


def test_a_hook_that_does_more_or_moves_elsewhere_runs(monkeypatch):
    patched, model = dispatched(build("qwen3")), dispatched(build("qwen3"))
    jg.patch(patched)
    for each in (patched, model):
        each.model.layers[0].self_attn.k_norm._hf_hook.post_forward = lambda module, output: 2 * output
        each.model.layers[1].self_attn.k_norm._hf_hook.execution_device = "cpu:0"
    assert "qk_norm_rope" not in ops_of(patched, batch())
    assert_same_step(step(patched, batch()), step(model, batch()))


def test_a_mask_moves_to_another_device_without_being_built():
    mask = CausalMask(torch.empty(2, 6, 0, dtype=torch.bool), 3, torch.zeros(2, 6, dtype=torch.int32))
    moved = hooks.send_to_device(mask, "meta")
    assert type(moved) is CausalMask and moved.is_meta and moved.documents.is_meta and moved.window == 3
    assert mask.built is None and type(mask.to("meta", torch.float32)) is torch.Tensor


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "right", "packed"])
def test_layers_on_two_devices(layout):
    model = build("qwen3", "sdpa")
    report = jg.patch(patched := dispatched(copy.deepcopy(model), "cuda:0"))
    found = {name: value.cpu() for name, value in step(patched, batch(layout)).items()}
    assert_same_step(found, step(model, batch(layout)), 1e-3)
    assert not report.left
