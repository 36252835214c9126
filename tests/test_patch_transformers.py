"""What a patched transformers model must still do: its outputs, its files, and the models beside it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from families import assert_same_step, batch, build, config, step, transformers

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
    assert (model.config._attn_implementation, other.config._attn_implementation) == ("justgoal", "sdpa")
    assert all(module.config is model.config for module in model.modules() if hasattr(module, "config"))
    copied = pickle.loads(pickle.dumps(model))
    jg.unpatch(model)
    assert type(model) is transformers.LlamaForCausalLM and model.config._attn_implementation == "sdpa"
    assert_same_step(step(model, batch("left")), expected, 0)
    assert_same_step(step(copied, batch("left")), expected)
    assert copied.config._attn_implementation == "justgoal"


def test_attention_by_name():
    named, model = build("gemma2", jg.register_attention()), build("gemma2")
    assert_same_step(step(named, batch("left")), step(model, batch("left")))
    with jg.strict(), pytest.raises(jg.FallbackError, match="attention"):
        named(**batch("left"))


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


def test_training_logits_are_made_when_read_and_carry_gradients():
    jg.patch(patched := copy.deepcopy(model := build("gemma2")))
    results = []
    for each in (patched, model):
        loss, logits = each(**batch(), return_dict=False)
        assert logits.shape == (2, 24, 256) and getattr(logits, "made", None) is None
        with torch.no_grad():
            guesses = logits.argmax(-1)
        (loss + F.log_softmax(logits, -1)[..., 0].mean() + (2 * logits - logits[:, :1]).square().mean()).backward()
        results.append({"guesses": guesses.float()} | {name: p.grad for name, p in each.named_parameters()})
    assert_same_step(*results)
    assert isinstance(patched.eval()(**batch()).logits, torch.Tensor)
    jg.patch(patched.train(), skip=["head"])
    assert isinstance(patched(**batch()).logits, torch.Tensor)


def test_logits_that_are_read_after_a_step_are_those_of_before():
    jg.patch(patched := copy.deepcopy(model := build("qwen3")))
    output = patched(**batch())
    output.loss.backward()
    torch.optim.AdamW(patched.parameters(), lr=1.0, fused=True).step()
    torch.testing.assert_close(output.logits[:], model(**batch()).logits, rtol=1e-4, atol=1e-4)
    late = patched(**batch()).logits
    patched.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="has since been changed"):
        late.sum()


def test_the_arguments_of_the_loss_and_a_loss_of_ones_own():
    jg.patch(patched := copy.deepcopy(model := build("llama")))
    tokens = batch()["input_ids"]
    for extra in ({"num_items_in_batch": 7}, {"shift_labels": tokens, "ignore_index": int(tokens[0, 0])}):
        assert_same_step(step(patched, batch() | extra), step(model, batch() | extra))
    for each in (patched, model):
        each.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_step(step(patched, batch()), step(model, batch()))


@pytest.mark.parametrize(("family", "left"), [("cohere", {"head"}), ("doge", {"attention"})])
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
