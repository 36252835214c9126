"""Patched models under the Trainer, PEFT and torch.compile."""

import copy
import functools
import types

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
    is_lazy,
    step,
    steps,
    transformers,
)
from support import DEVICE, assert_same_function, leaf

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch.logits import Projection
from justgoal_kernels.runtime.dispatch.modes import observed

pytest.importorskip("accelerate")
WINDOWED = types.SimpleNamespace(sliding_window=8)


def trainer(model, folder, optimizer=None, **changes):
    tokens = torch.randint(3, 256, (16, 20), generator=torch.Generator().manual_seed(2))
    # Unequal numbers of labels, so that a mean per batch differs from the mean per step.
    masks = (torch.arange(20) < torch.arange(5, 21)[:, None]).long()
    rows = [
        {"input_ids": row, "attention_mask": mask, "labels": row.masked_fill(mask == 0, -100), "unused": 1}
        for row, mask in zip(tokens, masks, strict=True)
    ]
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
    settings |= {"learning_rate": 1e-3, "logging_steps": 1, "save_steps": 2, "report_to": [], "disable_tqdm": True}

    def metrics(prediction):
        return {"logit": float(prediction.predictions[:, :5].mean())}

    arguments = transformers.TrainingArguments(folder, **settings | changes)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=metrics, optimizers=(optimizer, None)
    )


def history(run, **options):
    run.train(**options)
    return [entry[key] for entry in run.state.log_history if "loss" in entry for key in ("loss", "grad_norm")]


def test_trainer_accumulates_evaluates_checkpoints_and_resumes(tmp_path):
    def ours(folder):
        jg.patch(model := build("qwen3"))
        return trainer(model, tmp_path / folder, jg.optim.AdamW(model.parameters(), weight_decay=0), **options)

    options = {"gradient_checkpointing": True}
    plain, patched, resumed = trainer(build("qwen3"), tmp_path / "plain", **options), ours("patched"), ours("resumed")
    expected = history(plain)
    assert len(expected) == 8 and history(patched) == pytest.approx(expected, rel=1e-3)
    ours, theirs = patched.evaluate(), plain.evaluate()
    assert [ours["eval_loss"], ours["eval_logit"]] == pytest.approx(
        [theirs["eval_loss"], theirs["eval_logit"]], rel=1e-3
    )
    resumed.train(resume_from_checkpoint=tmp_path / "patched/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), patched.model.state_dict())


def test_mixed_precision_keeps_the_logits_lazy_and_unpatch_still_works(tmp_path):
    jg.patch(model := build("gemma2"))
    expected = history(trainer(build("gemma2"), tmp_path, bf16=True, max_steps=1))
    assert history(trainer(model, tmp_path, bf16=True, max_steps=1)) == pytest.approx(expected, rel=2e-2)
    logits = model(**batch()).logits
    assert is_lazy(logits) and logits[0].dtype == torch.float32
    jg.unpatch(model)
    assert type(model(**batch()).logits) is torch.Tensor


@pytest.mark.parametrize("order", ["patch first", "patch last"])
@pytest.mark.parametrize("head", [[], ["lm_head"]])
def test_lora(order, head):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(3)
        targets = ["q_proj", "k_proj", "gate_proj", "up_proj", "down_proj", *head]
        settings = {"lora_dropout": 0.1, "init_lora_weights": False, "modules_to_save": ["post_attention_layernorm"]}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **settings))

    model, patched = (build("qwen3", tie_word_embeddings=False) for _ in range(2))
    if order == "patch first":
        jg.patch(patched)
    model, patched = adapted(model), adapted(patched)
    if order == "patch last":
        assert ("head" in [entry.what for entry in jg.patch(patched).left]) == bool(head)
    results = []
    for each in (patched, model):
        torch.manual_seed(4)
        results.append(step(each, batch("right")))
    assert_same_step(*results)
    assert is_lazy(patched(**batch()).logits) != bool(head)
    torch.testing.assert_close(*(each.merge_and_unload().eval()(**batch()).logits for each in (patched, model)))


@pytest.mark.parametrize(("family", "layout"), [("qwen3", "packed"), ("gemma2", "left"), ("gpt2", "plain")])
def test_the_whole_model_compiles_to_one_graph(family, layout):
    layers = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if family == "gemma2" else {})
    model, graphs = build(family, **layers), []
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    jg.patch(patched := copy.deepcopy(model))
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same_step(step(patched, batch(layout)), step(model, batch(layout)))
    torch.testing.assert_close(patched(**batch(layout)).logits[1], model(**batch(layout)).logits[1])
    (graph,) = graphs
    assert all(f"justgoal.{op}" in graph.code.replace("gapped_", "") for op in FAMILIES[family][1] - NOT_OPS)
    if layout == "left":
        assert_same_step(step(patched, batch("holes")), step(model, batch("holes")))
        assert len(graphs) == 1


@pytest.mark.kernels
def test_compiled_attention_takes_a_mask_only_for_padding_that_follows_a_token():
    from justgoal_kernels.integrations.transformers import attend, masks

    @torch.compile(fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    def ours(q, k, v, sinks, padding):
        mask = masks.describe(2, 12, 12, attention_mask=padding, local_size=8, config=WINDOWED, device=q.device)
        return attend.by_name(None, q, k, v, mask, s_aux=sinks)[0]

    def oracle(q, k, v, sinks, padding):
        options = {"is_causal": True, "window_size": (7, -1), "enable_gqa": True, "sinks": sinks}
        return jg.attention(q, k, v, padding[:, None, None], **options).transpose(1, 2)

    for layout in ("left", "right", "holes"):
        padding, masked = batch(layout, 12, DEVICE)["attention_mask"].bool(), []
        inputs = leaf(2, 2, 12, 16), leaf(2, 1, 12, 16), leaf(2, 1, 12, 16), leaf(2)
        assert_same_function(*(functools.partial(each, padding=padding) for each in (ours, oracle)), *inputs, ulps=4)
        with observed(lambda op, args, masked=masked: masked.append(args.attn_mask is not None)):
            ours(*inputs, padding=padding)
        assert masked == [True] * (layout != "left")


def test_a_model_inside_a_compiled_function_returns_ordinary_logits():
    jg.patch(patched := copy.deepcopy(model := build("llama", num_hidden_layers=1)))
    torch.compiler.reset()
    output = torch.compile(lambda inputs: patched(**inputs), fullgraph=True, backend="eager")(batch("right"))
    expected = model(**batch("right"))
    assert type(output.logits) is torch.Tensor
    torch.testing.assert_close((output.loss, output.logits[1]), (expected.loss, expected.logits[1]))


def test_a_layer_that_is_adapted_after_the_patch_compiles_with_its_other_fusions():
    jg.patch(patched := copy.deepcopy(model := build("qwen3", num_hidden_layers=1, attention_bias=True)))
    for each in (patched, model):
        each.model.layers[0].self_attn.o_proj.register_forward_hook(lambda module, args, output: 2 * output)
    graphs = []
    torch.compiler.reset()
    patched.model.layers[0].compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same_step(step(patched, batch()), step(model, batch()))
    assert "justgoal.qk_norm_rope" in graphs[0].code


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_checkpointing_repeats_each_layer_the_way_it_ran(family, reentrant):
    jg.patch(patched := copy.deepcopy(model := build(family)))
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    masks = []
    with observed(lambda op, args: op.name == "attention" and masks.append(args.attn_mask)):
        found = step(patched, batch("packed"))
    assert masks == [None] * 4
    assert_same_step(found, step(model, batch("packed")))


def test_a_compiled_models_logits_are_those_of_before_the_head_changed():
    model = build("gemma2", num_hidden_layers=0, tie_word_embeddings=False, layer_types=[])
    jg.patch(patched := copy.deepcopy(model))
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager")
    ours, theirs, late = (each(**batch()).logits for each in (patched, model, patched))
    gradients = torch.autograd.grad((ours.sum(), theirs.sum()), (patched.lm_head.weight, model.lm_head.weight))
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        patched.lm_head.weight.mul_(2)
    torch.testing.assert_close(late.float()[:], theirs)


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    model, graphs = build("llama"), []
    jg.patch(patched := copy.deepcopy(model))
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in patched.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert_same_step(step(patched, batch("left")), step(model, batch("left")))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_inductor_runs_the_kernels(family):
    model, inputs = build(family, width=256).to("cuda", torch.bfloat16), batches(32, "left", 256, "cuda")
    exact, patched = copy.deepcopy(model).float(), copy.deepcopy(model)
    jg.patch(patched)
    torch.compiler.reset()
    patched.compile(fullgraph=True)
    with jg.strict():
        found = steps(patched, inputs)
    assert_as_close(found, steps(model, inputs), steps(exact, inputs), family)


@pytest.mark.parametrize("bf16", [False, True])
def test_an_evaluation_without_metrics_makes_no_logits(bf16, tmp_path, monkeypatch):
    jg.patch(model := build("llama", num_hidden_layers=1))
    runs = [trainer(each, tmp_path, bf16=bf16) for each in (model, build("llama", num_hidden_layers=1))]
    monkeypatch.setattr(Projection, "compute", lambda self: pytest.fail("the logits were made"))
    for run in runs:
        run.compute_metrics = None
    seen = []
    with observed(lambda op, _: seen.append(op.name)):
        ours, theirs = (run.evaluate()["eval_loss"] for run in runs)
    assert "linear_cross_entropy" in seen and ours == pytest.approx(theirs, rel=1e-2 if bf16 else 1e-4)
