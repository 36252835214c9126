"""Every causal language model of transformers, and the main vision-language ones, patched, against its own code.

A few run by default, and all with `--all-models`.
"""

import copy

import family_table
import pytest
import torch
from auto_models import CAUSAL, VISION, batch_for, build
from families import assert_same_step, attended_rows

import justgoal_kernels as jg

SAMPLE = [("bloom", False), ("deepseek_v2", False), ("falcon_h1", False), ("gemma3", True), ("minimax_m3_vl", True)]
PADDED = ["left", "right"]
# Their real tokens depend on the padding before them, which is meant to get the values of sdpa.
READ_THEIR_PADDING = ["recurrent_gemma"]


def pytest_generate_tests(metafunc):
    every = [(name, False) for name in CAUSAL] + [(name, True) for name in VISION]
    models = every if metafunc.config.option.all_models else SAMPLE
    metafunc.parametrize(("model_type", "vision"), models, ids=[name + "-vision" * vision for name, vision in models])


def outcome(model, inputs):
    """The loss, the logits of real tokens, and every gradient."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**copy.deepcopy(inputs))
    output.loss.backward()
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    found = {"loss": output.loss.detach(), "logits": output.logits.detach()[real]}
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_outcome(found, truth):
    """Whether an expert has a gradient of zeros or none can depend on where the padding was routed."""
    zeros = {name: torch.zeros_like(value) for name, value in (found | truth).items()}
    assert_same_step(zeros | found, zeros | truth, 2e-3)


def truths(model, layouts):
    """For those batches that the unpatched model takes."""
    found = {}
    for layout in layouts:
        try:
            result = outcome(model, batch_for(model, layout))
        except Exception as error:
            print(f"unpatched, {layout}: {error!r}")
            continue
        if all(each.isfinite().all() for each in result.values()):
            found[layout] = result
    return found


def test_the_loss_the_logits_and_every_gradient_match(model_type, vision, request):
    unfit = pytest.fail if (model_type, vision) in SAMPLE else pytest.skip
    try:
        model = build(model_type, vision)
    except Exception as error:
        unfit(f"no tiny config: {error!r}"[:200])
    patched = copy.deepcopy(model)
    if not (eager := truths(model, ["plain", "packed", *PADDED])):
        unfit("the unpatched model does not run")
    report = jg.patch(patched)
    request.node.user_properties.append(("report", str(report)))
    if "documents" in report.swapped:  # where the patch is meant to differ; see test_patch_recurrent.py
        eager.pop("packed", None)
    sdpa = {}
    if model._supports_sdpa and not getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("sdpa")
        sdpa = truths(model, eager)
    if model_type in READ_THEIR_PADDING:
        eager["left"] = sdpa["left"]
    dropped = []
    for name, expected in (("eager", eager), ("sdpa", sdpa)):
        for layout, truth in expected.items():
            patched.set_attn_implementation(name)
            with attended_rows() as rows:
                assert_same_outcome(outcome(patched, batch_for(model, layout)), truth)
            if layout in PADDED:
                dropped.append(bool(rows) and all(batch == 1 for batch, _ in rows))
    reasons = [entry.reason for entry in report.left if entry.what == "padding"]
    request.node.user_properties += [("unpadded", any(dropped)), ("padded because", reasons)]
    title = f"`{model_type}`" + " (vision)" * vision
    request.node.user_properties.append(("row", (title, family_table.cells(report, any(dropped)))))
