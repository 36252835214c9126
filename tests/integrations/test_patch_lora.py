"""Patched models with PEFT's adapters, over plain and 4-bit layers, against PEFT's own code."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from counting import Launches, kept_bytes
from families import assert_as_close, assert_same_step, batch, batches, build, step, steps
from support import DEVICE
from torch import nn

import justgoal_kernels as jg

peft = pytest.importorskip("peft")
WHERE = DEVICE or "cpu"


@pytest.fixture(autouse=True)
def kernels_only_on_a_gpu(settings):
    """No kernel is under test here, and the interpreter is slow."""
    settings(JG_DISABLE=int(WHERE == "cpu"))


def lora(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 4} | options)


def adapted(model, **options):
    torch.manual_seed(3)
    return peft.get_peft_model(model, lora(task_type="CAUSAL_LM", **options))


def pair(family="llama", dtype=torch.float32, patch_first=True, prepare=lambda model: model, layers=1, **options):
    """A patched model, an unpatched one, and the report."""
    patched, model = (prepare(build(family, "sdpa", num_hidden_layers=layers).to(WHERE, dtype)) for _ in range(2))
    report = jg.patch(patched) if patch_first else None
    patched, model = adapted(patched, **options), adapted(model, **options)
    return patched, model, report or jg.patch(patched)


def seeded_step(model):
    torch.manual_seed(4)
    return {name: value for name, value in step(model, batch(length=40, device=WHERE)).items() if value is not None}


def assert_same(patched, model, tolerance=3e-4):
    assert_same_step(seeded_step(patched), seeded_step(model), tolerance)


def nodes(model):
    """How many of ours a forward makes."""
    loss = model(**batch(length=40, device=WHERE)).loss
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return sum(type(node).__name__ == "_ProjectionsBackward" for node in seen)


def reasons(report):
    return " ".join(entry.reason for entry in report.left)


def first_layer(model):
    return model.base_model.model.model.layers[0]


@pytest.mark.parametrize(
    ("family", "patch_first", "options", "count"),
    [
        ("llama", True, {}, 4),
        ("llama", False, {"r": 256, "use_rslora": True}, 4),
        ("llama", True, {"target_modules": ["q_proj", "v_proj", "down_proj"], "r": 4}, 2),
        ("llama", True, {"target_modules": ["o_proj", "lm_head"]}, 2),
        ("qwen2", True, {"bias": "all", "rank_pattern": {"k_proj": 5}, "alpha_pattern": {"v_proj": 9}}, 8),
        ("qwen3", False, {"lora_dropout": 0.2}, 4),
        ("phi3", True, {"lora_dropout": 0.2}, 4),
    ],
)
def test_loss_and_gradients_are_pefts(family, patch_first, options, count):
    patched, model, report = pair(family, patch_first=patch_first, layers=1 + (family == "qwen2"), **options)
    assert_same(patched, model)
    assert nodes(patched) == count and report.swapped["lora_linear"]
    assert not [entry for entry in report.left if entry.what == "linears"]


def test_a_model_with_no_adapters_has_none_in_its_report_and_lone_linears_are_left_as_they_are():
    class Lone(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.looped, self.norm = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)), nn.LayerNorm(4)

        def forward(self, x):
            return self.looped(self.first(self.first(x)))

    model, x = Lone(), torch.randn(3, 4)
    assert "lora" not in str(jg.patch(build("llama"))) + str(jg.patch(model)) and type(model) is Lone
    expected = peft.inject_adapter_in_model(lora(target_modules=["first", "0"]), model)(x)
    report = jg.patch(model)
    assert report.swapped["lora_linear"] == [""] and "0: no plain call of it" in reasons(report)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("dtype", "autocast", "dropout"),
    [(torch.bfloat16, False, 0.1), (torch.bfloat16, True, 0.0), (torch.float32, True, 0.1)],
)
def test_float32_adapters_in_half_precision_are_as_close_as_pefts(dtype, autocast, dropout):
    patched, model, _ = pair(dtype=dtype, lora_dropout=dropout)
    inputs, found = batches(4, "plain", 24, WHERE), []
    for each, casts in ((patched, autocast), (model, autocast), (copy.deepcopy(model).float(), False)):
        torch.manual_seed(4)
        with torch.autocast(WHERE, torch.bfloat16, enabled=casts):
            assert each is not patched or nodes(each) == 4
            torch.manual_seed(4)
            found.append(steps(each, inputs))
        del found[-1]["loss"]
    assert {grad.dtype for grad in found[0].values()} == {torch.float32}
    assert_as_close(*found)


def test_float32_adapters_beside_float16_need_autocast():
    patched, _, report = pair(dtype=torch.float16)
    assert nodes(patched) == 0 and "underflow" in reasons(report)
    with torch.autocast(WHERE, torch.float16):
        assert nodes(patched) == 4 and "underflow" not in reasons(report)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(reentrant):
    patched, model, _ = pair(lora_dropout=0.3)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.enable_input_require_grads()
    assert_same(patched, model)


def test_switching_disabling_and_merging():
    *models, _ = pair()

    def logits(change):
        found = []
        for each in models:
            torch.manual_seed(5)
            with change(each) or contextlib.nullcontext(), torch.no_grad():
                found.append(each(**batch(device=WHERE)).logits[:])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
        return found[0]

    first = logits(lambda model: model.add_adapter("other", lora(r=3, target_modules=["k_proj", "up_proj"])))
    base = logits(lambda model: model.disable_adapter())
    other = logits(lambda model: model.set_adapter("other"))
    assert_same(*models)
    both = logits(lambda model: model.base_model.set_adapter(["default", "other"]))
    assert_same(*models)
    assert nodes(models[0]) == 4 and torch.pdist(torch.stack([first, base, other, both]).flatten(1)).min() > 1
    torch.testing.assert_close(logits(lambda model: model.merge_adapter()), both, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(logits(lambda model: model.disable_adapter()), base, rtol=1e-3, atol=1e-4)
    assert not first_layer(models[0]).mlp.up_proj.merged  # PEFT unmerges a layer that is called while disabled
    mixed = [each.eval()(**batch(device=WHERE), adapter_names=["other", "__base__"]).logits for each in models]
    torch.testing.assert_close(*mixed, rtol=1e-3, atol=1e-4)


def _doubled(module, args, output):
    return 2 * output


def _twice(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"])
@pytest.mark.parametrize("change", ["hooks", "forward"])
def test_hooks_and_replaced_forwards_run(part, change):
    *models, report = pair()
    for each in models:
        module = first_layer(each).self_attn.get_submodule(f"o_proj{part}")
        if change == "hooks":
            module.register_forward_hook(_doubled)
        else:
            module.forward = _twice(module.forward)
    assert_same(*models)
    (left,) = report.left
    assert nodes(models[0]) == 3 and left.reason.startswith("o_proj") and change in left.reason


@pytest.mark.parametrize(
    ("owner", "name"),
    [(peft.tuners.lora.Linear, "forward"), (peft.tuners.lora.Linear, "_cast_input_dtype"), (F, "dropout")],
)
def test_replaced_functions_run(owner, name, monkeypatch):
    *models, report = pair(lora_dropout=0.1)
    assert nodes(models[0]) == 4
    monkeypatch.setattr(owner, name, _twice(getattr(owner, name)))
    assert_same(*models)
    assert nodes(models[0]) == 0 and "lora_linear" not in report.swapped and name in reasons(report)


@pytest.mark.parametrize(
    ("body", "words"), [("self.base_layer(x)", "a probe found other results"), ("self.novelty", "uses novelty")]
)
def test_a_version_of_peft_that_computes_something_else_is_left_alone(body, words, monkeypatch):
    patched, _, report = pair()
    forward = eval(f"lambda self, x: {body}", vars(peft.tuners.lora.layer))
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", forward)
    assert "lora_linear" not in report.swapped and words in reasons(report) and patched


@pytest.mark.parametrize(
    ("options", "words"), [({"use_dora": True}, "DoraLinearVariant"), ({"lora_bias": True}, "lora_B: it has a bias")]
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_variants_run_pefts_code(options, words):
    *models, report = pair(**options)
    assert_same(*models)
    assert nodes(models[0]) == 0 and "lora_linear" not in report.swapped and words in reasons(report)


def test_skip_copies_and_saved_files(tmp_path):
    patched, model, _ = pair()
    for each in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert nodes(each) == 4
        assert_same(each, model)
    for name, each in (("ours", patched), ("theirs", model)):
        each.save_pretrained(tmp_path / name, save_embedding_layers=False)
    assert len({path.read_bytes() for path in tmp_path.glob("*/adapter_model.safetensors")}) == 1
    assert "lora_linear" not in jg.patch(patched, skip=["linears"]).swapped and nodes(patched) == 0


@pytest.mark.slow
def test_a_compiled_layer_is_one_graph():
    patched, model, _ = pair()
    torch.compiler.reset()
    first_layer(patched).compile(backend="aot_eager", fullgraph=True)
    assert_same(patched, model)


def test_an_mlp_launches_the_least_that_it_can_and_keeps_less_than_pefts():
    *models, _ = pair(dtype=torch.bfloat16)
    ours, theirs = (first_layer(each).mlp for each in models)
    x = torch.randn(1, 200, 64, device=WHERE, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.ones_like(x)
    with Launches() as launches:
        torch.autograd.grad(ours(x), [x, *(p for p in ours.parameters() if p.requires_grad)], grad)
    # Forward: x A for the pair and for down, and two for each layer. Backward: three for each, and two for each node.
    assert sum(each.is_gemm for each in launches.seen) == (2 + 6) + (9 + 4)
    others = {each.name for each in launches.seen if not each.is_gemm and max(each.sizes) >= x.numel()}
    assert all("glu" in name or name in ("silu", "mul", "silu_backward") for name in others), others
    kept = [kept_bytes(functools.partial(mlp, x), mlp.parameters()) for mlp in (ours, theirs)]
    assert kept[0] <= 2 * (200 * (64 + 4 * 128 + 3 * 8) + 3 * 8 * (64 + 128)) and kept[0] < 0.7 * kept[1]


# 4-bit layers


def quantised(model, compute_dtype=None, **options):
    bnb = pytest.importorskip("bitsandbytes")
    for name, layer in list(model.model.named_modules()):
        if type(layer) is nn.Linear:
            sizes = (layer.in_features, layer.out_features, layer.bias is not None)
            new = bnb.nn.Linear4bit(*sizes, compute_dtype, **{"quant_type": "nf4"} | options).to(layer.weight.dtype)
            new.weight.data, new.bias = layer.weight.data.cpu(), layer.bias
            model.model.set_submodule(name, new.to(WHERE))
    model.is_loaded_in_4bit = True
    return model


@pytest.mark.parametrize(
    ("family", "quantisation", "options"),
    [
        ("llama", {}, {"lora_dropout": 0.1}),
        ("qwen2", {"quant_type": "fp4", "compress_statistics": False}, {"target_modules": ["q_proj"]}),
        ("llama", {"quant_storage": torch.bfloat16}, {"patch_first": False}),
    ],
)
def test_qlora_is_pefts_and_bitsandbytes(family, quantisation, options):
    layers, prepare = 1 + (family == "qwen2"), functools.partial(quantised, **quantisation)
    *models, report = pair(family, prepare=prepare, layers=layers, **options)
    assert_same(*models)
    assert nodes(models[0]) == 4 * layers and not report.left


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)]
)
def test_qlora_in_half_precision(dtype, autocast):
    patched, model, _ = pair(dtype=dtype, prepare=functools.partial(quantised, compute_dtype=torch.bfloat16))
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    x = torch.randn(100, 64, device=WHERE, dtype=dtype)
    with torch.autocast(WHERE, torch.bfloat16, enabled=autocast):
        assert first_layer(patched).mlp(x).dtype == first_layer(model).mlp(x).dtype and nodes(patched) == 4
        assert_same(patched, model, 0.05)


def test_a_4_bit_mlp_on_float32_inputs_keeps_its_inner_values_narrow():
    *models, _ = pair(prepare=functools.partial(quantised, compute_dtype=torch.bfloat16), lora_dropout=0.3)
    x, found = torch.randn(100, 64, device=WHERE, requires_grad=True), []
    for mlp in (first_layer(each).mlp for each in reversed(models)):
        torch.manual_seed(4)
        with Launches() as launches:
            with torch.autocast(WHERE, torch.bfloat16):
                result = mlp(x)
            grads = torch.autograd.grad(result.square().sum(), [x, *(p for p in mlp.parameters() if p.requires_grad)])
        found.append(dict(enumerate([result.detach(), *grads])))
    assert_same_step(*found, 0.02)
    assert result.dtype == torch.float32
    assert not [each for each in launches.seen if each.name == "_to_copy" and 100 * 128 in each.sizes]


def test_a_4_bit_mlp_whose_last_layer_is_refused_gives_it_float32():
    *models, report = pair(prepare=functools.partial(quantised, compute_dtype=torch.bfloat16))
    x, mlps = torch.randn(100, 64, device=WHERE), [first_layer(each).mlp for each in models]
    for mlp in mlps:
        mlp.down_proj.lora_A.double()
        mlp.down_proj.lora_B.double()
    torch.testing.assert_close(*(mlp(x) for mlp in mlps), rtol=0.03, atol=0.05)
    assert "differ in dtype" in reasons(report)


def test_qlora_keeps_no_dequantised_weight_and_leaves_few_rows_to_bitsandbytes():
    *models, _ = pair(prepare=quantised)
    mlp, x = first_layer(models[0]).mlp, torch.randn(100, 64, device=WHERE, requires_grad=True)
    assert kept_bytes(lambda: mlp(x), mlp.parameters()) <= 4 * (100 * (64 + 4 * 128 + 3 * 8) + 2 * 8 * 64)
    with Launches() as launches:
        mlp(x).sum().backward()
        mlp(x[:2])
    names = [each.name for each in launches.seen]
    assert (names.count("dequantize_4bit"), names.count("gemm_4bit")) == (6, 3)
