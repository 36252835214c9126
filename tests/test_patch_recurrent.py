"""Hybrid models, whose linear attention layers are patched too."""

import copy

import pytest
import torch
from families import assert_same_step, batch, batches, build, errors, step, steps
from support import DEVICE, HALF

import justgoal_kernels as jg
from justgoal_kernels.runtime.modes import observed

OPS = {"causal_conv1d", "gated_delta_rule", "gated_rms_norm"}
LAYERS = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
LAYERS |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
# Every token takes all experts, so that rounding cannot change its route.
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
HYBRIDS = {"qwen3_5_text": LAYERS, "qwen3_5_moe_text": LAYERS | EXPERTS, "qwen3_next": LAYERS | EXPERTS}
each_family = pytest.mark.parametrize("family", HYBRIDS)


def pair(family, **changes):
    """Decay is slow, so that a state that leaks would show."""
    model = build(family, **HYBRIDS[family] | changes)
    model.model.layers[0].linear_attn.A_log.data -= 6
    report = jg.patch(patched := copy.deepcopy(model))
    assert set(report.swapped) >= OPS
    return model, patched


def outputs_and_gradients(model, pieces):
    model.zero_grad()
    hidden = torch.cat([model.model(**piece, use_cache=False).last_hidden_state.flatten(0, 1) for piece in pieces])
    (hidden * torch.arange(hidden.numel()).view(hidden.shape).cos()).sum().backward()
    return {"hidden": hidden.detach()} | {name: p.grad for name, p in model.model.named_parameters()}


@each_family
def test_the_ops_run_and_every_gradient_matches(family):
    (model, patched), seen = pair(family), {}
    with observed(lambda op, args: seen.update({op.name: args})):
        for layout in ("plain", "left", "right"):
            assert_same_step(step(patched, batch(layout)), step(model, batch(layout)))
    assert seen.keys() >= OPS | {"attention"}
    assert seen["gated_delta_rule"].q.shape[2] == 1


@each_family
def test_packing_is_looked_for_only_in_positions_that_the_caller_gave(family, searches):
    patched = pair(family)[1]
    patched(**batch())
    assert not searches
    patched(**batch("packed"))
    assert searches


@each_family
@pytest.mark.parametrize("marks", ["positions", "offsets"])
def test_packed_documents_are_as_if_each_ran_alone(family, marks):
    model, patched = pair(family)
    patched.gradient_checkpointing_enable()
    tokens, lengths = batch(length=12)["input_ids"], [5, 7, 10, 2]
    packed = {"input_ids": tokens, "position_ids": torch.cat(list(map(torch.arange, lengths))).view(2, 12)}
    if marks == "offsets":
        packed = {name: t.view(1, 24) for name, t in packed.items()} | {
            "cu_seq_lens_q": torch.tensor([0, 5, 12, 22, 24])
        }
    alone = outputs_and_gradients(model, [{"input_ids": each[None]} for each in tokens.flatten().split(lengths)])
    assert_same_step(outputs_and_gradients(patched, [packed]), alone)
    if marks == "positions":
        assert not torch.allclose(outputs_and_gradients(model, [packed])["hidden"], alone["hidden"], atol=1e-2)


@each_family
def test_generate_gives_the_same_tokens(family):
    prompt = {name: value for name, value in batch("left", 12).items() if name not in ("labels", "use_cache")}
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    models = [each.eval() for each in pair(family)]
    for cache in ("dynamic", "static"):
        assert torch.equal(*(each.generate(**prompt, **options, cache_implementation=cache) for each in models))


def test_a_compiled_layer_has_no_graph_break():
    torch._dynamo.reset()
    patched = pair("qwen3_5_text")[1]
    expected = step(patched, batch("packed"))
    patched.model.layers[0].compile(backend="eager", fullgraph=True)
    assert_same_step(step(patched, batch("packed")), expected)


def test_skip_and_unpatch_leave_the_layers_as_they_were():
    model, patched = pair("qwen3_5_text")
    assert not {"causal_conv1d", "gated_delta_rule", "documents"} & set(jg.patch(patched, skip="recurrent").swapped)
    assert_same_step(step(patched, batch("packed")), step(model, batch("packed")))
    jg.patch(patched)
    jg.unpatch(patched)
    assert_same_step(step(patched, batch("packed")), step(model, batch("packed")), 0)


def test_a_rule_that_computes_something_else_is_left_alone(monkeypatch):
    model = build("qwen3_5_text", **LAYERS)
    names = vars(pytest.importorskip(type(model).__module__))
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setitem(names, name, lambda q, k, v, f=names[name], **options: f(q, k, 2 * v, **options))
    report = jg.patch(model)
    assert "gated_delta_rule" not in report.swapped and "recurrent" in [entry.what for entry in report.left]


@pytest.mark.kernels
def test_half_precision_on_the_kernels_is_close_to_float32():
    """Unpatched, the rule runs in float32 whatever the model's dtype, so twice its error can be below one rounding."""
    large = {"width": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128} if DEVICE == "cuda" else {}
    alone = {} if large else {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    model, patched = (each.to(DEVICE, HALF) for each in pair("qwen3_5_text", **large, **alone))
    inputs = batches(8 if large else 1, "left", 200 if large else 12, DEVICE)
    truth, unpatched = steps(copy.deepcopy(model).float(), inputs), steps(model, inputs)
    with jg.strict():
        ours, theirs = errors(steps(patched, inputs), truth), errors(unpatched, truth)
    wrong = {name: error for name, error in ours.items() if not error <= 2 * max(theirs[name], torch.finfo(HALF).eps)}
    assert not wrong, (wrong, theirs)
