"""What a patched transformers model must still do: its outputs, its files, and the models beside it."""

import copy
import pickle

import pytest
import torch
from families import HYBRIDS, assert_same_step, batch, build, config, ops_of, step, transformers

import justgoal_kernels as jg


def test_files_copies_and_a_model_with_the_same_config_are_unaffected(tmp_path):
    shared = config("llama")
    model, other = transformers.LlamaForCausalLM(shared), transformers.LlamaForCausalLM(shared)
    expected = step(model, batch("left"))
    model.save_pretrained(tmp_path / "before")
    jg.patch(model)
    model.save_pretrained(tmp_path / "after")
    for path in (tmp_path / "before").iterdir():
        assert path.read_bytes() == (tmp_path / "after" / path.name).read_bytes()
    assert model.config._attn_implementation == "sdpa"  # which TRL and the Trainer's context parallelism look for
    assert "attention" in ops_of(model, batch()) and not ops_of(other, batch())
    copied = pickle.loads(pickle.dumps(model))
    jg.unpatch(model)
    assert type(model) is transformers.LlamaForCausalLM and model.config._attn_implementation == "sdpa"
    assert_same_step(step(model, batch("left")), expected, 0)
    assert_same_step(step(copied, batch("left")), expected)
    assert "attention" in ops_of(copied, batch())


def test_attention_by_name():
    named, model = build("gemma2", jg.register_attention()), build("gemma2")
    assert_same_step(step(named, batch("left")), step(model, batch("left")))
    with jg.strict(), pytest.raises(jg.FallbackError, match="attention"):
        named(**batch("left"))


def test_a_model_on_flex_attention_runs_ours():
    """Unpatched, it has no backward on a CPU."""
    jg.patch(patched := build("gemma2", "flex_attention"))
    for layout in ("plain", "left", "packed"):
        assert_same_step(step(patched, batch(layout)), step(build("gemma2"), batch(layout)))


def test_packed_documents_do_not_see_each_other():
    jg.patch(model := build("mistral").eval())
    inputs = batch("packed")
    alone = model(inputs["input_ids"][:1, 8:]).logits
    torch.testing.assert_close(model(**inputs).logits[:1, 8:], alone, rtol=1e-4, atol=1e-4)


def test_a_mask_of_four_axes_and_a_cache_in_training():
    jg.patch(patched := copy.deepcopy(model := build("gpt_oss")))
    mask = torch.randn(2, 1, 24, 24)
    for extra in ({"attention_mask": mask}, {"use_cache": True}, {"output_router_logits": True}):
        assert_same_step(step(patched, batch() | extra), step(model, batch() | extra))


@pytest.mark.parametrize("family", ["gpt_oss", "gpt2"])
def test_attention_weights_and_hidden_states_are_returned(family):
    jg.patch(patched := copy.deepcopy(model := build(family)))
    ours, theirs = (m(**batch("packed"), output_attentions=True, output_hidden_states=True) for m in (patched, model))
    assert len(ours.attentions) == 2
    for name in ("attentions", "hidden_states"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-4, atol=1e-4)


def test_the_arguments_of_the_loss_and_a_loss_of_ones_own():
    jg.patch(patched := copy.deepcopy(model := build("llama")))
    tokens = batch()["input_ids"]
    for extra in ({"num_items_in_batch": 7}, {"shift_labels": tokens, "ignore_index": int(tokens[0, 0])}):
        assert_same_step(step(patched, batch() | extra), step(model, batch() | extra))
    for each in (patched, model):
        each.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_step(step(patched, batch()), step(model, batch()))


@pytest.mark.parametrize(("family", "left"), [("cohere", set()), ("doge", {"attention"})])
def test_what_differs_in_another_family_is_left_alone(family, left):
    report = jg.patch(patched := copy.deepcopy(model := build(family)))
    assert {entry.what for entry in report.left} == left
    assert_same_step(step(patched, batch("right")), step(model, batch("right")))


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma3_text", "gpt2"])
def test_packing_is_looked_for_only_in_positions_that_the_caller_gave(family, searches):
    jg.patch(model := build(family))
    model(**batch())
    assert not searches
    model(**batch("packed"))
    assert searches


@pytest.mark.slow
def test_an_export_computes_what_the_unpatched_model_does():
    """A hybrid shows which it is, as only the patch keeps documents apart in its recurrent layers."""
    model, inputs = build("qwen3_5_text", "sdpa", **HYBRIDS["qwen3_5_text"]).eval(), batch("packed")
    expected = model(**inputs).logits
    jg.patch(model)
    assert not torch.allclose(model(**inputs).logits, expected, atol=0.01)
    exported = torch.export.export(model, (), inputs, strict=False).module()
    torch.testing.assert_close(exported(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
