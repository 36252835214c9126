"""LoRA on the stacked weights of experts, against PEFT's own code."""

import contextlib
import copy
import pickle

import pytest
import torch
from counting import Launches, kept_bytes
from families import assert_same_step, batch, ops_of, step
from support import DEVICE, HALF, assert_same_function, leaf, naive_moe, weight
from test_patch_experts import model_of
from test_patch_lora import adapted

import justgoal_kernels as jg
from justgoal_kernels.ops.lora.experts import lora_moe
from justgoal_kernels.ops.lora.operands import Adapter

peft = pytest.importorskip("peft")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora(targets=BOTH, **options):
    return peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False, **options)


def pair(family="qwen3_moe", patch_first=True, prepare=lambda model: model, sizes=None, **options):
    """A patched model, an unpatched one, and the report."""
    one = {"num_hidden_layers": 1} | ({"layer_types": ["full_attention"]} if family == "gpt_oss" else {})
    models = [prepare(model_of(family, **one | (sizes or {}))) for _ in range(2)]
    report = jg.patch(models[0]) if patch_first else None
    for index, model in enumerate(models):
        torch.manual_seed(3)
        models[index] = peft.get_peft_model(model, lora(task_type="CAUSAL_LM", **options))
        models[index].enable_input_require_grads()
    return *models, report or jg.patch(models[0])


def block(model):
    return model.base_model.model.model.layers[0].mlp


def assert_same(patched, model, grouped_gemms):
    assert_same_step(step(patched, batch()), step(model, batch()), 3e-4)
    assert ops_of(patched, batch()).count("grouped_mm") == grouped_gemms


@pytest.mark.parametrize(
    ("family", "patch_first", "options", "grouped_gemms"),
    [
        ("qwen3_moe", True, {"r": 4}, 6),
        ("gpt_oss", False, {"r": 16}, 6),
        ("mixtral", False, {"targets": BOTH[:1]}, 4),
        ("deepseek_v3", True, {"targets": BOTH[1:]}, 4),
    ],
)
def test_loss_and_gradients_are_pefts(family, patch_first, options, grouped_gemms):
    patched, model, report = pair(family, patch_first, **options)
    assert_same(patched, model, grouped_gemms)
    assert report.swapped["lora_moe"] and not [entry for entry in report.left if entry.what in ("experts", "mlp")]


def test_several_adapters_disabling_merging_checkpointing_and_pickling():
    *models, _ = pair()
    for each in models:
        torch.manual_seed(5)
        each.add_adapter("other", lora(r=3))
        each.base_model.set_adapter(["default", "other"])
    models[0].gradient_checkpointing_enable()
    assert_same(*models, 10)
    restored = pickle.loads(pickle.dumps(block(models[0])))
    assert ops_of(restored, {"hidden_states": torch.randn(1, 5, 64)}).count("grouped_mm") == 10
    for change in (lambda model: model.disable_adapter(), lambda model: model.merge_adapter()):
        with change(models[0]) or contextlib.nullcontext(), change(models[1]) or contextlib.nullcontext():
            torch.testing.assert_close(*(each(**batch()).loss for each in models))
            assert "moe" in ops_of(models[0], batch())


def test_all_linear_with_padding_and_the_balancing_loss_and_then_unloading():
    patched, model = (model_of("mixtral", num_hidden_layers=1) for _ in range(2))
    report, inputs = jg.patch(patched), batch("right") | {"output_router_logits": True}
    patched, model = adapted(patched), adapted(model)
    assert_same_step(step(patched, inputs), step(model, inputs), 3e-4)
    assert ops_of(patched, inputs).count("grouped_mm") == 6
    assert [entry.reason.partition(":")[0] for entry in report.left] == ["gate"]
    patched, model = (each.merge_and_unload().requires_grad_() for each in (patched, model))
    assert_same_step(step(patched, inputs), step(model, inputs), 3e-4)
    assert "moe" in ops_of(patched, inputs) and "lora_moe" not in report.swapped


@pytest.mark.parametrize("part", ["experts", "experts.base_layer", "experts.base_layer.base_layer"])
def test_hooks_run_and_are_reported(part):
    *models, report = pair()
    for each in models:
        block(each).get_submodule(part).register_forward_hook(lambda module, args, output: 2 * output)
    assert_same(*models, 0)
    assert [entry.reason for entry in report.left] == ["experts: it has hooks"]


def test_no_tensor_as_large_as_the_stacked_weights_is_made_or_kept():
    patched, model, _ = pair()
    ours, theirs = (block(each.bfloat16()) for each in (patched, model))
    x, stack = torch.randn(1, 6, 64, dtype=torch.bfloat16, requires_grad=True), ours.experts.get_param()
    with Launches() as launches:
        ours(x).sum().backward()
    assert {each.name for each in launches.seen if max(each.sizes) >= stack.numel()} == {"_grouped_mm"}
    assert all(each.sizes[-1] < stack.numel() for each in launches.seen)
    assert kept_bytes(lambda: ours(x), ours.parameters()) < kept_bytes(lambda: theirs(x), theirs.parameters()) / 2


def test_float32_weights_under_autocast():
    *models, _ = pair()
    x = torch.randn(1, 20, 64)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*(block(each)(x) for each in models), rtol=0.05, atol=0.05)


@pytest.mark.slow
def test_it_compiles_to_one_graph():
    patched, model, _ = pair()
    torch.compiler.reset()
    block(patched := copy.deepcopy(patched)).compile(backend="aot_eager", fullgraph=True)
    assert_same_step(step(patched, batch()), step(model, batch()), 3e-4)


@pytest.mark.kernels
@pytest.mark.parametrize(("rank", "activation"), [(4, "silu"), (16, "gpt_oss")])
def test_on_the_kernels_with_float32_adapters_and_foreign_experts(rank, activation):
    gate = {"activation": activation, "interleaved": activation == "gpt_oss", "alpha": 1.702, "limit": 7.0}
    chosen = torch.randint(-1, 4, (9, 2), device=DEVICE)
    stacks = [weight(3, 32, 16).detach(), weight(3, 16, 16).detach()]
    factors = [weight(3, *shape, dtype=torch.float32) for shape in ((rank, 16), (32, rank), (rank, 16), (16, rank))]

    def ours(x, shares, gate_up, down, first, second, *f):
        adapters = {"gate_up_adapters": [Adapter(*f[:2], 0.5)], "down_adapters": [Adapter(*f[2:], 2.0)]}
        with jg.strict():
            return lora_moe(x, gate_up, down, chosen, shares, gate_up_bias=first, down_bias=second, **adapters, **gate)

    def merged(x, shares, gate_up, down, first, second, *f):
        return naive_moe(x, gate_up + 0.5 * f[1] @ f[0], down + 2 * f[3] @ f[2], chosen, shares, first, second, **gate)

    inputs = [leaf(9, 16, dtype=HALF), leaf(9, 2), *stacks, leaf(3, 32), leaf(3, 16), *factors]
    assert_same_function(ours, merged, *inputs, ulps=3)
