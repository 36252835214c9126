"""Patched models whose attention has dropout, on the kernels."""

import copy

import plain_models
import pytest
import torch
from families import VOCABULARY, batch, step, transformers
from support import DEVICE, HALF, assert_near

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch.explain import explain_inputs
from justgoal_kernels.runtime.dispatch.modes import observed

pytestmark = pytest.mark.kernels

OTHER_PARTS = ["norms", "mlp", "loss"]


def build(family, dropout):
    """With no dropout but attention's."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gpt2":
        config = transformers.GPT2Config(**sizes, attn_pdrop=dropout, resid_pdrop=0.0, embd_pdrop=0.0)
        return transformers.GPT2LMHeadModel(config).to(DEVICE, HALF).train()
    config = transformers.BertConfig(
        **sizes, intermediate_size=64, attention_probs_dropout_prob=dropout, hidden_dropout_prob=0.0
    )
    return transformers.BertForMaskedLM(config).to(DEVICE, HALF).train()


def on_kernels(run):
    """Its results, once all its attention has reached a kernel with dropout."""
    calls = []
    with jg.strict(), observed(lambda op, args: "attention" in op.name and calls.append(explain_inputs(op, args))):
        results = run()
    assert calls and all(call.op == "dropout_attention" and call.backward for call in calls)
    return results


def joined(results):
    return torch.cat([each.flatten().double() for name, each in results.items() if name != "loss"])


@pytest.mark.parametrize("layout", ["plain", "right"])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_dropout_too_rare_to_happen_leaves_the_models_own_gradients(family, layout):
    inputs, model = batch(layout, device=DEVICE), build(family, 1e-9)
    jg.patch(patched := copy.deepcopy(model), skip=OTHER_PARTS)
    assert_near(joined(on_kernels(lambda: step(patched, inputs))), joined(step(model, inputs)), ulps=3, dtype=HALF)


def test_checkpointing_repeats_the_mask():
    inputs, model, found = batch(device=DEVICE), build("gpt2", 0.5), []
    jg.patch(model, skip=OTHER_PARTS)
    for seed, checkpointing in ((1, False), (2, False), (1, True)):
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(seed)
        found.append(joined(on_kernels(lambda: step(model, inputs))))
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[1])


def test_a_plain_models_own_call_of_torchs_attention():
    model = plain_models.GPT().to(DEVICE, HALF)
    model.attention.dropout = 0.5
    jg.patch(model, skip=OTHER_PARTS)
    on_kernels(lambda: model(*(each.to(DEVICE) for each in plain_models.batch())))


def test_compare_checks_gradients_under_one_mask():
    result = jg.compare(build("gpt2", 0.5), batch(device=DEVICE), steps=1, skip=OTHER_PARTS)
    assert [call.op for call in result.calls] == ["dropout_attention"] and "its dropout is the same" in str(result)
    assert result.difference.error < 1e-2 and result.patched.loss == pytest.approx(result.unpatched.loss, rel=1e-3)
