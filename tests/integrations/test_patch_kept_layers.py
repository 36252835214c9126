"""Under TRL, the memory that padding would have taken spares a checkpointed model's last layers their recomputation."""

import contextlib
from unittest import mock

import pytest
import recorded_graphs
import torch
from checkpointed_lora import LAYERS, inputs, pair
from families import assert_same_step
from torch.utils.checkpoint import noop_context_fn

from justgoal_kernels.integrations.graphs import sizes
from justgoal_kernels.integrations.patch import spare
from justgoal_kernels.integrations.trl import head
from justgoal_kernels.runtime.dispatch.modes import observed


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(head, "_LEAST_ROWS", 1)


def step(model, *batches):
    """All forwards, and then one backward."""
    model.zero_grad()
    (loss := sum(model(**each).loss for each in batches)).backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def kept(patched, plain, *batches, tolerance=1e-4):
    """How many layers ran only once, in a step that is the unpatched one's."""
    ran, batches = [], batches or [inputs()]
    with observed(lambda op, _: ran.append(op.name)):
        found = step(patched, *batches)
    assert_same_step(found, step(plain, *batches), tolerance)
    assert all(layer.gradient_checkpointing for layer in patched.model.model.layers) and not spare.is_claimed()
    return 2 * LAYERS * len(batches) - ran.count("attention")


def reason(report):
    (found,) = [entry.reason for entry in report.left if entry.what == "kept_layers"]
    return found


def test_as_many_layers_as_the_row_is_times_shorter():
    patched, plain, report = pair()
    for lengths, count in {(24, 24): 0, (24, 20): 1, (24, 4, 4, 4): 2, (24, *[2] * 7): LAYERS}.items():
        assert kept(patched, plain, inputs(lengths)) == count
    assert report.swapped["kept_layers"]


def test_one_forward_at_a_time_keeps_layers_until_its_backward_or_its_end():
    patched, plain, report = pair()
    assert kept(patched, plain, inputs(), inputs()) == 2 and "earlier forward" in reason(report)
    loss = patched(**inputs()).loss
    loss.backward(retain_graph=True)
    assert spare.is_claimed()
    del loss
    assert kept(patched, plain) == 2


def test_the_head_takes_fewer_rows_beside_them(monkeypatch):
    for name, value in {"_LEAN_LOGITS_PER_STATE": 1, "ROW_MULTIPLE": 1}.items():
        monkeypatch.setattr(head, name, value)
    for skip, most in {(): 11, ("kept_layers",): 32}.items():  # 92 x 32 hidden states are 11.5 rows of 256 logits
        with mock.patch.object(head, "token_logprobs", wraps=head.token_logprobs) as calls:
            patched, *_ = pair({"skip": skip})
            calls.reset_mock()
            step(patched, inputs())
        assert max(len(call.args[0]) for call in calls.call_args_list) == most


@pytest.mark.parametrize("skip", ["kept_layers", "padding", "head"])
def test_none_under_a_skip(skip):
    assert kept(*pair({"skip": skip})[:2]) == 0


def test_none_beside_a_head_that_trains_or_whose_least_slice_is_too_large(monkeypatch):
    *models, _ = pair()
    with monkeypatch.context() as changes:
        changes.setattr(head, "_LEAST_ROWS", 128)
        assert kept(*models) == 0
    for model in models:
        model.get_output_embeddings().requires_grad_()
    assert kept(*models) == 0


@pytest.mark.parametrize(
    ("words", "checkpoints", "context"),
    [
        ("non-reentrant", {"use_reentrant": True}, contextlib.nullcontext),
        ("non-reentrant", {"context_fn": noop_context_fn}, contextlib.nullcontext),
        ("saved-tensor hooks", {}, torch.autograd.graph.save_on_cpu),
        ("copies of its weights", {}, lambda: torch.autocast("cpu", torch.bfloat16)),
    ],
)
def test_none_where_they_might_take_more_memory(words, checkpoints, context):
    *models, report = pair(checkpoints=checkpoints)
    with context():
        assert kept(*models, tolerance=0.1) == 0
    assert words in reason(report)


def test_an_error_in_the_forward_leaves_the_checkpoints_on():
    patched, plain, _ = pair()
    assert kept(patched, plain) == 2
    with pytest.raises(IndexError):
        patched(**inputs() | {"input_ids": torch.full((4, 24), 10**6)})
    assert kept(patched, plain) == 2


def test_graphs_keep_all_checkpoints(monkeypatch):
    pool = recorded_graphs.install(monkeypatch)
    monkeypatch.setattr(sizes, "_LEAST_STEP", 16)
    patched, plain, _ = pair({"graphs": True})
    step(patched, inputs())
    with mock.patch.object(spare, "claiming") as claiming:
        assert_same_step(step(patched, inputs()), step(plain, inputs()))
    assert pool.replays == 2 * LAYERS and not claiming.called


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(2048, 1792), (2048, 1024, 512, 512)])
def test_the_peak_stays_below_the_unpatched_one(lengths, monkeypatch):
    monkeypatch.undo()
    *models, report = pair({"graphs": False}, width=512, vocab_size=16384, max_position_embeddings=2048)
    peaks, each = [], inputs(lengths, "cuda")
    for model in [model.to("cuda", torch.bfloat16) for model in models]:
        step(model, each), model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        step(model, each), model.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())
    assert report.swapped["kept_layers"] and peaks[0] <= peaks[1]
