"""Patched models with mixtures of experts, against their own eager code."""

import copy
import pickle

import pytest
import torch
from families import assert_same_step, batch, build, ops_of, step, transformers
from support import DEVICE, HALF

import justgoal_kernels as jg

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "qwen3_moe": _ROUTED | {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_experts_per_tok": 2},
    "deepseek_v3": _ROUTED | _LATENT
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4},
}  # fmt: skip


def model_of(family, **changes):
    model = build(family, **MODELS[family] | changes)
    model.set_experts_implementation("eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_(0, 4)  # past gpt-oss's clamp
    return model


def calls_of_moe(model):
    return ops_of(model, batch()).count("moe")


@pytest.mark.parametrize("family", MODELS)
def test_loss_every_gradient_and_generation_match(family):
    model = model_of(family)
    report = jg.patch(patched := copy.deepcopy(model))
    assert len(report.swapped["moe"]) == calls_of_moe(patched) == 2
    assert not [entry for entry in report.left if "Experts" in entry.cls]
    assert_same_step(step(patched, batch("left")), step(model, batch("left")))
    prompt, options = batch(length=5)["input_ids"], {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(patched.eval().generate(prompt, **options), model.eval().generate(prompt, **options))


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_on_the_kernels(family):
    one = {"layer_types": ["full_attention"]} if family == "gpt_oss" else {}
    # Every token takes all experts, so that rounding cannot change its route.
    model = build(family, **MODELS[family] | one | {"num_experts_per_tok": 4, "num_hidden_layers": 1}).to(DEVICE, HALF)
    exact, inputs = copy.deepcopy(model).float(), batch("plain", 6, DEVICE)
    assert "moe" in jg.patch(model).swapped
    with jg.strict():
        assert_same_step(step(model, inputs), step(exact, inputs), 6 * torch.finfo(HALF).eps)


def test_copies_other_models_saving_and_unpatch(tmp_path):
    model = model_of("mixtral")
    other = transformers.MixtralForCausalLM(model.config)
    jg.patch(model, skip=["attention"])
    later = transformers.MixtralForCausalLM(model.config)
    assert [calls_of_moe(each) for each in (other, later, pickle.loads(pickle.dumps(model)))] == [0, 0, 2]
    model.save_pretrained(tmp_path)
    assert "justgoal" not in (tmp_path / "config.json").read_text()
    kept = copy.deepcopy(model)
    jg.unpatch(model)
    assert (model.config._experts_implementation, calls_of_moe(model), calls_of_moe(kept)) == ("eager", 0, 2)
    assert "moe" not in jg.patch(model, skip=["experts"]).swapped and calls_of_moe(model) == 0


def test_it_compiles_to_one_graph():
    model = model_of("qwen3_moe")
    jg.patch(patched := copy.deepcopy(model))
    torch._dynamo.reset()
    for layer in patched.model.layers:
        layer.mlp.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(step(patched, batch()), step(model, batch()))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda module: setattr(module, "act_fn", torch.nn.ReLU()), "a probe found other results"),
        (lambda module: setattr(module, "has_gate", False), "no plain gated MLPs"),
    ],
)
def test_experts_that_differ_are_left_alone(spoil, words):
    model = model_of("mixtral")
    spoil(model.model.layers[1].mlp.experts)
    (left,) = [entry for entry in jg.patch(model).left if entry.what == "experts"]
    assert left.name == "model.layers.1.mlp.experts" and words in left.reason


@pytest.mark.parametrize("change", ["function", "gate", "hook"])
def test_what_changes_after_the_patch_still_counts(change, monkeypatch):
    model = model_of("mixtral")
    report = jg.patch(patched := copy.deepcopy(model))
    registry = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    own = registry["batched_mm"]
    for each in (model, patched):
        each.set_experts_implementation("batched_mm")
        for layer in each.model.layers:
            if change == "function":
                monkeypatch.setitem(registry._local_mapping, "batched_mm", lambda *args: 2 * own(*args))
            elif change == "gate":
                layer.mlp.experts._apply_gate = lambda values: values.chunk(2, -1)[0]
            else:
                layer.mlp.experts.act_fn.register_forward_hook(lambda module, args, output: 2 * output)
    assert_same_step(step(patched, batch()), step(model, batch()))
    assert [entry.what for entry in report.bypassed] == ["experts"] * 2
